"""This broker's instruments, as the manifest has them now."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadAssignmentRequest, RegisterBrokerRequest
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2_grpc import LabHostServiceStub
from bedkeeper.contract.keys import instrument_name
from bedkeeper.contract.limits import LONGEST_TIMEOUT
from bedkeeper.errors import BedkeeperError, NotFound, Unavailable
from bedkeeper_broker.device_queue import Dependencies, DeviceQueue
from bedkeeper_broker.open_resources import name_of
from bedkeeper_common import logs
from bedkeeper_common.peers import Peer

_REFRESH_EVERY = timedelta(seconds=2)


class InstrumentRegistry:
    def __init__(self, dependencies: Dependencies, orchestrator: Peer, name: str, address: str) -> None:
        self.dependencies = dependencies
        self._orchestrator = orchestrator
        self._api = LabHostServiceStub(orchestrator.channel)
        self._name, self._address = name, address
        self._known_digest = ""
        self._by_name: dict[str, Instrument] = {}
        self._queues: dict[str, DeviceQueue] = {}
        self._seen: set[str] = set()
        self._refreshing = asyncio.Lock()

    async def recover(self) -> None:
        for pin in await self.dependencies.journal.pins():
            await self._restore_pending_replies(pin.instrument)
            self.queue_of(pin.instrument.key).watch_pin(pin)

    def queue_of(self, key: str) -> DeviceQueue:
        if key not in self._queues:
            self._queues[key] = DeviceQueue(key, self.dependencies)
        return self._queues[key]

    async def find(self, device: str) -> Instrument:
        if (name := instrument_name(device)) not in self._by_name and not await self.refresh():
            raise Unavailable("The broker cannot read the manifest, so nothing was sent. Try again.")
        if name not in self._by_name:
            raise NotFound(f"The broker {self._name} has no {device[:200]!r}. Locate it again.")
        return self._by_name[name]

    async def refresh(self) -> bool:
        async with self._refreshing:
            try:
                request = ReadAssignmentRequest(known_digest=self._known_digest)
                answer = await self._orchestrator.read(self._api.ReadAssignment, request)
                if answer.HasField("assignment"):
                    for instrument in answer.assignment.instruments:
                        await self._restore_pending_replies(instrument)
                    self._known_digest = answer.assignment.digest
                    self._by_name = {name: each for each in answer.assignment.instruments for name in each.names}
                if self._by_name:
                    await self._orchestrator.read(
                        self._api.RegisterBroker, RegisterBrokerRequest(address=self._address)
                    )
            except BedkeeperError as error:
                logs.warning("manifest_refresh_failed", reason=error.reason, message=error.message)
                return False
        return True

    async def refresh_forever(self) -> None:
        try:
            while True:
                await self._end_stray_leases()
                await self.refresh()
                resources = {name_of(each.resource): each.resource for each in self._by_name.values()}
                await self.dependencies.open_resources.close_all_but(set(resources))
                for resource in resources.values():
                    self.dependencies.open_resources.of(resource).open_in_background(resource)
                await asyncio.sleep(_REFRESH_EVERY.total_seconds())
        finally:
            await asyncio.gather(*(queue.stop() for queue in self._queues.values()))
            await self.dependencies.open_resources.close_all_but(set())

    async def _end_stray_leases(self) -> None:
        """A crash or a lost answer may have left a lease for one operation that no operation is using."""
        for asked in await self.dependencies.journal.short_leases():
            if not (queue := self.queue_of(asked.request.keys.keys[0])).lock.locked():
                async with queue.lock:
                    with suppress(BedkeeperError):
                        await queue.release_short_lease(asked)

    async def _restore_pending_replies(self, instrument: Instrument) -> None:
        """The last process may have left a query unanswered."""
        if instrument.key not in self._seen:
            self._seen.add(instrument.key)
            # An operation is dated by its start, and its reply may come a timeout after it has timed out.
            if unread := await self.dependencies.journal.unread_replies(instrument.key, within=2 * LONGEST_TIMEOUT):
                self.dependencies.open_resources.of(instrument.resource).pending.add(unread)
