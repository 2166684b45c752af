"""A bed that is in use."""

from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import RecheckRunRequest, RecheckRunResponse
from bedkeeper.bookings import Booking
from bedkeeper.errors import BedkeeperError, ManifestChanged
from bedkeeper.holding.held_lease import Holding, OnLost
from bedkeeper.resources.instruments import Instrument
from bedkeeper.transport.connection import Connection


class HeldBed(Holding, Booking):
    """What `Client.hold` gives: a `Booking` to read, and a `Holding` to keep."""

    def __init__(
        self, connection: Connection, booking: Booking, *, on_lost: OnLost | None = None, borrowed: bool = False
    ) -> None:
        Booking.__init__(self, booking.run, booking.lease, booking.parameters)
        Holding.__init__(self, connection, booking.lease, on_lost=on_lost, borrowed=borrowed)

    def instrument(self, name: str) -> Instrument:
        """One of the bed's devices, such as "psu0" or "can-card/ch0". The broker checks the fence for each command."""
        return Instrument(self._connection, f"{self.bed}/{name}", self.lease_id, self.lease.station)

    def _resumed(self) -> None:
        # Maintenance may have rewired the bed or changed its build.
        try:
            self.granted = self._connection.call(RecheckRunRequest(run_id=self.run_id), RecheckRunResponse).booking
        except ManifestChanged:
            self.release()
            raise
        except BedkeeperError:
            self._has_yielded = True  # So that the next checkpoint asks again.
            raise
