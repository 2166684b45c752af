"""The hub's sentences as the board shows them: in the reader's time zone, and naming fields where they name flags."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo

from markupsafe import Markup

_UTC_TIME = re.compile(r"\b(\d{4}-\d\d-\d\d) (?:at )?(\d\d:\d\d(?::\d\d)?) UTC\b")
_FLAG = re.compile(r"(?<!\S)((?:add|pass) )?(--[a-z][a-z-]*)", re.IGNORECASE)


def clock(at: datetime, zone: tzinfo) -> str:
    there = at.astimezone(zone)
    return f"{there:%Y-%m-%d %H:%M}{f':{there:%S}' if there.second else ''} {there:%Z}"


def for_the_board(sentence: str, zone: tzinfo, labels: Mapping[str, str]) -> Markup:
    """`labels` has the field for each flag. A command keeps its flags, and is set as code."""

    def local(time: re.Match[str]) -> str:
        try:
            return clock(datetime.fromisoformat(f"{time[1]}T{time[2]}").replace(tzinfo=UTC), zone)
        except (ValueError, OverflowError):  # Someone's note may hold anything.
            return time[0]

    def field(flag: re.Match[str]) -> str:
        if flag[2] not in labels:
            return flag[0]
        verb = ("Use " if flag[1].istitle() else "use ") if flag[1] else ""
        return f"{verb}“{labels[flag[2]]}”"

    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else _FLAG.sub(field, _UTC_TIME.sub(local, part))
        for index, part in enumerate(re.split(r"`([^`]+)`", sentence))
    )
