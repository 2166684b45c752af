"""The hub's sentences as the board shows them: in the reader's time zone, and with the board's names for things."""

import re
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo
from urllib.parse import urlencode

from markupsafe import Markup

_UTC_TIME = re.compile(r"\b(\d{4}-\d\d-\d\d) (?:at )?(\d\d:\d\d(?::\d\d)?) UTC\b")
_FLAG = re.compile(r"(?<!\S)((?:add|pass) )?(--[a-z][a-z-]*)", re.IGNORECASE)
# For each command that the board stands in for: its name here, its page, and that page's field for its argument.
_COMMANDS = {
    "bed check": ("“Check now”", "/bed", "name"),
    "bed list": ("“Beds”", "/beds", ""),
    "book": ("“Book”", "", ""),
    "extend": ("“Extend”", "", ""),
    "job dispose": ("“Dispose”", "", ""),
    "job list": ("“Jobs”", "/jobs", ""),
    "job logs": ("the job\u2019s output", "/job", "id"),
    "job resume": ("“Resume”", "", ""),
    "job status": ("the job\u2019s page", "/job", "id"),
    "lab reopen": ("“Reopen”", "", ""),
    "lease list": ("“Mine”", "/", ""),
    "lease show": ("The bed\u2019s page", "", ""),
    "wait list": ("“Mine”", "/", ""),
}
_COMMAND = re.compile(rf"bedkeeper ({'|'.join(_COMMANDS)})(?: (.*))?")


def clock(at: datetime, zone: tzinfo) -> str:
    there = at.astimezone(zone)
    return f"{there:%Y-%m-%d %H:%M}{f':{there:%S}' if there.second else ''} {there:%Z}"


def for_the_board(sentence: str, zone: tzinfo, labels: Mapping[str, str], most: int = 0) -> Markup:
    """`labels` has the field for each flag. A sentence is cut after about `most` letters, if that is given."""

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

    # Cut only now, since a time that had lost its "UTC" would pass for a local one.
    sentence = _UTC_TIME.sub(local, sentence)
    if 0 < most < len(sentence):
        sentence = sentence[:most].rsplit(" ", 1)[0]
        sentence = (sentence.rpartition("`")[0] if sentence.count("`") % 2 else sentence) + "..."
    return Markup().join(
        _command(part) if index % 2 else _FLAG.sub(field, part)
        for index, part in enumerate(re.split(r"`([^`]+)`", sentence))
    )


def _command(text: str) -> Markup:
    """One that the board cannot stand in for keeps its flags, and is set as code."""
    found = _COMMAND.fullmatch(text)
    try:
        arguments = shlex.split(found[2] or "") if found else []
    except ValueError:  # A bed's name that has a quote, and was not quoted.
        arguments = []
    if not found:
        return Markup("<code>{}</code>").format(text)
    name, path, field = _COMMANDS[found[1]]
    if not path or (field and len(arguments) != 1):
        return Markup.escape(name)
    return Markup('<a href="{}">{}</a>').format(f"{path}?{urlencode({field: arguments[0]})}" if field else path, name)
