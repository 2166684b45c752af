"""Distinguishes an id from a name."""

from contextlib import suppress
from uuid import UUID


def as_id(text: str) -> str:
    """The id in its standard spelling, or nothing if the text is not one."""
    with suppress(ValueError):
        return str(UUID(text.strip()))
    return ""
