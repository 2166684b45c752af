"""For asyncio programs: `Client`, which has every call of the blocking client, and the generated stubs."""

from bedkeeper.aio.client import Client
from bedkeeper.aio.holding import Booking, HeldBed, Holding, Instrument
from bedkeeper.aio.stubs import Stubs, connect, error_of

__all__ = ["Booking", "Client", "HeldBed", "Holding", "Instrument", "Stubs", "connect", "error_of"]
