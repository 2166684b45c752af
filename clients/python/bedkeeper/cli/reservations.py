"""`calendar`, and the commands that read and cancel what `book --at` has reserved."""

import sys
from dataclasses import asdict
from datetime import datetime, timezone
from itertools import islice
from typing import Annotated, Optional

import typer

from bedkeeper.cli import reservation_output
from bedkeeper.cli.booking import Shell, print_booking, require_one_format
from bedkeeper.cli.leases import OfUser
from bedkeeper.cli.options import Json, Limit, connected, group
from bedkeeper.cli.output import print_json, say, table
from bedkeeper.contract.calendar import to_ics
from bedkeeper.contract.times import format_time
from bedkeeper.errors import InvalidArgument

top = group()
app = group("See, follow or cancel a booking for later: `book --at '2027-01-05 14:00'`.")

ReservationId = Annotated[str, typer.Argument(metavar="RESERVATION", help="The id that `book --at` printed.")]
OfBed = Annotated[str, typer.Argument(metavar="BED", help="Only this bed's.", show_default=False)]
Mine = Annotated[bool, typer.Option("--mine", help="Only your own.")]


@app.command("list")
def list_reservations(
    bed: OfBed = "",
    user: OfUser = "",
    mine: Mine = False,
    include_closed: Annotated[bool, typer.Option("--all", help="Also those started, cancelled or missed.")] = False,
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """List the reservations that have yet to start, earliest first."""
    with connected() as lab:
        found = list(
            islice(lab.reservations.all(bed, mine=mine, holder=user, include_closed=include_closed), limit + 1)
        )
    shown, more = found[:limit], len(found) > limit
    if as_json:
        print_json({"reservations": list(map(reservation_output.as_json, shown)), "more": more})
        return
    reservation_output.print_table(shown, if_empty="No reservations.")
    if more:
        say("More reservations follow. Raise --limit to see them.")


@app.command()
def show(reservation: ReservationId, as_json: Json = False) -> None:
    """Show one, with why it is late or what it has become."""
    with connected() as lab:
        reservation_output.print_one(lab.reservations.get(reservation), in_json=as_json)


@app.command()
def follow(reservation: ReservationId, shell: Shell = False, as_json: Json = False) -> None:
    """Wait for its start, and then print as `book` would. Ctrl-C leaves it reserved."""
    require_one_format(shell=shell, as_json=as_json)
    with connected() as lab:
        print_booking(lab.reservations.booking(reservation), shell=shell, as_json=as_json)


@app.command()
def cancel(reservation: ReservationId, as_json: Json = False) -> None:
    """Give it up before it starts. An admin may cancel anyone's."""
    with connected() as lab:
        reservation_output.print_one(lab.reservations.cancel(reservation), in_json=as_json)


@top.command()
def calendar(
    bed: OfBed = "",
    mine: Mine = False,
    within: Annotated[Optional[str], typer.Option(metavar="DURATION", help="How far ahead, such as 7d.")] = None,
    ics: Annotated[bool, typer.Option("--ics", help="Print an iCalendar file.")] = False,
    as_json: Json = False,
) -> None:
    """List who has beds now and who has reserved them, earliest first."""
    if ics and as_json:
        raise InvalidArgument("Give --ics or --json, not both.")
    with connected() as lab:
        entries = lab.reservations.calendar(bed, mine=mine, within=within)
    if ics:
        sys.stdout.buffer.write(to_ics(entries, datetime.now(timezone.utc)))
    elif as_json:
        print_json({"entries": [asdict(each) | {"state": each.state} for each in entries]})
    else:
        rows = [
            (
                format_time(each.starts_at),
                format_time(each.ends_at) if each.ends_at else "by heartbeat",
                ", ".join(each.beds),
                each.holder,
                each.state + " for maintenance" * each.is_maintenance,
                each.note,
            )
            for each in entries
        ]
        table(("from", "until", "bed", "holder", "state", "note"), rows, if_empty="Nothing is held or reserved.")
