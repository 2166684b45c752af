"""What a session of a console's login may give as its SSH command."""

from __future__ import annotations

from datetime import timedelta

from bedkeeper.contract.durations import parse_duration
from bedkeeper.errors import InvalidArgument

# For how long output goes on after the input has ended.
DEFAULT_LINGER = "2s"
_LINGER = "linger "


def linger_command(duration: str) -> str:
    linger_in(command := _LINGER + duration)
    return command


def linger_in(command: str | None) -> timedelta:
    if command is not None and not command.startswith(_LINGER):
        raise InvalidArgument("A console runs no command. Give it as input, which is typed on the device.")
    return parse_duration(DEFAULT_LINGER if command is None else command.removeprefix(_LINGER))
