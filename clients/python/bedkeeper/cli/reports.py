"""`report usage`."""

import csv
import io
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from bedkeeper.cli.options import Json, connected, group
from bedkeeper.cli.output import print_json, printable, say, table, warn
from bedkeeper.contract.usage import FIGURES, HIDDEN, Usage, UsageRow, figures_of
from bedkeeper.errors import InvalidArgument

app = group("Sum up the lab's history.")

_FORMULA_STARTS = ("=", "+", "-", "@")


@app.command()
def usage(
    since: Annotated[str, typer.Option(metavar="DURATION", help="How far back to look.")] = "7d",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Json = False,
) -> None:
    """Show utilisation and waiting time, for each bed, user and team."""
    if as_csv and as_json:
        raise InvalidArgument("Give --csv or --json, not both.")
    with connected() as lab:
        found = lab.usage(since)
    if as_csv:
        sys.stdout.buffer.write(csv_of(found))
    elif as_json:
        beds, users, teams = ([_fields(use) for use in uses] for uses in (found.beds, found.users, found.teams))
        print_json(
            {
                "since": found.since,
                "until": found.until,
                "is_pruned": found.is_pruned,
                "beds": beds,
                "users": users,
                "teams": teams,
            }
        )
    else:
        _show("bed", found.beds, "No beds.")
        say()
        _show("user", found.users, "Nobody has held a bed.")
        if found.teams:
            say()
            _show("team", found.teams, "")
        say(f"Since {found.since.astimezone():%Y-%m-%d %H:%M:%S}. Held is not the same as used.")
    if found.is_pruned and not as_json:
        warn(f"Older history has been pruned, so the report begins at {found.since.astimezone():%Y-%m-%d %H:%M:%S}.")


def csv_of(found: Usage) -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    # The name comes first, where its quotes count even for a spreadsheet that splits on semicolons.
    headers = (
        "name",
        "kind",
        "held_s",
        "maintenance_s",
        "utilisation",
        "leases",
        "waits",
        "waited_s",
        "longest_wait_s",
        "timeouts",
        "acted_by",
    )
    writer = csv.DictWriter(text := io.StringIO(), headers, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for kind, uses in (("bed", found.beds), ("user", found.users), ("team", found.teams)):
        writer.writerows(
            _fields(use) | {"name": _as_text(use.name or HIDDEN), "kind": kind, "acted_by": " ".join(use.acted_by)}
            for use in uses
        )
    return text.getvalue().encode("utf-8-sig")


def _as_text(name: str) -> str:
    return "'" * unicodedata.normalize("NFKC", name).lstrip().startswith(_FORMULA_STARTS) + printable(name)


def _fields(use: UsageRow) -> dict[str, object]:
    fields = asdict(use) | {"utilisation": round(use.utilisation, 4)}
    return dict(
        (f"{name}_s", round(value.total_seconds(), 3)) if isinstance(value, timedelta) else (name, value)
        for name, value in fields.items()
    )


def _show(kind: str, uses: Iterable[UsageRow], if_empty: str) -> None:
    rows = [(use.name or HIDDEN, *figures_of(use).values()) for use in uses]
    table((kind, *FIGURES), rows, if_empty=if_empty)
