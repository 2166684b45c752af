"""A part of a page that cannot be read spoils no other."""

from collections.abc import Callable
from typing import TypeVar

from bedkeeper.errors import BedkeeperError, Unauthenticated

_Part = TypeVar("_Part")


def read_part(problems: dict[str, str], part: str, ask: Callable[[], _Part]) -> _Part | None:
    """None if it fails, and `problems` then says why."""
    try:
        return ask()
    except Unauthenticated:
        raise
    except BedkeeperError as error:
        problems[part] = error.message
        return None
