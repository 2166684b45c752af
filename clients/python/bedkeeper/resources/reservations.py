"""`Client.reservations`: bookings that begin at a later time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Union

from google.protobuf.timestamp_pb2 import Timestamp
from typing_extensions import TypeAlias, Unpack

from bedkeeper.api.identity.v1.identity_service_pb2 import WhoAmIRequest, WhoAmIResponse
from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.reservation_pb2 import (
    RESERVATION_STATE_PENDING,
    RESERVATION_STATE_STARTED,
    Reservation,
)
from bedkeeper.api.leases.v1.schedule_pb2 import Schedule, Span
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as runs
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.bookings import Booking
from bedkeeper.contract import keys
from bedkeeper.contract.calendar import CalendarEntry, entries_of
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.contract.reservation_words import first_starts, reservation_status
from bedkeeper.contract.times import moment_of
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper.errors import LeaseExpired, Unavailable
from bedkeeper.holding.acquiring import booking_of_run
from bedkeeper.resources.leases import Leases
from bedkeeper.resources.options import BookingOptions, DurationLike, acquire_of, duration_of, timedelta_of
from bedkeeper.transport.cancellation import sleep, undo_if_cancelled, uninterruptible
from bedkeeper.transport.connection import Connection

ReservationReference: TypeAlias = Union[Reservation, str]

_QUICKEST_POLL, _SLOWEST_POLL = timedelta(milliseconds=500), timedelta(seconds=10)
_SOON = timedelta(days=1)
_LONGEST_VIEW = timedelta(days=36_500)


class Reservations:
    def __init__(self, connection: Connection, leases: Leases) -> None:
        self._connection, self._leases = connection, leases

    def book(
        self,
        bed: str | None = None,
        *,
        at: datetime | str,
        duration: DurationLike | None = None,
        request_id: str = "",
        **options: Unpack[BookingOptions],
    ) -> Reservation:
        """`Client.book` for a later time. A time with no zone is this machine's."""
        acquire = acquire_of(bed, options)
        acquire.MergeFrom(Acquire(duration=duration_of(duration)))
        request = runs.ReserveRequest(acquire=acquire, starts_at=to_timestamp(moment_of(at)), request_id=request_id)
        # Only the answer names the reservation, so a cancelled task waits for it before giving it back.
        with uninterruptible():
            made = self._connection.call(request, runs.ReserveResponse).reservation
        if made.state not in (RESERVATION_STATE_PENDING, RESERVATION_STATE_STARTED):
            raise LeaseExpired(
                f"This request id made a reservation before, which was {reservation_status(made)}. Use a new id.",
                reservation_id=made.reservation_id,
            )
        undo_if_cancelled(lambda: self.cancel(made))
        return made

    def get(self, reservation: ReservationReference) -> Reservation:
        request = api.GetReservationRequest(reservation_id=_id(reservation))
        return self._connection.call(request, api.GetReservationResponse).reservation

    def all(
        self,
        bed: str | BedFacts = "",
        *,
        mine: bool = False,
        holder: str = "",
        within: DurationLike | None = None,
        include_closed: bool = False,
        ends_after: datetime | None = None,
    ) -> Iterator[Reservation]:
        """In the order of their starts. For a bed, also other beds' reservations of a device that it shares.

        `include_closed` adds those that have started, been cancelled or been missed.
        """
        request = api.ListReservationsRequest(
            holder=self._me() if mine else holder, include_closed=include_closed, page_size=MAX_PAGE_SIZE
        )
        if within is not None:
            request.starts_before.FromDatetime(datetime.now(timezone.utc) + min(timedelta_of(within), _LONGEST_VIEW))
        if ends_after is not None:
            request.ends_after.FromDatetime(moment_of(ends_after))
        own, shared = "", set()
        if bed:
            facts = self._bed(bed).facts if isinstance(bed, str) else bed
            own = keys.bed_prefix(facts.bed)
            shared = {key for device in facts.devices for key in device.keys if key.startswith(keys.SHARED)}
            request.key_prefixes.extend([own, *sorted(shared)])
        for page in self._connection.pages(request, api.ListReservationsResponse):
            # As a prefix, "shared/dmm" also finds "shared/dmm2".
            yield from (
                each
                for each in page.reservations
                if not bed or any(key.startswith(own) or key in shared for key in each.keys)
            )

    def soon(self, beds: Iterable[str] = ()) -> dict[str, Timestamp]:
        """By folded name, the first start of each bed that is reserved within a day. Of these beds, or else of all."""
        prefixes = map(keys.bed_prefix, [beds] if isinstance(beds, str) else beds)
        request = api.ListReservationsRequest(key_prefixes=prefixes, page_size=MAX_PAGE_SIZE)
        request.starts_before.FromDatetime(datetime.now(timezone.utc) + _SOON)
        pages = self._connection.pages(request, api.ListReservationsResponse)
        return first_starts(each for page in pages for each in page.reservations)

    @uninterruptible()
    def cancel(self, reservation: ReservationReference) -> Reservation:
        """For its holder and admins. One that has started is a booking, so release that."""
        request = api.CancelReservationRequest(reservation_id=_id(reservation))
        return self._connection.call(request, api.CancelReservationResponse).reservation

    def booking(self, reservation: ReservationReference) -> Booking:
        """Block until it has started, and give its booking. Interrupting this cancels nothing.

        It raises `LeaseLost` if it was cancelled or missed, or if the booking has ended or been transferred since.
        """
        latest = self.get(reservation)
        while latest.state == RESERVATION_STATE_PENDING:
            ahead = latest.starts_at.ToDatetime(timezone.utc) - datetime.now(timezone.utc)
            sleep(min(max(ahead, _QUICKEST_POLL), _SLOWEST_POLL).total_seconds())
            with suppress(Unavailable):  # The reservation outlasts a restart of the hub.
                latest = self.get(reservation)
        if latest.state != RESERVATION_STATE_STARTED:
            raise LeaseExpired(
                f"The reservation was {reservation_status(latest)}.", reservation_id=latest.reservation_id
            )
        story = f"The reservation started on {latest.label}"
        return booking_of_run(self._connection, latest.run_id, latest.lease_id, latest.holder, story)

    def calendar(self, bed: str = "", *, mine: bool = False, within: DurationLike | None = None) -> list[CalendarEntry]:
        """What holds beds now and what is reserved, in the order of their starts. `to_ics` makes a file of it."""
        # Reservations first, so that one which starts meanwhile is not lost between the two reads.
        reservations = list(self.all(bed, mine=mine, within=within))
        if not bed:
            return entries_of(self._leases.live(mine=mine), reservations)
        holder = self._me() if mine else None
        return entries_of((each for each in self._bed(bed).leases if holder in (None, each.holder)), reservations)

    def schedules(self, beds: Iterable[str], start: datetime | str, end: datetime | str) -> list[Schedule]:
        """For up to 100 beds: who has each in that period, and when the caller could reserve it."""
        period = Span(starts_at=to_timestamp(moment_of(start)), ends_at=to_timestamp(moment_of(end)))
        request = runs.GetSchedulesRequest(beds=[beds] if isinstance(beds, str) else beds, period=period)
        return list(self._connection.call(request, runs.GetSchedulesResponse).schedules)

    def _bed(self, name: str) -> runs.GetBedResponse:
        return self._connection.call(runs.GetBedRequest(bed=name), runs.GetBedResponse)

    def _me(self) -> str:
        return self._connection.call(WhoAmIRequest(), WhoAmIResponse).user.name


def _id(reservation: ReservationReference) -> str:
    return reservation if isinstance(reservation, str) else reservation.reservation_id
