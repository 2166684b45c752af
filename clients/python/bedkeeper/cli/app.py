"""Gathers the subcommands, runs one, and turns its failure into an exit code."""

import sys
from itertools import takewhile
from pkgutil import resolve_name
from typing import Any

import typer

from bedkeeper.cli.exit_codes import report
from bedkeeper.cli.options import program
from bedkeeper.errors import BedkeeperError, InvalidArgument

# Click's, or that of the copy of Click in a newer Typer. No version of Typer exports it.
_UsageError: Any = typer.BadParameter.__base__

_PURPOSE = (
    "Book and share the beds of a hardware test lab. Begin with `login`, or set BEDKEEPER_ADDRESS and BEDKEEPER_TOKEN."
)
# The modules whose `top` has commands of one word.
_TOP = (
    *("login", "beds", "booking", "access", "console_and_power"),
    *("exec_command", "job_start", "importing", "reservations", "users"),
)
_GROUPS = {
    "bed": "beds:app",
    "lab": "lab:app",
    "lease": "leases:app",
    "job": "jobs:app",
    "gateway": "gateways:app",
    "instrument": "instruments:app",
    "report": "reports:app",
    "reservation": "reservations:app",
    "run": "runs:app",
    "wait": "waits:app",
    "notice": "notices:app",
    "destination": "notices:destinations",
    "doc": "documents:app",
    "agent": "agents:app",
    "user": "users:app",
}


def commands(first_word: str) -> typer.Typer:
    """Only the group that is named, if one is, since loading the others takes a sixth of a short command's time."""
    app = program("bedkeeper", _PURPOSE, can_act=True)
    is_group = first_word in _GROUPS
    for module in () if is_group else _TOP:
        app.add_typer(resolve_name(f"{__package__}.{module}:top"))
    for name in [first_word] if is_group else _GROUPS:
        app.add_typer(resolve_name(f"{__package__}.{_GROUPS[name]}"), name=name)
    return app


def run() -> None:
    as_json = "--json" in takewhile(lambda word: word != "--", sys.argv)
    try:
        _require_text(sys.argv)
        app = commands("".join(sys.argv[1:2]))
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
