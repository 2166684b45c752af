"""Tells the lease service which keys the manifest gives agents to look after."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.leases.v1.fitness_pb2 import Unit
from bedkeeper.api.leases.v1.lease_service_pb2 import SetUnitsRequest
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.contract import keys
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.database import Database
from bedkeeper_common.digests import digest_of
from bedkeeper_common.peers import Peer
from bedkeeper_common.session_timeouts import set_local_idle_timeout
from bedkeeper_inventory import store
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.document_names import MANIFEST
from bedkeeper_inventory.lease_service_sync import before_commit
from bedkeeper_inventory.manifest.model import Device, Manifest

# The first manifest of a large lab takes many changes.
_TIMEOUT = timedelta(minutes=2)


def units_of(manifest: Manifest) -> SetUnitsRequest:
    """A manifest with no agent has an empty digest."""
    request = SetUnitsRequest()

    def add(name: str, agent: str, devices: Iterable[Device]) -> None:
        unit = Unit(name=name, lab_host=agent)
        for device in devices:
            unit.keys.extend(device.keys)
            if device.served and device.served.reset and not device.withheld:
                unit.reset_keys.extend(device.keys)
        if unit.keys:
            request.units.append(unit)

    for name, bed in manifest.beds.items():
        if bed.agent:
            add(keys.BED + name, bed.agent, (device for device in bed.devices if device.key_prefix != keys.SHARED))
    for device in manifest.shared:
        if device.agent:
            add(device.path, device.agent, [device])
    request.digest = digest_of(request) if request.units else ""
    return request


class UnitSender:
    def __init__(self, database: Database, catalog: Catalog, leases: Peer | None) -> None:
        self._database = database
        self._catalog = catalog
        self._leases = leases
        self._units: SharedCache[SetUnitsRequest] = SharedCache(2)

    async def add(self, manifest: Manifest, previous_digest: str) -> None:
        """In a publish's transaction, so that no lease on a new key ends uncleaned.

        It changes no other key, since the commit may yet fail. `follow` does that afterwards.
        """
        request = await asyncio.to_thread(units_of, manifest)
        if self._leases is None or request.digest in ("", (await self._of(previous_digest)).digest):
            return
        request.only_add = True
        with before_commit():
            await self._leases.change(LeaseServiceStub(self._leases.channel).SetUnits, request, None, timeout=_TIMEOUT)

    async def follow(self) -> None:
        """Brings the lease service into line with the present manifest. If that fails, the next call does it."""
        with suppress(Unavailable, OutcomeUnknown):
            if self._leases and (digest := (await self._catalog.present())[0]):
                await self._follow(self._leases, digest)

    async def _follow(self, leases: Peer, digest: str) -> None:
        set_units, units = LeaseServiceStub(leases.channel).SetUnits, await self._of(digest)
        found = await leases.read(set_units, SetUnitsRequest(digest=units.digest, only_compare=True))
        dropped: set[str] = set()
        if found.reported_keys:
            dropped = set(found.reported_keys) - (await self._catalog.snapshot(digest)).manifest.device_keys
        if found.is_current and not dropped:
            return
        async with self._database.transaction() as connection:
            await connection.execute(set_local_idle_timeout(2 * _TIMEOUT))
            # So that this cannot take away what a publish has just added.
            await store.lock(connection, MANIFEST)
            if await store.current_digest(connection, MANIFEST) == digest:
                request = SetUnitsRequest(digest=units.digest, units=units.units, dropped_keys=sorted(dropped))
                await leases.change(set_units, request, None, timeout=_TIMEOUT)

    async def _of(self, digest: str) -> SetUnitsRequest:
        async def work_out() -> SetUnitsRequest:
            return await asyncio.to_thread(units_of, (await self._catalog.snapshot(digest)).manifest)

        return await self._units.get(digest, work_out) if digest else SetUnitsRequest()
