"""Durations as people type and read them."""

import re
from datetime import timedelta

from bedkeeper.errors import InvalidArgument

_SPELLINGS = {
    timedelta(days=1): ("d", "day", "days"),
    timedelta(hours=1): ("h", "hr", "hrs", "hour", "hours"),
    timedelta(minutes=1): ("min", "m", "mins", "minute", "minutes"),
    timedelta(seconds=1): ("s", "sec", "secs", "second", "seconds"),
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings}
_NUMBER = r"[0-9]{1,7}(?:\.[0-9]+)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_EXAMPLES = "such as 90s, 30m, 2h, 1h30m or 1.5h"


def parse_duration(text: str) -> timedelta:
    """Read "90s", "1h30m" or "1.5 hours". A number with no unit is refused as ambiguous."""
    typed = text.strip().lower()
    if re.fullmatch(_NUMBER, typed):
        raise InvalidArgument(f"The duration {text!r} has no unit. Write {typed}s, {typed}m or {typed}h.")
    parts = _PART.findall(typed)
    units = [_UNITS.get(spelling) for _, spelling in parts]
    if not parts or _PART.sub("", typed) or None in units or len(set(units)) < len(units):
        raise InvalidArgument(f"{text!r} is not a duration. Write numbers with units, each unit once, {_EXAMPLES}.")
    return sum((float(number) * _UNITS[spelling] for number, spelling in parts), timedelta())


def format_duration(length: timedelta, *, parts: int = len(_SPELLINGS)) -> str:
    """Write "1 h 20 min", rounded to at most `parts` neighbouring units."""
    fitting = [unit for unit in _SPELLINGS if unit <= length] or [timedelta(seconds=1)]
    finest = fitting[:parts][-1]
    left = round(length / finest) * finest
    amounts: list[tuple[int, str]] = []
    for unit, spellings in _SPELLINGS.items():
        count, left = divmod(left, unit)
        if count or amounts:
            amounts.append((count, spellings[0]))
    return " ".join(f"{count} {name}" for count, name in amounts[:parts] if count) or "0 s"
