"""What the text and CAN protocols have in common."""

from dataclasses import dataclass
from typing import Protocol

from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument


@dataclass(frozen=True)
class Exchange:
    command: Command
    instrument: Instrument
    timeout_s: float
    user: str

    @property
    def longest_wait_s(self) -> float:
        """A caller's short timeout says nothing of how slow the device may be."""
        return max(self.timeout_s, self.instrument.timeout.ToTimedelta().total_seconds())


class DeviceProtocol(Protocol):
    def prepare(self, exchange: Exchange) -> None:
        """Raises OSError unless the command can be sent now and its reply identified. It does not send it."""

    def send(self, exchange: Exchange) -> bytes: ...

    def close(self) -> None: ...
