"""Finds the header and the rows of a table as people save it, and reads CSV and TSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from bedkeeper.errors import LimitExceeded
from bedkeeper.importing.collected import unreadable
from bedkeeper.importing.secrets import looks_secret
from bedkeeper.importing.values import label_name, tidy

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 100_000, 1000, 5_000_000
HEADER_WITHIN = 50
FIELDS = ("bed", "name", "type", "ipv4", "ipv6", "management", "build", "product")
NO_HEADER = (
    f"None of its first {HEADER_WITHIN} rows is a header with the column name and another of {', '.join(FIELDS)}. "
    "If yours have other names, say so, as in --map name=Hostname --map type=Kind."
)
_DELIMITERS = ",;\t|"

# A row's number as a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]


class Number(str):
    """A cell that a spreadsheet keeps as a number, so that what was typed is lost."""

    __slots__ = ()


class Date(str):
    """The same for a date or a time."""

    __slots__ = ()


@dataclass
class Sheet:
    origin: str
    header: list[str]
    # Those below the header.
    rows: Iterable[Row]
    # Text cannot show merged cells, and can have rows of the wrong length.
    is_text: bool

    @property
    def names(self) -> list[str]:
        """The columns' names. One such as "BMC (admin/word)" is known by its number, so that it is never shown."""
        return [f"no_{n}" if looks_secret(each) else label_name(each) for n, each in enumerate(self.header, 1)]


def find_header(rows: Iterator[Row], columns: Mapping[str, str]) -> list[str] | None:
    """Takes rows up to the header. `columns` is what --map gave."""
    wanted = {label_name(columns.get(each, each)) for each in FIELDS} | {"role"}
    name = label_name(columns.get("name", "name"))
    for _, cells in islice(rows, HEADER_WITHIN):
        names = set(map(label_name, cells[: MAX_COLUMNS + 1]))
        if (name in names and len(names & wanted) > 1) or names >= {"ip_address", "vrf"}:
            return cells
    return None


def require_within_limits(origin: str, *, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    for count, limit, what in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (cells, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise LimitExceeded(f"{origin} has more than {limit:,} {what}, which is the limit. Split it.")


def read_text(origin: str, text: str, columns: Mapping[str, str]) -> Sheet | None:
    """None if no header is found with any delimiter."""
    for delimiter in _DELIMITERS:
        header = None
        with suppress(csv.Error):
            # Leniently: with the wrong delimiter, or in a title, quotes may be anywhere.
            header = find_header(_rows(text[: 1024 * 1024], delimiter, strict=False), columns)
        if header:
            return _sheet(origin, text, delimiter, header)
    return None


def _sheet(origin: str, text: str, delimiter: str, header: list[str]) -> Sheet:
    require_within_limits(origin, columns=len(header), cells=text.count(delimiter))
    number = 0
    try:
        # Counted first, so that a table past the limit is refused before any row is worked on.
        for number, _ in enumerate(_reader(text, delimiter, strict=True), 1):
            if number > MAX_ROWS:
                require_within_limits(origin, rows=number)
    except csv.Error as error:
        raise unreadable(f"{origin}, row {number + 1}", f"It cannot be read: {error}. Check its quotes.") from None
    rows = _rows(text, delimiter, strict=True)
    next((row for row in rows if row[1] == header), None)
    return Sheet(origin, header, rows, is_text=True)


def _reader(text: str, delimiter: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    for number, cells in enumerate(_reader(text, delimiter, strict=strict), 1):
        yield number, list(map(tidy, cells))
