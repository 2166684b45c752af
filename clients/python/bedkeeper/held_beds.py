"""A bed that is in use."""

from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import RecheckRunRequest, RecheckRunResponse
from bedkeeper.bookings import Booking
from bedkeeper.connection import Connection
from bedkeeper.errors import BedkeeperError, ManifestChanged
from bedkeeper.holding import Holding, OnLost


class HeldBed(Holding, Booking):
    """What `Client.hold` gives: a `Booking` to read, and a `Holding` to keep."""

    def __init__(
        self, connection: Connection, booking: Booking, *, on_lost: OnLost | None = None, borrowed: bool = False
    ) -> None:
        Booking.__init__(self, booking.run, booking.lease, booking.parameters)
        Holding.__init__(self, connection, booking.lease, on_lost=on_lost, borrowed=borrowed)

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
