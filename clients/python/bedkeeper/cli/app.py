"""Gathers the subcommands, runs one, and turns its failure into an exit code."""

import sys
from itertools import takewhile
from typing import Any

import typer

from bedkeeper.cli import (
    access,
    agents,
    bed_connect,
    bed_health,
    bed_status,
    beds,
    booking,
    console_and_power,
    documents,
    exec_command,
    gateways,
    importing,
    instruments,
    job_start,
    jobs,
    lab,
    leases,
    login,
    notices,
    reports,
    reservations,
    runs,
    users,
    waits,
)
from bedkeeper.cli.exit_codes import report
from bedkeeper.cli.options import program
from bedkeeper.errors import BedkeeperError, InvalidArgument

# Click's, or that of the copy of Click in a newer Typer. No version of Typer exports it.
_UsageError: Any = typer.BadParameter.__base__

app = program(
    "bedkeeper",
    "Book and share the beds of a hardware test lab. Begin with `login`, or set BEDKEEPER_ADDRESS and BEDKEEPER_TOKEN.",
    can_act=True,
)
for module in (
    login,
    beds,
    booking,
    access,
    console_and_power,
    exec_command,
    job_start,
    importing,
    reservations,
    users,
):
    app.add_typer(module.top)
beds.app.add_typer(bed_status.app)
beds.app.add_typer(bed_health.app)
beds.app.add_typer(bed_connect.app)
app.add_typer(beds.app, name="bed")
app.add_typer(lab.app, name="lab")
app.add_typer(leases.app, name="lease")
jobs.app.add_typer(gateways.job_commands)
app.add_typer(jobs.app, name="job")
app.add_typer(gateways.app, name="gateway")
app.add_typer(instruments.app, name="instrument")
app.add_typer(reports.app, name="report")
app.add_typer(reservations.app, name="reservation")
app.add_typer(runs.app, name="run")
app.add_typer(waits.app, name="wait")
app.add_typer(notices.app, name="notice")
app.add_typer(notices.destinations, name="destination")
app.add_typer(documents.app, name="doc")
app.add_typer(agents.app, name="agent")
app.add_typer(users.app, name="user")


def run() -> None:
    as_json = "--json" in takewhile(lambda word: word != "--", sys.argv)
    try:
        _require_text(sys.argv)
        # Left to find the arguments itself, Click expands wildcards and variables in them on Windows.
        sys.exit(app(sys.argv[1:], prog_name="bedkeeper", standalone_mode=False))
    except _UsageError as usage_error:
        if not as_json:
            usage_error.show()
            sys.exit(usage_error.exit_code)
        sys.exit(report(InvalidArgument(usage_error.format_message()), as_json=True))
    except BedkeeperError as error:
        sys.exit(report(error, as_json=as_json))


def _require_text(arguments: list[str]) -> None:
    for argument in takewhile(lambda word: word != "--", arguments[1:]):
        if any("\ud800" <= letter <= "\udfff" for letter in argument):
            raise InvalidArgument(f"The argument {argument!r} is not UTF-8. Check the terminal's encoding.")
