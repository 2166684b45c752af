"""Renews a heartbeat lease on a thread of its own, and knows until when it is certainly held."""

import threading
from collections.abc import Callable
from datetime import timedelta

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import HeartbeatRequest, HeartbeatResponse
from bedkeeper.errors import BedkeeperError, LeaseExpired, LeaseLost, Refused
from bedkeeper.holding.loss import loss_from
from bedkeeper.holding.ttl_clock import uptime
from bedkeeper.transport.connection import Connection

_BEATS_PER_TTL = 3
# The rest of the TTL is for a kill to take effect, and for clocks that run at different rates.
_TRUSTED_SHARE = 0.9
_RETRY_PAUSE = timedelta(milliseconds=200)


class Heartbeats:
    def __init__(self, connection: Connection, lease: Lease) -> None:
        self._connection = connection
        self._request = HeartbeatRequest(lease_id=lease.lease_id)
        self._ttl = lease.ttl.ToTimedelta()
        self._period = self._ttl / _BEATS_PER_TTL
        self._last_failure = "This process was paused or starved."
        self._has_failed = False
        # The lab counts the TTL from some time after the request was sent, so counting from the sending is safe.
        self._sent_at = uptime()
        self._woken = threading.Event()

    @property
    def held_until(self) -> float:
        """A time on the `uptime` clock."""
        return self._sent_at + _TRUSTED_SHARE * self._ttl.total_seconds()

    def first(self) -> Lease:
        """Send the first heartbeat. After a wait, there is no other way to know how much of the TTL is left."""
        self._sent_at = uptime()
        return self._connection.call(self._request, HeartbeatResponse).lease

    def overdue(self) -> LeaseExpired | None:
        if uptime() < self.held_until:
            return None
        return LeaseExpired(
            f"Lease {self._request.lease_id} was not renewed in time, so it counts as lost. Stop using its devices. "
            + self._last_failure,
            lease_id=self._request.lease_id,
        )

    def wake(self) -> None:
        """Has `run` send its next heartbeat, or see its `stop`, now."""
        self._woken.set()

    def run(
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
                on_renewed(self._connection.once(self._request, timeout).lease)
            except Refused as refusal:
                return on_lost(loss_from(refusal, self._request.lease_id))
            except BedkeeperError as failure:
                self._last_failure, self._has_failed = f"The last heartbeat failed: {failure.message}", True
            else:
                self._sent_at, self._has_failed = sent_at, False

    def _until_next_beat(self) -> float:
        return 0 if self._has_failed else self._sent_at + self._period.total_seconds() - uptime()
