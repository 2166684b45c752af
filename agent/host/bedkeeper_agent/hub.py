"""The agent's door to the hub, and its part of the manifest as that is now."""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta

from bedkeeper.api.inventory.v1.assignment_pb2 import Assignment
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadAssignmentRequest
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2_grpc import LabHostServiceStub
from bedkeeper.errors import BedkeeperError
from bedkeeper_agent.latest import Latest
from bedkeeper_common import logs
from bedkeeper_common.peers import Peer

_POLL_PERIOD = timedelta(seconds=2)


class Hub:
    def __init__(self, name: str, orchestrator: Peer) -> None:
        self.name = name
        self.peer = orchestrator
        self.api = LabHostServiceStub(orchestrator.channel)
        self._assignment = Latest(Assignment(agent=name))
        self._refreshing = asyncio.Lock()

    @property
    def assignment(self) -> Assignment:
        """Empty until the hub has answered, and the last one seen while it does not."""
        return self._assignment.value

    def watch_assignment(self) -> AsyncIterator[Assignment]:
        """Gives it once it is known, and again whenever a new manifest changes it."""
        return self._assignment.follow()

    async def refresh(self) -> Assignment:
        """For a caller who names something that the last poll did not have."""
        async with self._refreshing:
            request = ReadAssignmentRequest(known_digest=self.assignment.digest)
            answer = await self.peer.read(self.api.ReadAssignment, request)
            if answer.HasField("assignment") and not (
                self._assignment.is_known and answer.assignment == self.assignment
            ):
                self._assignment.set(answer.assignment)
        return self.assignment

    async def follow_forever(self) -> None:
        is_failing = False
        while True:
            try:
                await self.refresh()
                is_failing = False
            except BedkeeperError as error:
                if not is_failing:
                    logs.warning("assignment_refresh_failed", reason=error.reason, message=error.message)
                is_failing = True
            await asyncio.sleep(_POLL_PERIOD.total_seconds())
