"""Manifests and plans, each worked out once per digest and off the event loop."""

import asyncio
from dataclasses import dataclass

from bedkeeper.api.inventory.v1.bed_pb2 import BookingNeed
from bedkeeper.api.leases.v1.lease_pb2 import AlternativeList
from bedkeeper.errors import NotFound
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.database import Database
from bedkeeper_common.digests import digest_of
from bedkeeper_inventory import store
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.reading import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.planning import Planner
from bedkeeper_inventory.references import MANIFEST

_MANIFESTS_KEPT = 3
_PLAN_BYTES_KEPT = 16 * 1024 * 1024
_PLAN_OVERHEAD = 1024


@dataclass(frozen=True)
class Plan:
    digest: str
    # An encoded AlternativeList, which takes a fraction of the memory.
    alternatives: bytes


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._manifests: SharedCache[Manifest] = SharedCache(_MANIFESTS_KEPT)
        self._plans: SharedCache[Plan] = SharedCache(_PLAN_BYTES_KEPT, lambda p: len(p.alternatives) + _PLAN_OVERHEAD)

    async def current_digest(self) -> str:
        """Asked of the database each time, so that a publish on another replica counts at once."""
        async with self._database.reading() as connection:
            return await store.current_digest(connection, MANIFEST)

    async def manifest(self, digest: str) -> tuple[str, Manifest]:
        """The manifest with this digest, or the current one, and its digest."""
        digest = digest or await self.current_digest()
        if not digest:
            raise NotFound("The lab has no manifest yet. An admin publishes one with `bedkeeper doc put beds FILE`.")
        return digest, await self._manifests.get(digest, lambda: self._load(digest))

    def remember(self, digest: str, manifest: Manifest) -> None:
        self._manifests.put(digest, manifest)

    async def plan(self, digest: str, manifest: Manifest, booking: BookingNeed) -> Plan:
        def work_out() -> Plan:
            listed: AlternativeList = Planner(manifest, booking).alternatives()
            return Plan(digest_of(listed), listed.SerializeToString())

        return await self._plans.get((digest, digest_of(booking)), lambda: asyncio.to_thread(work_out))

    async def _load(self, digest: str) -> Manifest:
        async with self._database.reading() as connection:
            version = await store.find(connection, MANIFEST, digest)
            content = await store.content(connection, digest) if version else None
        if content is None:
            raise NotFound("No manifest has this digest. `bedkeeper doc history beds` lists them.")
        # What was published stays readable, even if a later release would find a problem in it.
        return await asyncio.to_thread(read_manifest, content, Report())
