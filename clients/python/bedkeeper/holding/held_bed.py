"""A bed that is in use."""

from __future__ import annotations

import threading
from datetime import timezone
from functools import partial

from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import RecheckRunRequest, RecheckRunResponse
from bedkeeper.bookings import Booking
from bedkeeper.contract.times import format_utc
from bedkeeper.errors import BedkeeperError, ManifestChanged, Refused
from bedkeeper.holding.held_lease import Holding, OnLost
from bedkeeper.holding.notices import show_notices
from bedkeeper.resources.instruments import Instrument
from bedkeeper.resources.logins import logins_from
from bedkeeper.resources.options import DurationLike
from bedkeeper.resources.power import send_power
from bedkeeper.transport.cancellation import uninterruptible
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.forks import is_forked_child


class HeldBed(Holding, Booking):
    """What `Client.hold` gives: a `Booking` to read, and a `Holding` to keep."""

    def __init__(
        self,
        connection: Connection,
        booking: Booking,
        *,
        on_lost: OnLost | None = None,
        borrowed: bool = False,
        keep_on_failure: DurationLike | None = None,
    ) -> None:
        Booking.__init__(
            self,
            booking.run,
            booking.lease,
            booking.parameters,
            ask_agent=partial(logins_from, connection),
            send_power=partial(send_power, connection),
        )
        self.keep_on_failure = keep_on_failure
        self._rechecked_version = 0
        Holding.__init__(self, connection, booking.lease, on_lost=on_lost, borrowed=borrowed)
        showing = (connection, self.lease.lease_id, self._stop)
        threading.Thread(target=show_notices, args=showing, name="bedkeeper-notices", daemon=True).start()

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if self.keep_on_failure and details and isinstance(details[0], Exception) and not is_forked_child():
                # What `add_note` does from Python 3.11 on. Before that, pytest prints notes and Python does not.
                vars(details[0]).setdefault("__notes__", []).append(self.keep_after_failure(self.keep_on_failure))
            if failure is None and not (is_forked_child() or self._lost or self._is_releasing):
                self.recheck_if_resumed()
        finally:
            super().__exit__(failure)

    @uninterruptible()
    def keep_after_failure(self, duration: DurationLike) -> str:
        """`keep`, but it says what became of the bed and raises nothing, so that the failure itself is not hidden."""
        beds = ", ".join(self.beds)
        try:
            until = self.keep(duration).expires_at.ToDatetime(timezone.utc)
        except Refused as refusal:
            return f"{beds} was not kept. {refusal.message}"
        except BedkeeperError as error:
            return f"It is not known whether {beds} was kept; `bedkeeper lease list` says. {error.message}"
        return f"{beds} is kept as your booking until {format_utc(until)}, lease {self.lease_id}."

    def fence(self) -> None:
        super().fence()
        self.recheck_if_resumed()

    def recheck_if_resumed(self) -> bool:
        """Whether the lease has resumed since `facts` were read, whoever yielded it. If so, they are read again.

        Raises `ManifestChanged` if the bed no longer meets the need, since maintenance may have rewired it or changed
        its build.
        """
        version = self._suspended_version
        if version == self._rechecked_version or self.lease.state == LEASE_STATE_SUSPENDED:
            return False
        self.granted = self._connection.call(RecheckRunRequest(run_id=self.run_id), RecheckRunResponse).booking
        self._rechecked_version = version
        return True

    def instrument(self, name: str) -> Instrument:
        """One of the bed's devices, such as "psu0" or "can-card/ch0". The broker checks the fence for each command."""
        return Instrument(self._connection, f"{self.bed}/{name}", self.lease_id, self.lease.station)

    def _resumed(self) -> None:
        try:
            self.recheck_if_resumed()
        except ManifestChanged:
            self.release()
            raise
        except BedkeeperError:
            self._has_yielded = True  # So that the next checkpoint asks again.
            raise
