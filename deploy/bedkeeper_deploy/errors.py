"""The launcher's one kind of failure."""


class LaunchError(Exception):
    """Something that the operator can put right. The message names the cause, and is printed with no traceback."""
