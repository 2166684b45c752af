"""A lease that is in use: kept alive, watched, yielded at checkpoints, and released."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone

from typing_extensions import Self, TypeAlias

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED, PURPOSE_MAINTENANCE, TERM_BOOKING, Lease
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.keys import fold
from bedkeeper.contract.timestamps import time_of
from bedkeeper.errors import (
    BedkeeperError,
    InvalidArgument,
    KeyFrozen,
    LeaseExpired,
    LeaseLost,
    LeaseStateConflict,
    Refused,
    UnderMaintenance,
)
from bedkeeper.holding.device_locks import DeviceLocks
from bedkeeper.holding.heartbeats import Heartbeats
from bedkeeper.holding.loss import freeze_of, loss_from, loss_in
from bedkeeper.holding.ttl_clock import uptime
from bedkeeper.resources.options import DurationLike, duration_of, timedelta_of
from bedkeeper.transport.cancellation import undo_if_cancelled, uninterruptible, wait_for
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.forks import is_forked_child, refuse_in_forked_child
from bedkeeper.transport.streams import Stream

OnLost: TypeAlias = Callable[[LeaseLost], object]

_BEST_EFFORT_TIMEOUT = timedelta(seconds=2)
_RENEWED: set[tuple[Connection, str]] = set()


def is_renewed_by(connection: Connection, lease_id: str) -> bool:
    """Whether this client sends the lease's heartbeats. If so, its caller knows when the work has stopped."""
    return (connection, lease_id) in _RENEWED


