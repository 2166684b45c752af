"""One session, console or power command, for as long as its lease allows it."""

import asyncio
from dataclasses import dataclass, field

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.errors import FencingStale
from bedkeeper_agent.guard import snapshot


@dataclass(eq=False)
class DeviceUse:
    # As last seen.
    lease: Lease
    user: str
    # Empty for a job, whose uses last while its lease does.
    token_id: str
    keys: tuple[str, ...]
    # By `snapshot.now`.
    deadline: float
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # Why it has ended, in whole sentences for the holder.
    reason: str = ""

    def is_allowed(self) -> bool:
        """Ask just before each write. It reads the clock, so it is right even straight after a pause."""
        if snapshot.now() >= self.deadline:
            self.end("The lease has expired, or the agent could not reach the hub to learn that it was renewed.")
        return not self.ended.is_set()

    def require_allowed(self) -> None:
        if not self.is_allowed():
            raise FencingStale(self.reason, lease_id=self.lease.lease_id)

    def end(self, reason: str) -> None:
        """For good. The first reason stays."""
        self.reason = self.reason or reason
        self.ended.set()
