"""The Bedkeeper client. Its names are imported at first use, so that a command's help does not wait for gRPC."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bedkeeper.bookings import Booking
    from bedkeeper.client import Client
    from bedkeeper.errors import BedkeeperError

__all__ = ["BedkeeperError", "Booking", "Client"]

_HOMES = {"BedkeeperError": "errors", "Booking": "bookings", "Client": "client"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
