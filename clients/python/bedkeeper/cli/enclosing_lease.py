"""Gets `exec` its bed: that of an enclosing `exec` or `book --shell` if it will do, or else a lease of its own."""

import os
from pathlib import Path
from typing import Any, Optional

from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, TERM_HEARTBEAT, Lease, Waiter
from bedkeeper.bed_fit import BedRequest, shortfalls
from bedkeeper.bookings import Booking
from bedkeeper.cli.booking_options import BookingFlags
from bedkeeper.client import Client
from bedkeeper.contexts import read_context
from bedkeeper.errors import InvalidArgument, NoMatchingBed
from bedkeeper.holding.held_bed import HeldBed


class _WaitsForParent(Exception):
    """No BedkeeperError, so that the client takes the request out of the queue."""


def borrow_or_hold(lab: Client, flags: BookingFlags, **hold_options: Any) -> HeldBed:
    """The bed's `held_until` is None if it is borrowed."""
    if (enclosing := _enclosing_booking(lab)) is None:
        return lab.hold(flags.bed, **hold_options, **flags.options)
    if not (lacks := _shortfalls(lab, enclosing, flags)):
        return lab.borrow(enclosing)
    lease, print_position = enclosing.lease, flags.options.get("on_wait")
    is_named = flags.bed or isinstance(flags.options.get("beds"), list)

    def on_wait(waiter: Waiter) -> None:
        if is_named and lease.term == TERM_HEARTBEAT and waiter.obstacle.lease_id == lease.lease_id:
            raise _WaitsForParent
        if print_position:
            print_position(waiter)

    options = flags.options.copy()
    options["on_wait"] = on_wait
    try:
        return lab.hold(flags.bed, **hold_options, **options)
    except _WaitsForParent:
        raise NoMatchingBed(
            f"The enclosing `exec` holds {', '.join(enclosing.beds)}, which {'; '.join(lacks)}. "
            "This one would wait for its own parent, so have the enclosing one ask for all that both need."
        ) from None


def _enclosing_booking(lab: Client) -> Optional[Booking]:
    """None if the variables are left over from a lease that has ended, or are another user's."""
    lease_id, path = os.getenv("BEDKEEPER_LEASE"), os.getenv("BEDKEEPER_CONTEXT")
    if not (lease_id and path):
        return None
    lease: Optional[Lease] = next((each for each in lab.leases.live(mine=True) if each.lease_id == lease_id), None)
    if lease is None:
        return None
    booking = read_context(Path(path))
    if booking.lease_id != lease_id:
        raise InvalidArgument("BEDKEEPER_LEASE and BEDKEEPER_CONTEXT are of two different leases. Unset them.")
    booking.lease = lease
    return booking


def _shortfalls(lab: Client, booking: Booking, flags: BookingFlags) -> list[str]:
    lacks = shortfalls(booking, BedRequest(flags.bed, flags.options), lab)
    if flags.options.get("maintenance") and booking.lease.purpose != PURPOSE_MAINTENANCE:
        lacks.append("is not held for maintenance")
    if not lacks and not flags.options.get("need"):  # With no need, it asks for the whole bed.
        asked = lab.run(booking.run_id).run.parameters.bed_booking.acquire.booking
        left = {each.name for each in booking.facts.devices} - {each.name for each in booking.devices}
        if asked.need.devices and left:
            lacks.append(f"was booked without {', '.join(sorted(left))}")
    return lacks
