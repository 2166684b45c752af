"""This broker's instruments, as the manifest has them now."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.api.inventory.v1.instrument_service_pb2 import AnnounceBrokerRequest
from bedkeeper.api.inventory.v1.instrument_service_pb2_grpc import InstrumentServiceStub
from bedkeeper.contract.keys import instrument_name
from bedkeeper.contract.limits import LONGEST_TIMEOUT
from bedkeeper.errors import BedkeeperError, NotFound, Unavailable
from bedkeeper_broker.device_queue import Lane, Workshop
from bedkeeper_broker.open_resources import name_of
from bedkeeper_common import logs
from bedkeeper_common.peers import Peer

_REFRESH_EVERY = timedelta(seconds=2)


class Rack:
    def __init__(self, shop: Workshop, inventory: Peer, announcement: AnnounceBrokerRequest) -> None:
        self.shop = shop
        self._inventory = inventory
        self._api = InstrumentServiceStub(inventory.channel)
        self._announcement = announcement
        self._by_name: dict[str, Instrument] = {}
        self._lanes: dict[str, Lane] = {}
        self._seen: set[str] = set()
        self._refreshing = asyncio.Lock()

    async def recover(self) -> None:
        for pin in await self.shop.journal.pins():
            await self._note(pin.instrument)
            self.lane(pin.instrument.key).adopt(pin)

    def lane(self, key: str) -> Lane:
        if key not in self._lanes:
            self._lanes[key] = Lane(key, self.shop)
        return self._lanes[key]

    async def find(self, device: str) -> Instrument:
        if (name := instrument_name(device)) not in self._by_name and not await self.refresh():
            raise Unavailable("The broker cannot read the manifest, so nothing was sent. Try again.")
        if name not in self._by_name:
            raise NotFound(f"The broker {self._announcement.broker} has no {device[:200]!r}. Locate it again.")
        return self._by_name[name]

    async def refresh(self) -> bool:
        async with self._refreshing:
            try:
                answer = await self._inventory.read(self._api.AnnounceBroker, self._announcement)
            except BedkeeperError as error:
                logs.warning("manifest_refresh_failed", reason=error.reason, message=error.message)
                return False
            if answer.manifest_digest != self._announcement.known_manifest_digest:
                for instrument in answer.instruments:
                    await self._note(instrument)
                self._announcement.known_manifest_digest = answer.manifest_digest
                self._by_name = {name: each for each in answer.instruments for name in each.names}
        return True

    async def keep_fresh(self) -> None:
        try:
            while True:
                await self._end_stray_leases()
                await self.refresh()
                resources = {name_of(each.resource): each.resource for each in self._by_name.values()}
                await self.shop.ports.close_all_but(set(resources))
                for resource in resources.values():
                    self.shop.ports.of(resource).tend(resource)
                await asyncio.sleep(_REFRESH_EVERY.total_seconds())
        finally:
            await asyncio.gather(*(lane.stop() for lane in self._lanes.values()))
            await self.shop.ports.close_all_but(set())

    async def _end_stray_leases(self) -> None:
        """A crash or a lost answer may have left a lease for one operation that no operation is using."""
        for asked in await self.shop.journal.short_leases():
            if not (lane := self.lane(asked.request.keys.keys[0])).queue.locked():
                async with lane.queue:
                    with suppress(BedkeeperError):
                        await lane.give_back(asked)

    async def _note(self, instrument: Instrument) -> None:
        """The last process may have left a query unanswered."""
        if instrument.key not in self._seen:
            self._seen.add(instrument.key)
            # An operation is dated by its start, and its reply may come a timeout after it has timed out.
            if owed := await self.shop.journal.replies_owed(instrument.key, within=2 * LONGEST_TIMEOUT):
                self.shop.ports.of(instrument.resource).debt.add(owed)
