"""Times as people type and read them. A time that could mean two moments, or none, is refused."""

from __future__ import annotations

import re
from datetime import date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from bedkeeper.errors import InvalidArgument

_TIME = re.compile(
    r"(?:(?P<day>\d{4}-\d\d-\d\d|today|tomorrow)(?:T|\s+))?"
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<fraction>\d+))?)?"
    r"\s*(?P<zone>[+-]\d\d(?::?[0-5]\d)?|[a-z][\w/+-]{0,60})?",
    re.IGNORECASE | re.ASCII,
)
_EXAMPLES = "'2027-01-05 14:00', 'tomorrow 9:30', '2027-01-05 14:00 Europe/Berlin' or 2027-01-05T13:00:00Z"


def parse_time(text: str, now: datetime, usual_zone: tzinfo | None = None) -> datetime:
    """With no zone it is in `usual_zone` or else this machine's, and with no day it is today in its zone."""
    if not (typed := _TIME.fullmatch(text.strip())):
        raise InvalidArgument(f"{text!r} is not a time. Write it on the 24-hour clock, as in {_EXAMPLES}.")
    try:
        zone, day = _zone(typed["zone"]) or usual_zone, (typed["day"] or "today").lower()
        today = now.astimezone(zone).date()
        on = {"today": today, "tomorrow": today + timedelta(days=1)}.get(day) or date.fromisoformat(day)
        hour, minute, second = (int(typed[part] or 0) for part in ("hour", "minute", "second"))
        microsecond = int((typed["fraction"] or "")[:6].ljust(6, "0"))
        on_the_wall = datetime(on.year, on.month, on.day, hour, minute, second, microsecond, zone)
    except ValueError as error:
        raise InvalidArgument(f"{text!r} is not a time: {error}.") from error
    return _only_moment(on_the_wall)


def moment_of(time: datetime | str) -> datetime:
    """A naive datetime is in this machine's zone. An aware one says by its `fold` which of two moments it means."""
    if isinstance(time, str):
        return parse_time(time, datetime.now(timezone.utc))
    if not isinstance(time, datetime):
        raise InvalidArgument(f"{time!r} is not a time. Give a datetime, or text such as {_EXAMPLES}.")
    return _only_moment(time, trusts_fold=time.tzinfo is not None)


def format_time(time: datetime, zone: tzinfo | None = None) -> str:
    """Such as "Tue 2027-01-05 14:00 CET (+01:00)", in this machine's zone unless another is given."""
    there = time.astimezone(zone)
    clock, name = f"{there:%a %Y-%m-%d %H:%M}" + (f":{there:%S}" if there.second else ""), there.tzname() or "UTC"
    if name == "UTC":
        return f"{clock} UTC"
    return f"{clock} {name} ({_offset(there)})" if name[-1].isalpha() else f"{clock} {_offset(there)}"


def format_utc(time: datetime) -> str:
    """Such as "2027-01-05 13:00:00 UTC", for a message whose reader's zone is not known."""
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _offset(time: datetime) -> str:
    return time.isoformat(timespec="seconds")[len("2027-01-05T14:00:00") :]


def _zone(typed: str | None) -> tzinfo | None:
    if typed is None:
        return None
    if typed.upper() in ("Z", "UTC"):
        return timezone.utc
    if typed[0] in "+-":
        length = timedelta(hours=int(typed[1:3]), minutes=int(typed[3:].lstrip(":") or 0))
        return timezone(-length if typed[0] == "-" else length)
    advice = "Give a name such as America/New_York, an offset such as -05:00, or UTC, and use the 24-hour clock."
    # "EST" is an hour off in July, "IST" is three different zones, and "Etc/GMT+1" is an hour behind UTC.
    if "/" not in typed or typed.lower().startswith("etc/gmt"):
        raise InvalidArgument(f"{typed!r} does not name one time zone plainly. {advice}")
    try:
        return ZoneInfo(typed)
    except (ZoneInfoNotFoundError, OSError, ValueError) as error:
        raise InvalidArgument(f"There is no time zone {typed!r}. {advice}") from error


def _only_moment(wall: datetime, *, trusts_fold: bool = False) -> datetime:
    try:
        first, second = (datetime.fromtimestamp(wall.replace(fold=fold).timestamp(), timezone.utc) for fold in (0, 1))
    except (ValueError, OverflowError, OSError) as error:
        raise InvalidArgument(f"The year {wall.year} is out of range.") from error
    shown, where = f"{wall:%Y-%m-%d %H:%M}", wall.tzinfo or "your time zone"
    if first > second:
        raise InvalidArgument(f"There is no {shown} in {where}, because the clocks go forward. Choose another time.")
    if first < second and not trusts_fold:
        early, late = (_offset(each.astimezone(wall.tzinfo)) for each in (first, second))
        raise InvalidArgument(
            f"{shown} comes twice in {where}, because the clocks go back. "
            f"Write '{shown}{early}' for the first, or '{shown}{late}' for the second."
        )
    return wall if wall.tzinfo else wall.astimezone()
