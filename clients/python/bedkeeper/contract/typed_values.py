"""Counts and KEY=VALUE pairs, as people type them in a command or a form."""

from __future__ import annotations

from bedkeeper.errors import InvalidArgument


def pairs(typed: list[str] | None, option: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for each in typed or ():
        name, has_value, value = (part.strip() for part in each.partition("="))
        if not (name and has_value):
            raise InvalidArgument(f"{option} {each} is not KEY=VALUE. Write it like {example}.")
        if found.setdefault(name, value) != value:
            raise InvalidArgument(f"{option} {name} is given two values. Keep one.")
    return found


def whole_number(text: str, option: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and int(text) > 0):
        raise InvalidArgument(f"In {option}, {text!r} is not a count. Give a whole number from 1.")
    return int(text)
