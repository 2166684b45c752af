"""The options of every command that books a bed."""

import functools
import inspect
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Optional

import typer

from bedkeeper.api.leases.v1.lease_pb2 import HAND_OVER_POLICY_PREEMPT, Waiter
from bedkeeper.cli.options import Build, Labels, Needs, Where, address_counts, need_options
from bedkeeper.cli.output import clock, warn
from bedkeeper.contract.durations import parse_duration
from bedkeeper.contract.typed_values import pairs
from bedkeeper.errors import InvalidArgument
from bedkeeper.holding.signals import TERMINATING
from bedkeeper.resources.options import BookingOptions

Note = Annotated[str, typer.Option(metavar="TEXT", help="Shown to others beside your name.", show_default=False)]
Wait = Annotated[Optional[str], typer.Option(metavar="DURATION", help="Queue for this long if it is not free.")]
KeepOnFailure = Annotated[
    Optional[str], typer.Option(metavar="DURATION", help="If it fails, keep the bed as your booking for this long.")
]
Parameters = Annotated[
    Optional[list[str]], typer.Option("--param", metavar="K=V", help="A parameter for the context file.")
]


@dataclass(frozen=True)
class BookingFlags:
    bed: Optional[str]
    options: BookingOptions


def booking_flags(
    bed: Annotated[
        Optional[list[str]], typer.Argument(metavar="[BED]...", help="Without it, the best match.", show_default=False)
    ] = None,
    beds: Annotated[
        Optional[int], typer.Option(metavar="N", help="Take this many matches in one lease, all or none.")
    ] = None,
    need: Needs = None,
    build: Build = None,
    label: Labels = None,
    where: Where = None,
    addresses: Annotated[
        Optional[list[str]],
        typer.Option(metavar="[SUBNET=]N", help="Addresses too, by default in the first listener subnet."),
    ] = None,
    allow_no_record: Annotated[
        bool, typer.Option("--allow-no-record", help="Also take a bed whose build is not on record.")
    ] = False,
    allow_upgrade: Annotated[
        bool, typer.Option("--allow-upgrade", help="Also take a bed that carries another build.")
    ] = False,
    wait: Wait = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Higher goes first, up to your ceiling.")] = 0,
    maintenance: Annotated[
        bool, typer.Option("--maintenance", help="Ask whoever has the bed to yield, and wait: 60s unless --wait.")
    ] = False,
    override: Annotated[
        bool, typer.Option("--override", help="With --maintenance, take it although frozen or pinned. For admins.")
    ] = False,
    reason: Annotated[str, typer.Option(metavar="R", help="The reason for --override.", show_default=False)] = "",
    note: Note = "",
    station: Annotated[str, typer.Option(metavar="NAME", help="The station you work from.", show_default=False)] = "",
) -> BookingFlags:
    if override != bool(reason.strip()):
        raise InvalidArgument("--override and --reason go together. To say why you book a bed, use --note.")
    options: BookingOptions = {
        **need_options(need, build, label, where),
        "beds": bed if bed and len(bed) > 1 else beds,
        "addresses": address_counts(addresses),
        "allow_no_record": allow_no_record,
        "allow_upgrade": allow_upgrade,
        "wait": None if wait is None else parse_duration(wait),
        "on_wait": Progress(),
        "priority": priority,
        "maintenance": maintenance,
        "override": reason,
        "exceed_term": "",
        "note": note,
        "station": station,
    }
    if bed and beds is not None:
        raise InvalidArgument("Name the beds or give --beds, but not both.")
    return BookingFlags(bed[0] if bed and len(bed) == 1 else None, options)


def with_booking_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `booking_flags` in place of its `flags` parameter."""
    shared, own = inspect.signature(booking_flags).parameters, inspect.signature(command).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        flags = booking_flags(**{name: given.pop(name) for name in shared if name not in own})
        command(flags=flags, **given)

    listed = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in ([shared[n] for n in shared if n not in own] if name == "flags" else [parameter])
    ]
    vars(run)["__signature__"] = inspect.Signature(listed)
    run.__annotations__ = {each.name: each.annotation for each in listed}
    return run


def parameters_of(typed: Optional[list[str]]) -> dict[str, str]:
    return pairs(typed, "--param", "suite=smoke")


def exit_on_termination() -> None:
    """As an exception, so that the client can give back a grant that is on its way."""
    for number in TERMINATING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


class Progress:
    """A line on standard error whenever a waiter's position in the queue changes."""

    def __init__(self) -> None:
        self._printed: list[str] = []

    def __call__(self, waiter: Waiter) -> None:
        lines = [f"Waiting until {clock(waiter.deadline)} at most, number {waiter.position} in line: {waiter.reason}."]
        for lease in waiter.interrupts:
            forced = f"is forced out at {clock(lease.hand_over.yield_by)} unless it yields"
            fate = forced if lease.policy == HAND_OVER_POLICY_PREEMPT else "keeps the bed until it yields or ends"
            spared = " A job that is running on it finishes first." if lease.policy == HAND_OVER_POLICY_PREEMPT else ""
            lines.append(f"  This interrupts {lease.holder or 'another user'}, whose lease {fate}.{spared}")
        if lines != self._printed:
            self._printed = lines
            for line in lines:
                warn(line)
