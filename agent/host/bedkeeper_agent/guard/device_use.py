"""One session, console or power command, for as long as its lease allows it."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.errors import FencingStale
from bedkeeper_agent.guard import snapshot

# The guard asks `is_allowed` several times a second.
_LONGEST_PAUSE = timedelta(seconds=10)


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
    _asked_at: float = field(default_factory=snapshot.now)

    def is_allowed(self) -> bool:
        """Ask just before each write. It reads the clock, so it is right even straight after a pause."""
        last_asked_at, self._asked_at = self._asked_at, snapshot.now()
        if self._asked_at >= self.deadline:
            self.end("The lease has expired, or the agent could not reach the hub to learn that it was renewed.")
        # An admin may have taken the agent for dead meanwhile, cleared its pin, and given the device to someone else.
        elif self._asked_at - last_asked_at > _LONGEST_PAUSE.total_seconds():
            self.end("The agent's host was paused, so the lease may have ended. If it has not, connect again.")
        return not self.ended.is_set()

    def require_allowed(self) -> None:
        if not self.is_allowed():
            raise FencingStale(self.reason, lease_id=self.lease.lease_id)

    def end(self, reason: str) -> None:
        """For good. The first reason stays."""
        self.reason = self.reason or reason
        self.ended.set()
