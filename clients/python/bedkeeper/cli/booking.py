"""`book`, `extend` and `release`."""

import signal
import sys
from typing import Annotated

import typer

from bedkeeper.api.inventory.v1.bed_pb2 import BUILD_SOURCE_DECLARED
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.bookings import Booking
from bedkeeper.cli import wording
from bedkeeper.cli.options import (
    Build,
    Json,
    Labels,
    LeaseName,
    Needs,
    RequestId,
    address_counts,
    connected,
    group,
    need_options,
)
from bedkeeper.cli.output import details, print_json, say
from bedkeeper.durations import parse_duration
from bedkeeper.json_form import json_form

top = group()

AnyBed = Annotated[str | None, typer.Argument(metavar="BED", help="Without it, the best match.")]
For = Annotated[
    str | None, typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m, 2h or 1h30m. [default: 2h]")
]
Addresses = Annotated[
    list[str] | None,
    typer.Option("--addresses", metavar="[SUBNET=]N", help="Addresses too, by default in the first listener subnet."),
]
AllowNoRecord = Annotated[bool, typer.Option("--allow-no-record", help="Also take a bed whose build is not on record.")]
AllowUpgrade = Annotated[bool, typer.Option("--allow-upgrade", help="Also take a bed that carries another build.")]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Shown to others beside your name.", show_default=False)]
Station = Annotated[str, typer.Option(metavar="NAME", help="The station that you work from.", show_default=False)]


@top.command()
def book(
    bed: AnyBed = None,
    need: Needs = None,
    build: Build = None,
    label: Labels = None,
    duration: For = None,
    addresses: Addresses = None,
    allow_no_record: AllowNoRecord = False,
    allow_upgrade: AllowUpgrade = False,
    note: Note = "",
    station: Station = "",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Book a bed until a fixed time."""
    wanted, counts = need_options(need, build, label), address_counts(addresses)
    span = None if duration is None else parse_duration(duration)
    # As an exception, so that the client can give back a grant that is on its way.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with connected() as lab:
        booking = lab.book(
            bed,
            duration=span,
            addresses=counts,
            allow_no_record=allow_no_record,
            allow_upgrade=allow_upgrade,
            note=note,
            station=station,
            request_id=request_id,
            **wanted,
        )
    if as_json:
        result = {
            "bed": booking.bed,
            "addresses": booking.addresses,
            "build": booking.build,
            "devices": booking.devices,
        }
        print_json(json_form(booking.lease) | result | {"facts": booking.facts, "trace_id": booking.run.trace_id})
    else:
        show_booking(booking)


@top.command()
def extend(lease: LeaseName, duration: For = None, request_id: RequestId = "", as_json: Json = False) -> None:
    """Add time to a booking."""
    span = None if duration is None else parse_duration(duration)
    with connected() as lab:
        show_change(lab.extend(lease, span, request_id=request_id), as_json=as_json)


@top.command()
def release(lease: LeaseName, request_id: RequestId = "", as_json: Json = False) -> None:
    """Give a bed back."""
    with connected() as lab:
        show_change(lab.release(lease, request_id=request_id), as_json=as_json)


def show_booking(booking: Booking) -> None:
    build = ", ".join(filter(None, [wording.verdict(booking.build), *booking.build.builds]))
    say(f"Booked {booking.bed} {wording.standing(booking.lease)}.")
    details(
        ("build", f"{build} (declared, not verified)" if booking.build.source == BUILD_SOURCE_DECLARED else build),
        ("devices", ", ".join(device.name for device in booking.devices)),
        (
            "addresses",
            ", ".join(f"{each.address}/{each.prefix_length}" for each in booking.run.result.booking.addresses),
        ),
        ("lease", booking.lease_id),
        ("run", booking.run_id),
    )


def show_change(lease: Lease, *, as_json: bool) -> None:
    if as_json:
        print_json(json_form(lease) | {"bed": lease.label})
    elif lease.HasField("ending"):
        say(f"The lease on {wording.subject(lease)} has ended: {wording.standing(lease)}.")
    else:
        say(f"{lease.holder or 'Its new holder'} holds {wording.subject(lease)} {wording.standing(lease)}.")
