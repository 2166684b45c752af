"""Reads a table that has a row for each device: a lab's own, or NetBox's device export."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from bedkeeper.contract.import_formats import NETBOX_DEVICES, TABLE
from bedkeeper.contract.keys import fold
from bedkeeper.importing import secrets, values
from bedkeeper.importing.collected import Bed, Collected, Device, unreadable
from bedkeeper.importing.sheets import FIELDS, Date, Number, Sheet
from bedkeeper.importing.values import BadValue, label_name

_NETBOX_FIELDS = {"name": "name", "type": "role", "product": "type", "management": "ip_address"}
_NETBOX_RECORD = ("id", "created", "last_updated")
_NETBOX_PRESENT = ("active", "staged", "offline", "")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|#+)")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mai|okt|dez)"
# What a spreadsheet writes into a CSV file for a cell that it took for a date or a number.
_CONVERTED = re.compile(
    rf"\d\d?[-. ]+{_MONTH}(?:[- ]\d+)?|{_MONTH}[- ]\d\d|\d\d?/\d\d?/\d+|\d[.,]\d+e\+\d+|\d+,\d+", re.IGNORECASE
)
_NOTHING = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "none", "null")


def records(sheet: Sheet, collected: Collected) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's origin, and its cells that are not empty, by column name."""
    names = sheet.names
    while not names[-1]:
        names.pop()
    if repeated := next((name for name in names if name and names.count(name) > 1), ""):
        raise unreadable(sheet.origin, f"Two columns are called {repeated}. Rename one.")
    header, headless = [each for each in sheet.header if each], False
    for number, cells in sheet.rows:
        if (filled := [each for each in cells if each]) in ([], header):
            continue
        origin = f"{sheet.origin}, row {number}"
        # A cell too few or too many puts every later value, a password too, under the wrong column.
        if sheet.is_text and (len(cells) < len(names) or any(cells[len(sheet.header) :])):
            collected.error(
                origin,
                f"It has {len(cells)} cells, and the header has {len(names)}. Give it one for each column, "
                "and put quotes around a cell that holds the delimiter.",
            )
            continue
        record = {name: cell for name, cell in zip(names, cells) if name and cell}
        headless = headless or len(record) < len(filled)
        yield origin, record
    if headless:
        collected.leave_out(sheet.origin, "the cells under no header")


