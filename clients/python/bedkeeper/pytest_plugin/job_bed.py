"""What the `bed` fixture gives inside a job."""

from contextlib import AbstractContextManager
from typing import NoReturn

from bedkeeper.bookings import Booking
from bedkeeper.contract.keys import fold
from bedkeeper.errors import NotAvailableToYou
from bedkeeper.holding.device_locks import DeviceLocks

_DEVICE_LOCKS = DeviceLocks()


class JobBed(Booking):
    """The bed of a job on a gateway. The job's pin keeps it from everyone else, so there is nothing to ask."""

    def checkpoint(self, **_: object) -> None:
        pass

    def fence(self) -> None:
        pass

    def device(self, name: str) -> AbstractContextManager[None]:
        return _DEVICE_LOCKS.lock(fold(name))

    def instrument(self, name: str) -> NoReturn:
        raise NotAvailableToYou(f"A job has no token, so it cannot reach {name}. Run this test with `bedkeeper exec`.")
