"""Reads xlsx. It needs the `import` extra."""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import openpyxl
from openpyxl.utils.cell import range_boundaries

from bedkeeper.contract.limits import MAX_DOCUMENT_BYTES
from bedkeeper.errors import BedkeeperError, LimitExceeded
from bedkeeper.importing.collected import Collected, unreadable
from bedkeeper.importing.sheets import NO_HEADER, Date, Number, Row, Sheet, find_header, require_within_limits
from bedkeeper.importing.values import tidy

_MAX_UNPACKED, _MAX_PARTS = 128 * 1024 * 1024, 1000
# openpyxl's streaming reader gives neither. Its other reader makes an object of each cell of a merged range.
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_NEVER_CALCULATED = re.compile(rb'<c r="[A-Z]+(\d+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_workbook(origin: str, content: bytes, columns: Mapping[str, str], collected: Collected) -> list[Sheet]:
    try:
        _require_small(origin, content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it would drop when saving.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
            found = [_sheet(f"{origin}, sheet {each.title}", each, columns, collected) for each in book.worksheets]
    except BedkeeperError:
        raise
    except Exception:  # noqa: BLE001 (a damaged file raises anything, and the text may quote a cell)
        raise unreadable(origin, "It is damaged, or is no xlsx workbook. Save it again as xlsx or CSV.") from None
    if not any(found):
        raise unreadable(origin, NO_HEADER)
    return [each for each in found if each]


def _require_small(origin: str, content: bytes) -> None:
    # zipfile reads no more of a part than the size that is declared here.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = archive.infolist()
    if len(parts) > _MAX_PARTS or sum(part.file_size for part in parts) > _MAX_UNPACKED:
        raise LimitExceeded(f"{origin} unpacks to over 128 MiB or {_MAX_PARTS:,} parts, which is the limit. Split it.")


def _require_little_text(origin: str, size: int) -> None:
    """A workbook stores a text once, however many cells have it."""
    if size > MAX_DOCUMENT_BYTES:
        raise LimitExceeded(f"{origin} holds over 32 MiB of text, which is the limit. Split it.")


def _sheet(origin: str, sheet: Any, columns: Mapping[str, str], collected: Collected) -> Sheet | None:
    if sheet.sheet_state != "visible":
        collected.leave_out(origin, "a hidden sheet")
        return None
    with sheet._get_source() as source:
        xml = source.read()
    require_within_limits(origin, rows=xml.count(b"</row>"), cells=xml.count(b"<c "))
    rows = _rows(origin, sheet)
    below = iter(rows)
    if not (header := find_header(below, columns)):
        if any(any(cells) for _, cells in rows):
            collected.leave_out(origin, "a sheet with no header that names devices")
        return None
    for formula in _NEVER_CALCULATED.finditer(xml):
        collected.error(
            f"{origin}, row {formula[1].decode()}", "A formula has no result yet. Open the file, and save it again."
        )
    _fill_merged_cells(origin, rows, _MERGED.findall(xml))
    return Sheet(origin, header, below, is_text=False)


def _rows(origin: str, sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Some programs declare the wrong size.
    rows, count, size = [], 0, 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        _require_little_text(origin, size := size + sum(len(each) for each in values if isinstance(each, str)))
        cells, count = list(map(_text, values)), count + len(values)
        while cells and not cells[-1]:
            cells.pop()
        # Formats alone can reach to a sheet's last row.
        require_within_limits(origin, rows=number if cells else 0, columns=len(cells), cells=count + number)
        rows.append((number, cells))
    return rows


def _fill_merged_cells(origin: str, rows: list[Row], ranges: list[bytes]) -> None:
    """Downwards only: a heading across a row says nothing about each column."""
    filled = size = 0
    for reference in ranges:
        left, top, _, bottom = (each or 1 for each in range_boundaries(reference.decode()))
        if top > len(rows) or left > len(first := rows[top - 1][1]):
            continue
        filled += len(covered := rows[top:bottom]) * left
        require_within_limits(origin, cells=filled)
        _require_little_text(origin, size := size + len(covered) * len(first[left - 1]))
        for _, cells in covered:
            if any(cells):
                cells += [""] * (left - len(cells))
                cells[left - 1] = first[left - 1]


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return tidy(value or "")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, (int, float)):
        return Number(f"{value:.15g}")
    return Date(str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else value)
