"""Each lab host's part of the manifest."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from bedkeeper.api.inventory.v1.assignment_pb2 import Assignment
from bedkeeper.api.inventory.v1.assignment_service_pb2 import GetAssignmentRequest
from bedkeeper.api.inventory.v1.assignment_service_pb2_grpc import AssignmentServiceStub
from bedkeeper.contract.assignments import keys_of
from bedkeeper.errors import Unavailable
from bedkeeper_common.callers import Caller
from bedkeeper_common.peers import Peer

# A lab host asks for its assignment more often than this, so that its other calls rarely wait for the inventory.
_FRESH_FOR = timedelta(seconds=3)
_TIMEOUT = timedelta(seconds=10)


@dataclass
class _Known:
    assignment: Assignment
    keys: frozenset[str]
    asked_at: float


class Assignments:
    def __init__(self, inventory: Peer) -> None:
        self._inventory = inventory
        self._api = AssignmentServiceStub(inventory.channel)
        self._known: dict[str, _Known] = {}

    async def fetch(self, host: Caller) -> Assignment:
        known, asked_at = self._known.get(host.name), time.monotonic()
        request = GetAssignmentRequest(agent=host.agent, known_digest=known.assignment.digest if known else "")
        if known:
            known.asked_at = asked_at  # Even if it fails, or each call would wait for an inventory that is down.
        answer = await self._inventory.read(self._api.GetAssignment, request, timeout=_TIMEOUT)
        if known is None or answer.HasField("assignment"):
            if host.is_lone_broker:
                answer.assignment.ClearField("beds")
                answer.assignment.ClearField("shared")
            self._known[host.name] = known = _Known(answer.assignment, keys_of(answer.assignment), asked_at)
        return known.assignment

    async def own_keys(self, host: Caller, wanted: Collection[str] = ()) -> frozenset[str]:
        """Asks again if one of `wanted` is missing. While the inventory is down, its last answer stands."""
        if (known := self._known.get(host.name)) is None:
            await self.fetch(host)
        elif not known.keys.issuperset(wanted) or time.monotonic() - known.asked_at > _FRESH_FOR.total_seconds():
            with suppress(Unavailable):
                await self.fetch(host)
        return self._known[host.name].keys

    def last_seen(self, host: Caller) -> tuple[Assignment, frozenset[str]]:
        """For a host that `own_keys` has answered for."""
        return self._known[host.name].assignment, self._known[host.name].keys