class DeviceTable:
    def __init__(self, sheet: Sheet, bed: str, columns: Mapping[str, str], collected: Collected) -> None:
        self._sheet, self._bed, self._collected = sheet, bed, collected
        names = {name: typed for name, typed in zip(sheet.names, sheet.header) if name}
        self._is_netbox = names.keys() >= {"name", "status", "site", "role", "type"} and names.keys().isdisjoint(
            ("bed", "ipv4", "ipv6", "management", "product")
        )
        mapped = {field: label_name(column) for field, column in columns.items() if label_name(column) in names}
        usual = {field: field for field in FIELDS} | (_NETBOX_FIELDS if self._is_netbox else {})
        taken = set(mapped.values()) - {mapped.get("bed")}
        self._columns = {field: name for field, name in usual.items() if name in names and name not in taken} | mapped
        self._require_columns(names)
        # The rack that groups NetBox's devices is still worth a label.
        used = {name for field, name in self._columns.items() if field != "bed" or name == "bed"}
        self._secret = {name for name in names if name not in used and _holds_secrets(names[name])}
        self._labels = [name for name in names if name not in used and self._is_label(name)]
        self._bed_above = ""
        self._beds_named: set[str] = set()
        self._has_repeated_bed = False
        self._filled_down: list[str] = []
        self._sites: dict[str, str] = {}
        collected.formats[sheet.origin] = NETBOX_DEVICES if self._is_netbox else TABLE

    def _require_columns(self, names: Mapping[str, str]) -> None:
        origin = self._sheet.origin
        if "type" not in self._columns:
            raise unreadable(origin, "It has no column type. Add one, or name it, as in --map type=Kind.")
        if "bed" in self._columns and self._bed:
            raise unreadable(origin, "A column names the beds. Leave out --bed.")
        if "bed" not in self._columns and not self._bed:
            raise unreadable(
                origin,
                "No column names the beds. Group the devices by one, as in --map bed=Rack, "
                "make each a bed with --map bed=Name, or make them one bed with --bed NAME.",
            )
        for name in self._columns.values():
            if re.search("passw|secret", name):
                raise unreadable(origin, f"The column {name} holds passwords. Map another one.")

    def _is_label(self, name: str) -> bool:
        if name in self._secret:
            why = "may hold passwords"
        elif secrets.names_free_text(name):
            why = "is free text, where people keep passwords"
        elif self._is_netbox and name in _NETBOX_RECORD:
            why = "is about NetBox's record"
        else:
            return True
        self._collected.leave_out(self._sheet.origin, f"the column {name}, which {why}")
        return False

    def read(self) -> None:
        for origin, record in records(self._sheet, self._collected):
            for name in self._secret & record.keys():
                self._collected.secrets.add(record[name])
            try:
                self._read_row(origin, record)
            except BadValue as error:
                self._collected.error(origin, str(error))
        for origin in self._filled_down:
            # Where other rows repeat their bed's name, an empty cell is no merged one.
            if self._has_repeated_bed:
                self._collected.error(origin, "The bed is missing. Fill it in, or remove this entry.")
            else:
                self._collected.warn(origin, "The bed's cell is empty, as a merged one is. The bed above is used.")

    def _read_row(self, origin: str, record: Mapping[str, str]) -> None:
        cells = dict.fromkeys(FIELDS, "") | {field: record.get(name, "") for field, name in self._columns.items()}
        if self._is_netbox and (why := self._why_absent(cells, record)):
            self._collected.leave_out(origin, why)
            return
        for name in (*self._columns.values(), *self._labels):
            if (cell := record.get(name, "")).startswith("#") and _SPREADSHEET_ERROR.fullmatch(cell):
                raise BadValue(f"The column {name} holds a spreadsheet's error. Correct its formula, or empty it.")
        for field in ("bed", "name"):
            if isinstance(cells[field], Date):
                raise BadValue(f"The spreadsheet has turned the {field} into a date. Format it as text, and retype it.")
        cells |= {field: "" for field in FIELDS[3:] if cells[field].lower() in _NOTHING}
        bed = self._bed_of(origin, cells["bed"], record)
        if not cells["type"]:
            raise BadValue("The type is missing. Fill it in, or remove this entry.")
        fields = {
            "name": values.name(cells["name"], "name"),
            "type": values.plain(cells["type"], "type"),
            "product": cells["product"],
            "installed": {"build": build} if (build := self._build(origin, cells["build"])) else None,
            "management": values.management(cells["management"]),
            "ipv4": values.addresses(cells["ipv4"], 4),
            "ipv6": values.addresses(cells["ipv6"], 6),
            "labels": {name: self._label(origin, name, record[name]) for name in self._labels if name in record},
        }
        self._collected.add_device(bed, device := Device(origin, fields))
        _share_labels(device.fields.get("labels", {}), bed)

    def _why_absent(self, cells: Mapping[str, str], record: Mapping[str, str]) -> str:
        if record.get("status", "").lower() not in _NETBOX_PRESENT:
            return "a device whose status is not Active, Staged or Offline"
        if not cells["name"]:
            return "a device with no name"
        return "" if cells["bed"] or self._bed else f"a device with no {self._columns['bed']}"

    def _bed_of(self, origin: str, typed: str, record: Mapping[str, str]) -> Bed:
        if typed:
            self._has_repeated_bed |= fold(typed) in self._beds_named
            self._beds_named.add(fold(typed))
            self._bed_above = typed
        elif self._sheet.is_text and self._bed_above:
            typed = self._bed_above
            self._filled_down.append(origin)
        name = values.name(self._bed or typed, "bed")
        if self._is_netbox and self._columns.get("bed") in ("rack", "location", "name"):
            place = record.get("site", "") + "/" + record.get("location", "") * (self._columns["bed"] == "rack")
            if self._sites.setdefault(fold(name), fold(place)) != fold(place):
                raise BadValue(
                    f"Another site or location has a {self._columns['bed']} of this name, and the two would be "
                    "one bed. Rename one, or group by another column."
                )
        return self._collected.bed(name, origin)

    def _build(self, origin: str, cell: str) -> str:
        if isinstance(cell, Number) and cell.isdecimal():
            self._collected.warn(origin, "The spreadsheet keeps the build as a number, so 007 or 7.0 is read as 7.")
        elif isinstance(cell, (Number, Date)) or _CONVERTED.fullmatch(cell):
            raise BadValue(
                "The spreadsheet has turned the build into a number or a date, as it turns 10.10 into 10.1. "
                "Format the column as text, and type the build again."
            )
        return values.plain(cell, "build")

    def _label(self, origin: str, name: str, cell: str) -> str | list[str]:
        if isinstance(cell, Number) and not cell.isdecimal():
            self._collected.warn(origin, f"The spreadsheet keeps {name} as a number, so 1.10 is read as 1.1.")
        return list(dict.fromkeys(filter(None, re.split(" ?[,;] ?", cell)))) if name == "tags" else cell


def _holds_secrets(header: str) -> bool:
    return secrets.names_a_secret(header) or secrets.looks_secret(header)


def _share_labels(labels: Mapping[str, Any], bed: Bed) -> None:
    """Null tells the hub that the rows disagree, so that it drops what an earlier import gave the bed."""
    shared = bed.fields.setdefault("labels", {})
    for name, value in labels.items():
        if (first := shared.setdefault(name, value)) is not None and _folded(first) != _folded(value):
            shared[name] = None


def _folded(value: str | list[str]) -> set[str]:
    return set(map(fold, [value] if isinstance(value, str) else value))
