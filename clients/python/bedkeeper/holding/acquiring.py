"""Asks for a bed or a lock, waits if asked to, and leaves nothing behind when it is interrupted."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_PROVISIONAL, PURPOSE_MAINTENANCE, Lease
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as runs
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedBooking, Parameters, Run
from bedkeeper.bookings import Booking
from bedkeeper.contract.lease_words import ending_words, labels_in_words
from bedkeeper.contract.limits import DEFAULT_WAIT
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import BedkeeperError, Busy, FencingStale, LeaseExpired, OutcomeUnknown
from bedkeeper.holding.reclaiming import Reclaimer
from bedkeeper.resources.logins import logins_from
from bedkeeper.resources.options import OnWait
from bedkeeper.resources.power import send_power
from bedkeeper.transport.cancellation import Cancelled, undo_if_cancelled
from bedkeeper.transport.connection import BOOKING_TIMEOUT, Connection, new_request_id
from bedkeeper.transport.retries import Retries
from bedkeeper.transport.streams import Stream

_CANCEL_TIMEOUT = timedelta(seconds=10)

_Answer = TypeVar("_Answer")


def start_run(
    connection: Connection,
    request: runs.StartRunRequest,
    acquire: Acquire,
    on_wait: OnWait | None,
    *,
    detach: bool = False,
) -> runs.StartRunResponse:
    request.request_id = request.request_id or new_request_id()
    with undone_if_interrupted(connection, runs.CancelRunRequest(request_id=request.request_id)):
        if detach or (not acquire.HasField("wait") and acquire.tenure.purpose != PURPOSE_MAINTENANCE):
            return _at_once(
                connection, partial(connection.call, request, runs.StartRunResponse, timeout=BOOKING_TIMEOUT)
            )
        wait = acquire.wait.timeout.ToTimedelta() or DEFAULT_WAIT
        last: runs.FollowRunResponse = _wait(
            connection, runs.FollowRunRequest(start=request), request.request_id, wait, on_wait
        )
        return last.answer


def acquire_bed(connection: Connection, acquire: Acquire, request_id: str, on_wait: OnWait | None) -> Booking:
    request = runs.StartRunRequest(
        parameters=Parameters(bed_booking=BedBooking(acquire=acquire)), request_id=request_id
    )
    answer = start_run(connection, request, acquire, on_wait)
    if answer.lease.HasField("ending") or not answer.HasField("lease"):
        raise LeaseExpired(
            f"This request id booked {labels_in_words(answer.run.lease)} before, and that lease has ended. "
            "Use a new id.",
            lease_id=answer.run.lease.lease_id,
            run_id=answer.run.run_id,
        )
    return connected_booking(connection, answer.run, answer.lease)


def booking_of_run(connection: Connection, run_id: str, lease_id: str, owner: str, story: str) -> Booking:
    """One that the hub has made for `owner`. If it is no longer theirs, the error begins with `story`."""
    found = connection.call(runs.GetRunRequest(run_id=run_id), runs.GetRunResponse)
    if found.lease.HasField("ending") or not found.HasField("lease"):
        how = f": {ending_words(found.lease)}" if found.HasField("lease") else ""
        raise LeaseExpired(f"{story}, and that booking has ended{how}. Book again.", lease_id=lease_id)
    if found.lease.holder != owner:
        raise FencingStale(f"{story}, and that booking has been transferred.", lease_id=lease_id)
    return connected_booking(connection, found.run, found.lease)


def connected_booking(connection: Connection, run: Run, lease: Lease) -> Booking:
    """One that can ask for its logins and switch its power."""
    return Booking(run, lease, ask_agent=partial(logins_from, connection), send_power=partial(send_power, connection))


def acquire_locks(
    connection: Connection, request: leases.AcquireLeaseRequest, wait: timedelta | None, on_wait: OnWait | None
) -> Lease:
    request.request_id = request.request_id or new_request_id()
    with undone_if_interrupted(connection, leases.LeaveQueueRequest(undo=request)):
        if not wait and request.tenure.purpose != PURPOSE_MAINTENANCE:
            return _at_once(connection, partial(connection.call, request, leases.AcquireLeaseResponse)).lease
        wait = wait or DEFAULT_WAIT
        waiting = leases.WaitForLeaseRequest(acquire=request, timeout=to_duration(wait))
        while True:
            lease: Lease = _wait(connection, waiting, request.request_id, wait, on_wait).lease
            if lease.state != LEASE_STATE_PROVISIONAL:
                return lease
            # If the grant lapsed while this process was paused, the request keeps its position in the queue.
            with suppress(LeaseExpired):
                confirm = leases.ConfirmLeaseRequest(lease_id=lease.lease_id)
                return connection.call(confirm, leases.ConfirmLeaseResponse).lease


def _at_once(connection: Connection, ask: Callable[[], _Answer]) -> _Answer:
    try:
        return ask()
    except Busy:
        if not Reclaimer(connection).sweep():
            raise
    return ask()


def _wait(connection: Connection, request: Message, request_id: str, wait: timedelta, on_wait: OnWait | None) -> Any:
    """Return the last message. Once the request is queued, an outage is retried until the wait would end."""
    deadline, reclaimer = time.monotonic() + wait.total_seconds(), Reclaimer(connection)
    with closing(Stream(connection, request, request_id=request_id)) as stream, reclaimer.sweeping():
        for update in stream:
            if not update.HasField("waiter"):
                return update
            stream.retry_for = max(connection.retry_for, timedelta(seconds=deadline - time.monotonic()))
            reclaimer.holders_may_have_changed()
            if on_wait:
                on_wait(update.waiter)
    raise OutcomeUnknown("The wait ended with no answer. Repeat it with the same request id.", request_id=request_id)


@contextmanager
def undone_if_interrupted(connection: Connection, undo: Message) -> Iterator[None]:
    withdraw = partial(_withdraw, connection, undo)
    try:
        yield
    except (Cancelled, OutcomeUnknown):
        undo_if_cancelled(withdraw)
        raise
    except BedkeeperError:
        raise
    except BaseException:
        # The grant may already be on its way here.
        with suppress(BedkeeperError):
            connection.once(undo, _CANCEL_TIMEOUT)
        raise
    undo_if_cancelled(withdraw)


def _withdraw(connection: Connection, undo: Any) -> None:
    """Not `connection.call`, which would put a request id in the place of a `LeaveQueueRequest`'s `undo`."""
    retries = Retries(undo.request_id or undo.undo.request_id)
    give_up_at = time.monotonic() + connection.retry_for.total_seconds()
    while True:
        try:
            connection.once(undo, _CANCEL_TIMEOUT, changes=True)
        except BedkeeperError as error:
            retries.pause_or_raise(error, give_up_at)
        else:
            return
