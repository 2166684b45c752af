"""The Bedkeeper client. Its names are imported at first use, so that a command's help does not wait for gRPC.

PYTEST_DONT_REWRITE, or pytest warns whenever this package was imported before its plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bedkeeper.bookings import Booking
    from bedkeeper.client import Client
    from bedkeeper.errors import BedkeeperError
    from bedkeeper.holding.held_bed import HeldBed
    from bedkeeper.holding.held_lease import Holding
    from bedkeeper.logins import Login
    from bedkeeper.resources.options import BookingOptions, NeedOptions

__all__ = ["BedkeeperError", "Booking", "BookingOptions", "Client", "HeldBed", "Holding", "Login", "NeedOptions"]

_MODULES = {
    "BedkeeperError": "errors",
    "Booking": "bookings",
    "BookingOptions": "resources.options",
    "Client": "client",
    "HeldBed": "holding.held_bed",
    "Holding": "holding.held_lease",
    "Login": "logins",
    "NeedOptions": "resources.options",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
