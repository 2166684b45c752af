"""What every way of switching a device offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta

from bedkeeper.api.agent.v1.power_service_pb2 import POWER_STATE_OFF, POWER_STATE_ON, POWER_STATE_UNKNOWN, PowerReading

# For one command. pdudaemon alone may try a PDU five times.
TIME_TO_SWITCH = timedelta(minutes=2)
TIME_TO_READ = timedelta(seconds=20)


class Switch(ABC):
    @abstractmethod
    async def turn(self, on: bool, require_allowed: Callable[[], None]) -> None:
        """Sends one command, once, and returns when it is over.

        It raises Refused or Unavailable only if nothing was switched, and otherwise CommandUnknown.
        """

    @abstractmethod
    async def read(self) -> PowerReading:
        """It may raise a BedkeeperError that says why the state is unknown."""


def reading(is_on: bool) -> PowerReading:
    return PowerReading(state=POWER_STATE_ON if is_on else POWER_STATE_OFF)


def unknown(why: str) -> PowerReading:
    return PowerReading(state=POWER_STATE_UNKNOWN, detail=why)


def word(on: bool) -> str:
    return "on" if on else "off"
