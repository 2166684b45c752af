"""`book`, `extend` and `release`."""

import shlex
import tempfile
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Optional
from zoneinfo import ZoneInfo

import typer

from bedkeeper.api.errors.v1.errors_pb2 import Reason
from bedkeeper.api.inventory.v1.bed_pb2 import BUILD_SOURCE_DECLARED
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.bookings import Booking
from bedkeeper.cli import reservation_output, wording
from bedkeeper.cli.bed_status import show_ending
from bedkeeper.cli.booking_options import BookingFlags, exit_on_termination, with_booking_flags
from bedkeeper.cli.options import Json, LeaseName, RequestId, connected, group
from bedkeeper.cli.output import details, print_json, say, warn
from bedkeeper.contract.durations import parse_duration
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.lease_words import labels_of
from bedkeeper.contract.times import moment_of
from bedkeeper.contract.wait_words import wait_status
from bedkeeper.errors import InvalidArgument, Refused, error_for

top = group()

For = Annotated[
    Optional[str], typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m, 2h or 1h30m. [default: 2h]")
]

ExceedTerm = Annotated[
    str,
    typer.Option(metavar="REASON", help="Go past the lab's terms, for this reason. For admins.", show_default=False),
]
Shell = Annotated[bool, typer.Option("--shell", help="Print exports for the shell's eval.")]


@top.command()
@with_booking_flags
def book(
    flags: BookingFlags,
    duration: For = None,
    at: Annotated[
        Optional[str],
        typer.Option(metavar="TIME", help="Reserve it from then, such as '2027-01-05 14:00'. In your zone by default."),
    ] = None,
    shell: Shell = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --wait: print an id, and leave the hub to wait.")
    ] = False,
    exceed_term: ExceedTerm = "",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Book a bed, or several, until a fixed time: now, or with --at from a later one."""
    require_one_format(shell=shell, as_json=as_json)
    if shell and detach:
        raise InvalidArgument("A detached wait has no bed yet. Use `bedkeeper wait follow WAIT --shell`.")
    length = None if duration is None else parse_duration(duration)
    if exceed_term:
        flags.options["exceed_term"] = exceed_term
    if at is not None:
        if shell or detach:
            raise InvalidArgument("A reservation has no bed yet. Use `bedkeeper reservation follow ID --shell`.")
        _reserve(flags, moment_of(at), length, request_id, as_json=as_json)
        return
    exit_on_termination()
    with connected() as lab:
        if detach:
            _print_wait(
                lab.waits.book(flags.bed, duration=length, request_id=request_id, **flags.options), as_json=as_json
            )
        else:
            booking = lab.book(flags.bed, duration=length, request_id=request_id, **flags.options)
            print_booking(booking, shell=shell, as_json=as_json)


def _reserve(flags: BookingFlags, at: datetime, length: Optional[timedelta], request_id: str, *, as_json: bool) -> None:
    with connected() as lab:
        try:
            made = lab.reservations.book(flags.bed, at=at, duration=length, request_id=request_id, **flags.options)
        except Refused as refusal:
            if earliest := refusal.metadata.get("earliest_start"):
                # Rounded up, since a moment earlier would be refused again.
                start = datetime.fromisoformat(earliest.replace("Z", "+00:00")) + timedelta(microseconds=999_999)
                there = start.astimezone(at.tzinfo if isinstance(at.tzinfo, ZoneInfo) else None)
                refusal.message += f" To take that: --at {there.isoformat(timespec='seconds')}"
            raise
    reservation_output.print_one(made, in_json=as_json, zone=at.tzinfo)


def require_one_format(*, shell: bool, as_json: bool) -> None:
    if shell and as_json:
        raise InvalidArgument("Give --shell or --json, not both.")


def _print_wait(wait: DetachedWait, *, as_json: bool) -> None:
    if wait.message:  # A repeated request id, whose wait has ended with no bed.
        raise error_for(Reason.Name(wait.reason), wait.message)
    if as_json:
        print_json(wait)
    else:
        warn(f"The request is {wait_status(wait)}. See `bedkeeper wait show {wait.wait_id}`.")
        say(wait.wait_id)


def print_booking(booking: Booking, *, shell: bool, as_json: bool) -> None:
    if booking.lease.warning:
        warn(f"Warning: {booking.lease.warning}")
    if shell:
        _print_exports(booking)
    elif as_json:
        result = {
            "bed": booking.bed,
            "beds": booking.beds,
            "other_beds": list(booking.granted.other_beds),
            "addresses": booking.addresses,
            "build": booking.build,
            "devices": booking.devices,
        }
        print_json(json_form(booking.lease) | result | {"facts": booking.facts, "trace_id": booking.run.trace_id})
    else:
        for bed in booking.beds:
            show_booking(booking.on(bed))


@top.command()
def extend(
    lease: LeaseName,
    duration: For = None,
    exceed_term: ExceedTerm = "",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Add time to a booking."""
    length = None if duration is None else parse_duration(duration)
    with connected() as lab:
        show_change(lab.extend(lease, length, request_id=request_id, exceed_term=exceed_term), as_json=as_json)


@top.command()
def release(lease: LeaseName, request_id: RequestId = "", as_json: Json = False) -> None:
    """Give a bed back, and any others in the same lease."""
    with connected() as lab:
        show_ending(lab, lab.release(lease, request_id=request_id), as_json=as_json)


def _print_exports(booking: Booking) -> None:
    from bedkeeper.contexts import exports, login_agents, login_exports

    warn(f"Booked {', '.join(booking.beds)} {wording.lease_status(booking.lease)}.")
    logins = login_exports(booking, Path(tempfile.mkdtemp(prefix="bedkeeper-")), warn) if login_agents(booking) else {}
    with tempfile.NamedTemporaryFile(prefix="bedkeeper-", suffix=".json", delete=False) as file:
        for name, value in (exports(booking, Path(file.name)) | logins).items():
            # With semicolons, since an unquoted $(...) joins the lines.
            print(f"export {name}={shlex.quote(value)};")


def show_booking(booking: Booking) -> None:
    build = ", ".join(filter(None, [wording.verdict(booking.build), wording.builds(booking.build)]))
    is_declared = (
        booking.build.source == BUILD_SOURCE_DECLARED and booking.build.builds == booking.build.declared_builds
    )
    held = [device.name for device in booking.devices if set(device.keys) & set(booking.lease.keys)]
    say(f"Booked {booking.bed} {wording.lease_status(booking.lease)}.")
    details(
        ("build", f"{build} (declared, not verified)" if is_declared else build),
        ("devices", ", ".join(held)),
        ("not held", ", ".join(device.name for device in booking.devices if device.name not in held)),
        (
            "addresses",
            ", ".join(f"{each.address}/{each.prefix_length}" for each in booking.granted.addresses),
        ),
        ("lease", booking.lease_id),
        ("run", booking.run_id),
    )
    if reachable := [each.name for each in booking.devices if each.name in held and each.agent and each.has_ssh]:
        device, bed = shlex.quote(f"{booking.bed}/{reachable[0]}"), shlex.quote(booking.bed)
        say(f"To get onto a device: `bedkeeper ssh {device}`. For other tools: `bedkeeper ssh-config {bed}`.")


def show_change(lease: Lease, *, as_json: bool) -> None:
    if as_json:
        print_json(json_form(lease) | {"bed": lease.label, "beds": labels_of(lease)})
    elif lease.HasField("ending"):
        say(f"The lease on {wording.subject(lease)} has ended: {wording.lease_status(lease)}.")
    else:
        say(f"{lease.holder or 'Its new holder'} holds {wording.subject(lease)} {wording.lease_status(lease)}.")
