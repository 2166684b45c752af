"""Prints for people and for scripts. Whatever users typed stays text: no markup, and no terminal control."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Optional

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.json_form import json_form

# Fitting a table to a terminal takes kilobytes for each row.
_MOST_WRAPPED_ROWS = 1000
_PIECES_PER_WRITE = 10_000
_ITEMS_SHOWN = 4


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    _say_all([line])


def _say_all(lines: Iterable[str]) -> None:
    text = "\n".join(map(printable, lines))
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)


def warn(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_json(value: object, *, indent: Optional[int] = 2) -> None:
    # In batches, since a large job's text is many times its size while it is in pieces.
    pieces = json.JSONEncoder(indent=indent).iterencode(json_form(value))
    while batch := "".join(islice(pieces, _PIECES_PER_WRITE)):
        sys.stdout.write(batch)
    print(flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, if_empty: str = "") -> None:
    """A column that is empty in every row is left out."""
    from rich.cells import cell_len

    cells = list(rows)
    if not cells:
        if if_empty:
            say(if_empty)
        return
    shown = [column for column in range(len(headers)) if any(row[column] for row in cells)]
    # A piped table is never wrapped, so that a row stays a line.
    if not sys.stdout.isatty() or len(cells) > _MOST_WRAPPED_ROWS:
        lines = [[each.upper() for each in headers]] * any(headers) + [list(map(printable, row)) for row in cells]
        widths = {column: max(cell_len(line[column]) for line in lines) for column in shown}
        _say_all(
            "  ".join(line[each] + " " * (widths[each] - cell_len(line[each])) for each in shown).rstrip()
            for line in lines
        )
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=any(headers))
    for column in shown:
        # An id that is wrapped cannot be copied.
        grid.add_column(headers[column].upper(), overflow="fold", no_wrap=headers[column] in ("lease", "run", "id"))
    for row in cells:
        grid.add_row(*(Text(printable(row[column])) for column in shown))
    Console().print(grid)


def details(*pairs: tuple[str, str]) -> None:
    table(("", ""), [(f"  {name}", value) for name, value in pairs if value])


def clock(time: Timestamp) -> str:
    """In local time, with the date unless it is today."""
    local = time.ToDatetime(timezone.utc).astimezone()
    return f"{local:%H:%M:%S}" if local.date() == datetime.now().astimezone().date() else f"{local:%Y-%m-%d %H:%M:%S}"


def when(time: Timestamp) -> str:
    """Such as "14:20:00 (in 1 h 20 min)"."""
    ahead = time.ToDatetime(timezone.utc) - datetime.now(timezone.utc)
    length = format_duration(abs(ahead), parts=2)
    return f"{clock(time)} ({f'in {length}' if ahead.total_seconds() > 0 else f'{length} ago'})"


def ago(time: Timestamp) -> str:
    return (
        f"{format_duration(max(datetime.now(timezone.utc) - time.ToDatetime(timezone.utc), timedelta()), parts=1)} ago"
    )


def some(items: Sequence[str]) -> str:
    more = len(items) - _ITEMS_SHOWN
    return ", ".join(items) if more <= 1 else f"{', '.join(items[:_ITEMS_SHOWN])} and {more} more"
