"""The failure of a program that cannot start."""


class LaunchError(Exception):
    """Something that the operator can put right. The message names the cause, and is printed with no traceback."""
