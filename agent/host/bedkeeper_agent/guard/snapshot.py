"""What the hub said of the agent's devices at one moment, and what follows from it."""

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadLeasesRequest, ReadLeasesResponse
from bedkeeper.contract.keys import LAB
from bedkeeper.contract.pins import AGENT
from bedkeeper.contract.shares import colleagues_of
from bedkeeper_agent.hub import Hub

# Short, so that one call that hangs does not outlast a heartbeat lease.
_TIMEOUT = timedelta(seconds=5)
_ENDINGS = {
    api.END_CAUSE_RELEASED: "was released",
    api.END_CAUSE_EXPIRED: "has expired",
    api.END_CAUSE_FORCED: "was forced out",
    api.END_CAUSE_PREEMPTED: "was pre-empted",
    api.END_CAUSE_RECLAIMED: "was reclaimed from a process that had gone",
}


def now() -> float:
    """Unlike the event loop's clock, this one goes on while the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _overrides(lease: api.Lease, freeze: api.Freeze) -> bool:
    """Only an override has a warning. Restored records may show one that has ended, so it must postdate a closure."""
    is_later = lease.granted_at.ToMicroseconds() > freeze.frozen_at.ToMicroseconds()
    return bool(lease.warning) and (freeze.freeze_id != LAB or is_later)


@dataclass(frozen=True)
class Snapshot:
    # By `now`. The hub read its clock later than this, so a deadline that counts from here is never late.
    asked_at: float
    answer: ReadLeasesResponse
    states: dict[str, api.KeyState]
    leases: dict[str, api.Lease]

    @classmethod
    async def read(cls, hub: Hub, *keys: str) -> Self:
        asked_at = now()
        answer = await hub.peer.read(hub.api.ReadLeases, ReadLeasesRequest(keys=keys), timeout=_TIMEOUT)
        states, leases = {each.key: each for each in answer.keys}, {each.lease_id: each for each in answer.leases}
        return cls(asked_at, answer, states, leases)

    def deadline_of(self, lease: api.Lease) -> float:
        return self.asked_at + (lease.expires_at.ToMicroseconds() - self.answer.read_at.ToMicroseconds()) / 1e6

    def holders(self) -> dict[str, api.Lease]:
        """By key, the active leases that have not run out since."""
        held = {key: self.leases[state.lease_id] for key, state in self.states.items() if state.lease_id}
        return {
            key: lease
            for key, lease in held.items()
            if lease.state == api.LEASE_STATE_ACTIVE and self.deadline_of(lease) > now()
        }

    def session_pin(self, key: str) -> api.Pin | None:
        return next((pin for pin in self.states.get(key, api.KeyState()).pins if pin.service == AGENT), None)

    def why_not(self, lease_id: str, user: str, key: str) -> str:
        """Why the user may not act on the key, in words for them. Empty if they may."""
        lease, state = self.leases.get(lease_id), self.states.get(key, api.KeyState())
        if lease and user not in (lease.holder, *colleagues_of(lease)):
            if lease.HasField("transferred_at"):
                return "The lease has been transferred to another user, who does not share it with you."
            return "The lease is no longer shared with you."
        if lease and lease.HasField("ending"):
            by = f" by {lease.ending.actor}" if lease.ending.actor not in ("", user) else ""
            why = f" ({lease.ending.reason})" if lease.ending.reason else ""
            return f"The lease {_ENDINGS.get(lease.ending.cause, 'has ended')}{by}{why}."
        if lease and lease.state == api.LEASE_STATE_SUSPENDED:
            return "The lease has yielded to maintenance. Connect again when it has resumed."
        if lease is None or state.lease_id != lease_id or lease.state != api.LEASE_STATE_ACTIVE:
            return f"The lease no longer holds {key}, or the manifest no longer gives that to this agent."
        if freeze := next((each for each in state.freezes if not _overrides(lease, each)), None):
            what = "The lab is closed" if freeze.freeze_id == LAB else f"{key} was frozen by {freeze.actor}"
            return f"{what}: {freeze.reason.rstrip('.')}."
        if (pin := self.session_pin(key)) and pin.must_end:
            return "The lease is being transferred to another user."
        return ""