class Holding:
    """A context manager. Leaving it releases the lease, and raises `LeaseLost` if the lease did not last until then.

    Leaving also tells the lab that the work has stopped. If the lease was taken away, the next holder waits for that,
    or for the TTL. A `borrowed` lease is another process's to renew and release.
    """

    def __init__(
        self, connection: Connection, lease: Lease, *, on_lost: OnLost | None = None, borrowed: bool = False
    ) -> None:
        # The newest that is known.
        self.lease = lease
        self._connection = connection
        self._holder = lease.holder
        # Each is called once, on any thread.
        self.loss_listeners: list[OnLost] = [on_lost] if on_lost else []
        self._heartbeats = None if borrowed else Heartbeats(connection, lease)
        self._changed = threading.Condition()
        self._lost: LeaseLost | None = None
        self._is_releasing = False
        self._has_yielded = False
        # The version at which it was last seen suspended, or 0.
        self._suspended_version = 0
        # The ids of the last freeze that the program has been told of, and of the last that is known to be over.
        self._reported_freeze = self._lifted_freeze = lease.last_freeze.freeze_id if borrowed else ""
        self._stop = threading.Event()
        self._device_locks = DeviceLocks()
        self._watch_request = api.WatchEventsRequest(lease_id=lease.lease_id, after=0)
        self._watch = Stream(connection, self._watch_request, retry_for=timedelta.max)
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if is_forked_child():
            return
        # An error from the release must not hide an exception from the block, other than SystemExit.
        with suppress(*([] if failure in (None, SystemExit) else [BedkeeperError])):
            self.release()

    @property
    def lost(self) -> LeaseLost | None:
        """Why the lease is lost, as far as is known without asking."""
        refuse_in_forked_child()
        if self._heartbeats and not self._stop.is_set() and (error := self._heartbeats.overdue()):
            self._lose(error)
        return self._lost

    @property
    def frozen(self) -> KeyFrozen | None:
        """A freeze during the lease that no checkpoint or fence check has raised yet, even if it has been lifted."""
        return freeze_of(self.lease) if self.lease.last_freeze.freeze_id != self._reported_freeze else None

    @property
    def has_yielded(self) -> bool:
        """Whether something else has yielded the lease since the last checkpoint."""
        return self._has_yielded

    @property
    def must_end_by(self) -> datetime | None:
        """When a reservation needs its devices, as last heard. The lease is lost up to one TTL before then."""
        return time_of(self.lease, "must_end_by")

    @property
    def held_until(self) -> float | None:
        """The `ttl_clock.uptime()` until which the lease cannot have expired. None if it is borrowed."""
        return self._heartbeats.held_until if self._heartbeats else None

    @property
    def expects_restart(self) -> bool:
        """Whether the hub has said that it is stopping. Calls then wait for it, for as long as the lease is held."""
        return bool(self._heartbeats and self._heartbeats.expects_restart)

    def share_deadline(self, send: Callable[[float], None]) -> None:
        """For one other process that counts on `held_until`, which can come closer after a restart. Call it often."""
        if self._heartbeats:
            self._heartbeats.share_deadline(send)
        elif self.lease.term == TERM_BOOKING:
            send(
                uptime() + (self.lease.expires_at.ToDatetime(timezone.utc) - datetime.now(timezone.utc)).total_seconds()
            )
        else:  # The process that renews it stops the work if it cannot.
            send(uptime() + self.lease.ttl.ToTimedelta().total_seconds())

    def checkpoint(self, *, wait: DurationLike = "8h") -> None:
        """Call between steps. Raises if the lease is lost or frozen. If maintenance asks, yields and waits to resume.

        It makes no call otherwise. If the lease has not resumed within `wait`, it is released and `UnderMaintenance`
        raised. Inside `device` it does not yield.
        """
        self._require_held()
        while self._must_yield() and not self._device_locks.is_held_by_caller():
            with self._device_locks.pause():
                self._yield_and_wait(timedelta_of(wait))
        if self.lease.last_freeze.freeze_id != self._lifted_freeze:
            self.fence()

    def fence(self) -> None:
        """Call before each command to a device. Raises unless the lease service says that it may be sent now."""
        self._require_held()
        freeze_id = self.lease.last_freeze.freeze_id
        try:
            self._connection.call(api.CheckFenceRequest(lease_id=self.lease.lease_id), api.CheckFenceResponse)
        except (LeaseLost, LeaseStateConflict) as refusal:
            # A lease that is suspended, frozen or not confirmed yet fails the check, and is not lost.
            self._read_lease()
            if isinstance(refusal, KeyFrozen):
                self._reported_freeze = self.lease.last_freeze.freeze_id
            raise
        except Refused as refusal:
            self.mark_lost(loss_from(refusal, self.lease.lease_id))
        self._require_held()
        self._lifted_freeze = freeze_id
        self._report_freeze()

    @contextmanager
    def device(self, name: str) -> Iterator[None]:
        """Lock a device for this thread or task, and check the fence. No checkpoint yields while a device is locked."""
        refuse_in_forked_child()
        with self._device_locks.lock(fold(name)):
            self.fence()
            yield

    @uninterruptible()
    def release(self) -> None:
        """Call when the work has stopped. Raises `LeaseLost` if the lease did not last. A second call sends nothing."""
        lost = self.lost
        with self._changed:
            is_first, self._is_releasing = not self._is_releasing, True
            self._changed.notify_all()
        try:
            if is_first and self._heartbeats:
                self._send_release(is_lost=lost is not None)
        finally:
            self._stop_holding()
        if self._lost:
            raise self._lost
        self._report_freeze()

    @uninterruptible()
    def keep(self, duration: DurationLike) -> Lease:
        """In place of `release`: turn the lease into a booking, with no free gap. Nothing renews or releases it then.

        If the lab refuses, as when maintenance has asked for the bed, the lease is released and the refusal raised.
        """
        if not self._heartbeats:
            raise InvalidArgument("This lease is borrowed, so only the process that holds it can keep it.")
        request = api.KeepLeaseRequest(lease_id=self.lease.lease_id, duration=duration_of(duration))
        if self.lost or self.frozen:
            self.release()
        self._require_held()
        with self._changed:
            self._is_releasing = True  # A booking refuses heartbeats, and that is no loss.
            self._changed.notify_all()
        try:
            self._update_lease(self._connection.call(request, api.KeepLeaseResponse).lease)
        except Refused:
            self._send_release(is_lost=False)
            raise
        finally:
            self._stop_holding()
        return self.lease

    def mark_lost(self, error: LeaseLost) -> None:
        """Stops renewing the lease, for work that is being cut short. Leaving the block then raises `error`."""
        self._lose(error)

    def _resumed(self) -> None:
        """For subclasses: the lease has its keys again after maintenance."""

    def _start(self) -> None:
        self._connection.before_close(self.release)
        undo_if_cancelled(self.release)
        if self._heartbeats:
            _RENEWED.add((self._connection, self.lease.lease_id))
            try:
                self._update_lease(self._heartbeats.first())
            except BaseException:
                with suppress(BedkeeperError):
                    self.release()
                raise
            beating = (self._stop, self._update_lease, self._lose)
            threading.Thread(target=self._heartbeats.run, args=beating, name="bedkeeper-heartbeat", daemon=True).start()
        self._update_lease(self.lease)
        threading.Thread(target=self._keep_watching, name="bedkeeper-watch", daemon=True).start()

    def _keep_watching(self) -> None:
        # If the watch is refused, heartbeats and fence checks still detect a loss.
        with suppress(BedkeeperError):
            while not self._stop.is_set():
                try:
                    return self._watch_events()
                except InvalidArgument:
                    if not self._watch_request.after:
                        raise
                    self._watch_request.after = 0  # A restore or a failover has lost the events up to the cursor.
        return self._beat_now()

    def _watch_events(self) -> None:
        for batch in self._watch:
            # A watch that has begun anew may have reached a lab that no longer knows the lease. A lab that is
            # about to stop asks for a heartbeat in the same way.
            if not batch.events:
                self._beat_now()
            self._watch_request.after = batch.cursor
            for event in batch.events:
                self._update_lease(event.lease)

    def _beat_now(self) -> None:
        if self._heartbeats:
            self._heartbeats.wake()

    def _read_lease(self) -> None:
        with suppress(BedkeeperError):
            self._update_lease(
                self._connection.once(api.GetLeaseRequest(lease_id=self.lease.lease_id), _BEST_EFFORT_TIMEOUT).lease
            )

    def _update_lease(self, lease: Lease) -> None:
        with self._changed:
            if _recency_of(lease) >= _recency_of(self.lease):
                self.lease = lease
                if lease.state == LEASE_STATE_SUSPENDED:
                    self._has_yielded, self._suspended_version = True, lease.version
                self._changed.notify_all()
            loss = loss_in(self.lease, self._holder)
        if loss:
            self._lose(loss)

    def _lose(self, error: LeaseLost, *, at_release: bool = False) -> None:
        with self._changed:
            # During a release, only its answer can tell an ending from a loss.
            if self._lost or (self._is_releasing and not at_release):
                return
            self._lost = error
            self._changed.notify_all()
        self._stop_threads()
        for listener in self.loss_listeners:
            listener(error)

    def _stop_holding(self) -> None:
        self._stop_threads()
        self._connection.forget(self.release)
        if self._heartbeats:
            _RENEWED.discard((self._connection, self.lease.lease_id))

    def _stop_threads(self) -> None:
        self._stop.set()
        self._beat_now()
        self._watch.close()

    def _require_held(self) -> None:
        if lost := self.lost:
            raise lost
        if self._is_releasing:
            raise LeaseExpired("This lease has been released. Hold the bed again.", lease_id=self.lease.lease_id)

    def _report_freeze(self) -> None:
        with self._changed:
            frozen, self._reported_freeze = self.frozen, self.lease.last_freeze.freeze_id
        if frozen:
            raise frozen

    def _must_yield(self) -> bool:
        return self._has_yielded or self.lease.HasField("hand_over")

    def _yield_and_wait(self, wait: timedelta) -> None:
        if self.lease.HasField("hand_over"):
            request = api.YieldLeaseRequest(lease_id=self.lease.lease_id)
            try:
                self._update_lease(self._connection.call(request, api.YieldLeaseResponse).lease)
            except Refused as refusal:
                self._lose(loss_from(refusal, self.lease.lease_id))
        with self._changed:
            is_over = wait_for(
                self._changed,
                lambda: self._lost or self._is_releasing or self.lease.state != LEASE_STATE_SUSPENDED,
                wait.total_seconds(),
            )
            has_resumed, self._has_yielded = self._has_yielded, False
        self._require_held()
        if not is_over:
            self.release()
            raise UnderMaintenance(
                f"Maintenance has not finished in {format_duration(wait)}, so the wait to resume is given up."
            )
        if has_resumed:
            self._resumed()

    def _send_release(self, *, is_lost: bool) -> None:
        request = api.ReleaseLeaseRequest(lease_id=self.lease.lease_id)
        if is_lost:
            return self._report_stopped(request)
        try:
            answer = self._connection.call(request, api.ReleaseLeaseResponse)
        except Refused as refusal:
            return self._lose(loss_from(refusal, self.lease.lease_id), at_release=True)
        self._update_lease(answer.lease)
        if answer.already_ended and (loss := loss_in(answer.lease, self._holder)):
            self._lose(loss, at_release=True)
        return None

    def _report_stopped(self, request: api.ReleaseLeaseRequest) -> None:
        """If it does not arrive, the next holder only waits longer."""
        maintains = self.lease.purpose == PURPOSE_MAINTENANCE
        if maintains and not self.lease.HasField("ending"):
            self._read_lease()
        # Maintenance that was cut short must expire, which freezes its bed.
        if self.lease.HasField("stop_by") or not (maintains or self.lease.HasField("ending")):
            with suppress(BedkeeperError):
                self._update_lease(self._connection.once(request, _BEST_EFFORT_TIMEOUT).lease)


def _recency_of(lease: Lease) -> tuple[bool, int, int]:
    """The ending first, since a failover can take a version back."""
    return lease.HasField("ending"), lease.version, lease.expires_at.ToMicroseconds()
