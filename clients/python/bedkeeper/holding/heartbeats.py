"""Renews a heartbeat lease on a thread of its own, and knows until when it is certainly held."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from uuid import uuid4

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import HeartbeatRequest, HeartbeatResponse
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import BedkeeperError, LeaseExpired, LeaseLost, Refused
from bedkeeper.holding.loss import loss_from
from bedkeeper.holding.ttl_clock import uptime
from bedkeeper.transport.connection import Connection

_BEATS_PER_TTL = 3
# The rest of a promise is for a kill to take effect, and for clocks that run at different rates.
_TRUSTED_SHARE = 0.9
_RETRY_PAUSE = timedelta(milliseconds=200)


class Heartbeats:
    def __init__(self, connection: Connection, lease: Lease) -> None:
        self._connection = connection
        self._lease_id = lease.lease_id
        self._renewer = str(uuid4())
        self._number = 0
        self._ttl = lease.ttl.ToTimedelta()
        self._period = self._ttl / _BEATS_PER_TTL
        self._last_failure = "This process was paused or starved."
        self._must_repeat = False
        # The lab counts its promise from some time after the request was sent, so counting from the sending is safe.
        self._sent_at = uptime()
        self._promised = self._ttl
        # The end of the promise that another process may be counting on.
        self._shared_until = 0.0
        self._lock = threading.Lock()
        self._woken = threading.Event()

    @property
    def held_until(self) -> float:
        """A time on the `uptime` clock."""
        with self._lock:
            return self._trusted_until()

    @property
    def expects_restart(self) -> bool:
        return self._promised > self._ttl

    def share_deadline(self, send: Callable[[float], None]) -> None:
        """Gives `held_until` to another process. No time is given back to the lab until that process has been told."""
        with self._lock:
            held_until, promised_until = self._trusted_until(), self._promised_until()
            self._shared_until = max(self._shared_until, promised_until)
        send(held_until)
        self._shared_until = promised_until

    def first(self) -> Lease:
        """Send the first heartbeat. After a wait, there is no other way to know how much of the TTL is left."""
        self._sent_at = sent_at = uptime()
        return self._accept(self._connection.call(self._next_request(sent_at), HeartbeatResponse), sent_at)

    def overdue(self) -> LeaseExpired | None:
        if uptime() < self.held_until:
            return None
        return LeaseExpired(
            f"Lease {self._lease_id} was not renewed in time, so it counts as lost. Stop using its devices. "
            + self._last_failure,
            lease_id=self._lease_id,
        )

    def wake(self) -> None:
        """Has `run` send its next heartbeat, or see its `stop`, now."""
        self._woken.set()

    def run(
        self, stop: threading.Event, on_renewed: Callable[[Lease], None], on_lost: Callable[[LeaseLost], None]
    ) -> None:
        try:
            self._beat_until(stop, on_renewed, on_lost)
        finally:
            self._connection.restarts.pop(self._lease_id, None)

    def _beat_until(
        self, stop: threading.Event, on_renewed: Callable[[Lease], None], on_lost: Callable[[LeaseLost], None]
    ) -> None:
        while True:
            self._woken.wait(max(self._until_next_beat(), _RETRY_PAUSE.total_seconds()))
            self._woken.clear()
            if stop.is_set():
                return None
            if error := self.overdue():
                return on_lost(error)
            sent_at = uptime()
            try:
                timeout = min(self._period, timedelta(seconds=self.held_until - sent_at))
                on_renewed(self._accept(self._connection.once(self._next_request(sent_at), timeout), sent_at))
            except Refused as refusal:
                return on_lost(loss_from(refusal, self._lease_id))
            except BedkeeperError as failure:
                self._last_failure, self._must_repeat = f"The last heartbeat failed: {failure.message}", True

    def _next_request(self, sent_at: float) -> HeartbeatRequest:
        self._number += 1
        with self._lock:
            left = max(self._promised_until(), self._shared_until, sent_at) - sent_at
        return HeartbeatRequest(
            lease_id=self._lease_id,
            renewer=self._renewer,
            number=self._number,
            counts_on=to_duration(timedelta(seconds=left)),
        )

    def _accept(self, answer: HeartbeatResponse, sent_at: float) -> Lease:
        """A shorter promise replaces a longer one, here first. Only the next heartbeat lets the lab do the same."""
        promised = max(answer.promised.ToTimedelta(), self._ttl)
        with self._lock:
            self._must_repeat = promised != self._promised
            self._sent_at, self._promised = sent_at, promised
        if self.expects_restart:
            self._connection.restarts[self._lease_id] = time.monotonic() + self.held_until - uptime()
        else:
            self._connection.restarts.pop(self._lease_id, None)
        return answer.lease

    def _promised_until(self) -> float:
        return self._sent_at + self._promised.total_seconds()

    def _trusted_until(self) -> float:
        return self._sent_at + _TRUSTED_SHARE * self._promised.total_seconds()

    def _until_next_beat(self) -> float:
        return 0 if self._must_repeat else self._sent_at + self._period.total_seconds() - uptime()
