"""`Client.waits`: bookings that the hub waits for, with no client connected."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Union

from typing_extensions import TypeAlias, Unpack

from bedkeeper.api.errors.v1.errors_pb2 import Reason
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_GRANTED, WAIT_STATE_WAITING, DetachedWait
from bedkeeper.bookings import Booking
from bedkeeper.errors import Unavailable, error_for
from bedkeeper.holding.acquiring import booking_of_run, undone_if_interrupted
from bedkeeper.resources.options import BookingOptions, DurationLike, OnWait, acquire_of, duration_of
from bedkeeper.transport.cancellation import sleep, uninterruptible
from bedkeeper.transport.connection import Connection, new_request_id

WaitReference: TypeAlias = Union[DetachedWait, str]

_POLL_INTERVAL = timedelta(milliseconds=500)


class Waits:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def book(
        self,
        bed: str | None = None,
        *,
        duration: DurationLike | None = None,
        request_id: str = "",
        only_once: bool = False,
        **options: Unpack[BookingOptions],
    ) -> DetachedWait:
        """`Client.book` with a `wait`, but it returns once it is in the queue. It raises if waiting cannot help.

        With `only_once`, it raises `LeaseStateConflict` if the caller already has or waits for that bed or need.
        """
        acquire = acquire_of(bed, options)
        acquire.MergeFrom(Acquire(duration=duration_of(duration)))
        request = api.StartWaitRequest(acquire=acquire, request_id=request_id or new_request_id(), only_once=only_once)
        with undone_if_interrupted(self._connection, api.CancelRunRequest(request_id=request.request_id)):
            return self._connection.call(request, api.StartWaitResponse).wait

    def get(self, wait: WaitReference) -> DetachedWait:
        return self._connection.call(api.GetWaitRequest(wait_id=_id(wait)), api.GetWaitResponse).wait

    def all(self, *, owner: str = "", needs_attention: bool = False) -> Iterator[DetachedWait]:
        """Newest first. `needs_attention` leaves out those that were granted or cancelled."""
        request = api.ListWaitsRequest(owner=owner, needs_attention=needs_attention)
        for page in self._connection.pages(request, api.ListWaitsResponse):
            yield from page.waits

    @uninterruptible()
    def cancel(self, wait: WaitReference) -> DetachedWait:
        """Leave the queue. A wait that has been granted stays so, and keeps its booking."""
        return self._connection.call(api.CancelWaitRequest(wait_id=_id(wait)), api.CancelWaitResponse).wait

    def booking(self, wait: WaitReference, *, on_wait: OnWait | None = None) -> Booking:
        """Block until the wait has ended, and then return or raise as `Client.book` would have.

        It raises `LeaseLost` if the booking has ended or been transferred since. Interrupting it cancels nothing.
        """
        latest = self.get(wait)
        while latest.state == WAIT_STATE_WAITING:
            if on_wait:
                on_wait(latest.waiter)
            sleep(_POLL_INTERVAL.total_seconds())
            with suppress(Unavailable):  # The wait outlasts a restart of the hub.
                latest = self.get(wait)
        if latest.state != WAIT_STATE_GRANTED:
            raise error_for(Reason.Name(latest.reason), latest.message)
        story = f"The wait was granted {latest.bed}"
        return booking_of_run(self._connection, latest.wait_id, latest.lease_id, latest.owner, story)


def _id(wait: WaitReference) -> str:
    return wait if isinstance(wait, str) else wait.wait_id
