"""Tells each file's format by its content, and hands it to its reader."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from bedkeeper.contract import import_formats as formats
from bedkeeper.contract.limits import MAX_DOCUMENT_BYTES
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper.importing import netbox_addresses, sheets
from bedkeeper.importing.collected import Collected, unreadable
from bedkeeper.importing.tables import DeviceTable
from bedkeeper.importing.values import BadValue, label_name

# An xls file, or an xlsx file with a password.
_OLD_OFFICE_START = b"\xd0\xcf\x11\xe0"
# An OpenDocument file names its type in its first part, which is never compressed.
_OPEN_DOCUMENT = b"mimetypeapplication/vnd.oasis.opendocument"


def read_files(paths: Sequence[str | Path], bed: str = "", columns: Mapping[str, str] | None = None) -> Collected:
    """`columns` has the column for each of our fields that has another name. Any problem refuses every file."""
    columns = {field.strip().lower(): column for field, column in (columns or {}).items()}
    if unknown := columns.keys() - set(sheets.FIELDS):
        raise InvalidArgument(f"There is no field {unknown.pop()!r} to map. Choose among {', '.join(sheets.FIELDS)}.")
    collected = Collected()
    tables: list[sheets.Sheet] = []
    yaml_texts: dict[str, str] = {}
    for file, content in _contents(paths):
        if content.startswith(formats.ZIP_START):
            if content.startswith(_OPEN_DOCUMENT, 30):
                raise unreadable(file, "It is an OpenDocument file, such as ods. Save it as xlsx or CSV.")
            with _needing_the_extra(file):
                from bedkeeper.importing.workbooks import read_workbook
            tables += read_workbook(file, content, columns, collected)
        elif not (text := _decoded(file, content)).strip():
            raise unreadable(file, "The file is empty.")
        elif _is_yaml(file, text):
            yaml_texts[file] = text
        elif sheet := sheets.read_text(file, text, columns):
            tables.append(sheet)
        else:
            raise unreadable(file, sheets.NO_HEADER)
    _read_tables(tables, bed.strip(), columns, collected)
    if yaml_texts:
        _read_yaml_files(yaml_texts, bed.strip(), collected)
    collected.require_no_problem()
    if not collected.beds:
        reasons = "".join(f" Left out: {what}." for what in collected.left_out)
        raise unreadable(", ".join(map(str, paths)), f"There is no device to import.{reasons}")
    return collected


def _contents(paths: Sequence[str | Path]) -> Iterator[tuple[str, bytes]]:
    room = MAX_DOCUMENT_BYTES
    for path in dict.fromkeys(map(Path, paths)):
        try:
            with path.open("rb") as file:
                content = file.read(room + 1)
        except OSError as error:
            raise InvalidArgument(f"{path} cannot be read: {error.strerror}.") from error
        if (room := room - len(content)) < 0:
            raise LimitExceeded("The files are over 32 MiB together, which is the limit. Import them in parts.")
        yield str(path), content


def _decoded(file: str, content: bytes) -> str:
    if content.startswith(_OLD_OFFICE_START):
        raise unreadable(file, "It is an xls file, or has a password. Save it as xlsx or CSV, with no password.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise unreadable(f"{file}, line {line}", 'It is not UTF-8 text. Save it as UTF-8, or "CSV UTF-8".') from None


def _is_yaml(file: str, text: str) -> bool:
    if (suffix := Path(file).suffix.lower()) in (".csv", ".tsv", ".yaml", ".yml", ".json"):
        return suffix not in (".csv", ".tsv")
    return bool(re.search(r"\A\s*\{|^[^\s,;]+:[ \r]*\n +\S", text[:65536], re.MULTILINE))


@contextmanager
def _needing_the_extra(file: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InvalidArgument(
            f"Reading {file} needs the `import` extra. In a clone of Bedkeeper, run: pip install '.[import]'"
        ) from error


def _read_tables(tables: Sequence[sheets.Sheet], bed: str, columns: Mapping[str, str], collected: Collected) -> None:
    names = {name for each in tables for name in each.names}
    for field, column in columns.items():
        if label_name(column) not in names:
            raise InvalidArgument(f"No table has the column {column!r}, which is mapped to {field}. Check its name.")
    addresses = [each for each in tables if netbox_addresses.is_address_export(each)]
    for sheet in tables:
        if not netbox_addresses.is_address_export(sheet):
            DeviceTable(sheet, bed, columns, collected).read()
    if addresses:
        collected.require_no_problem()
        netbox_addresses.add_addresses(addresses, collected)


def _read_yaml_files(texts: Mapping[str, str], bed: str, collected: Collected) -> None:
    with _needing_the_extra(next(iter(texts))):
        from bedkeeper.importing import labgrid, pyats
        from bedkeeper.importing.yaml_files import read_yaml

    places = labgrid.Labgrid(bed, collected)
    for file, text in texts.items():
        if formats.format_for_import(text.encode()) == formats.LABGRID_EXPORTER:
            labgrid.refuse_template(file, text)
        tree = read_yaml(file, text, collected)
        tree = tree if isinstance(tree, dict) else {}
        try:
            if labgrid.is_places(tree):
                collected.formats[file] = formats.LABGRID_PLACES
                places.add_places(file, tree)
            elif pyats.is_testbed(tree):
                collected.formats[file] = formats.PYATS
                pyats.read_testbed(file, tree, bed, collected)
            elif labgrid.is_exporter(tree) and "targets" not in tree:
                labgrid.refuse_template(file, text)
                collected.formats[file] = formats.LABGRID_EXPORTER
                places.add_exporter(file, tree)
            else:
                raise BadValue(
                    "It is no pyATS testbed, and neither labgrid's places nor an exporter's file. Publish a manifest "
                    "with `bedkeeper doc put beds FILE`, and add --bed NAME for a gateway's export."
                )
        except BadValue as error:
            collected.error(file, str(error))
    try:
        places.finish()
    except BadValue as error:
        collected.error(", ".join(texts), str(error))
