"""`import`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from bedkeeper.cli.documents import outcome
from bedkeeper.cli.options import Json, RequestId, connected, group, refuse_empty
from bedkeeper.cli.output import print_json, say, warn
from bedkeeper.contract.json_form import json_form
from bedkeeper.errors import InvalidArgument

top = group()

_PLACES_SHOWN = 3


@top.command("import")
def import_files(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    bed: Annotated[
        Optional[str], typer.Option("--bed", metavar="NAME", help="The bed, for a testbed or a table of one bed.")
    ] = None,
    mapped: Annotated[
        Optional[list[str]], typer.Option("--map", metavar="FIELD=COLUMN", help="Read a field from this column.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the difference, and publish nothing.")] = False,
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Merge tables, NetBox exports, pyATS testbeds or labgrid files into the manifest. For admins."""
    refuse_empty(bed, "bed")
    columns = _columns(mapped or [])
    with connected() as lab:
        done = lab.documents.import_files(files, bed=bed or "", columns=columns, dry_run=dry_run, request_id=request_id)
    if as_json:
        left_out = [{"what": what, "places": places} for what, places in done.left_out.items()]
        warnings = [{"message": message, "places": places} for message, places in done.warnings.items()]
        found = {"formats": done.formats, "left_out": left_out, "warnings": warnings, "dry_run": dry_run}
        print_json(json_form(done.published.version) | json_form(done.published) | found)
        return
    for origin, name in done.formats.items():
        say(f"Read {origin} as {name}.")
    for change in done.published.changes:
        say(change)
    for what, places in done.left_out.items():
        say(f"Left out: {what}{_some(places)}")
    for message, places in done.warnings.items():
        warn(f"Warning: {message}{_some(places)}")
    say(outcome(done.published, dry_run=dry_run))


def _columns(mapped: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for each in mapped:
        field, _, column = each.partition("=")
        if not column.strip():
            raise InvalidArgument(f"--map takes FIELD=COLUMN, as in bed=Rack, and not {each!r}.")
        if columns.setdefault(field.strip().lower(), column) != column:
            raise InvalidArgument(f"--map gives {field} two columns. Keep one.")
    return columns


def _some(places: list[str]) -> str:
    more = f"; and {len(places) - _PLACES_SHOWN:,} more" if len(places) > _PLACES_SHOWN else ""
    return f" ({'; '.join(places[:_PLACES_SHOWN])}{more})" if places else ""
