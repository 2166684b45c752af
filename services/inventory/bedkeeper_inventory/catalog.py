"""Manifests and plans, each worked out once per digest and off the event loop."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import TypedDict

from bedkeeper.api.inventory.v1.bed_pb2 import BookingNeed
from bedkeeper.api.leases.v1.lease_pb2 import AlternativeList
from bedkeeper.errors import NotFound
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.digests import digest_of
from bedkeeper_inventory import store
from bedkeeper_inventory.document_names import MANIFEST
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.manifest.reading import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import Finding, by_place, overlaid
from bedkeeper_inventory.observations_after_publish import after_publish
from bedkeeper_inventory.planning import Planner

_MANIFESTS_KEPT = 3
_PLAN_BYTES_KEPT = 16 * 1024 * 1024
_PLAN_OVERHEAD = 1024


@dataclass(frozen=True)
class Plan:
    digest: str
    # An encoded AlternativeList, which takes a fraction of the memory.
    alternatives: bytes


@dataclass(frozen=True)
class Snapshot:
    """A manifest with the findings of one moment."""

    manifest: Manifest
    digest: str
    version: int
    # An earlier version, if the findings since then change no plan.
    plan_version: int

    @property
    def names(self) -> "_Names":
        return {"manifest_digest": self.digest, "observations_version": self.version}


class _Names(TypedDict):
    manifest_digest: str
    observations_version: int


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._manifests: SharedCache[Manifest] = SharedCache(_MANIFESTS_KEPT)
        self._overlaid: SharedCache[Snapshot] = SharedCache(_MANIFESTS_KEPT)
        self._latest = Snapshot(Manifest({}, ()), "", 0, 0)
        self._plans: SharedCache[Plan] = SharedCache(_PLAN_BYTES_KEPT, lambda p: len(p.alternatives) + _PLAN_OVERHEAD)

    async def present(self) -> tuple[str, int]:
        """Asked of the database each time, so that a publish on another replica counts at once."""
        async with self._database.reading() as connection:
            return await store.present(connection, MANIFEST)

    async def snapshot(self, digest: str, version: int = 0) -> Snapshot:
        """With no digest, the present one."""
        is_present = not digest
        if is_present:
            digest, version = await self.present()
        if not digest:
            raise NotFound("The lab has no manifest yet. An admin publishes one with `bedkeeper doc put beds FILE`.")
        known = Snapshot(await self._manifests.get(digest, lambda: self._load(digest)), digest, 0, 0)
        if version:
            known = await self._overlaid.get((digest, version), partial(self._overlay, known, version))
        if is_present:
            self._latest = known
        return known

    async def record(self, found: list[Finding]) -> None:
        async with self._database.transaction() as connection:
            await store.add_findings(connection, found)

    async def note_publish(self, connection: Connection, previous_digest: str, manifest: Manifest) -> None:
        """In the publish's transaction, so that no reader has the new manifest with observations that it ends."""
        before = (await self.snapshot(previous_digest)).manifest
        await store.lock_findings(connection)
        latest = by_place(await store.latest_findings(connection))
        await store.add_findings(connection, await asyncio.to_thread(after_publish, before, manifest, latest))

    def remember(self, digest: str, manifest: Manifest) -> None:
        self._manifests.put(digest, manifest)

    async def plan(self, snapshot: Snapshot, booking: BookingNeed) -> Plan:
        def work_out() -> Plan:
            listed: AlternativeList = Planner(snapshot.manifest, booking).alternatives()
            return Plan(digest_of(listed), listed.SerializeToString())

        return await self._plans.get(
            (snapshot.digest, snapshot.plan_version, digest_of(booking)), lambda: asyncio.to_thread(work_out)
        )

    async def _overlay(self, declared: Snapshot, version: int) -> Snapshot:
        """Goes on from the latest snapshot where it can, since every job adds findings."""
        base = self._latest
        async with self._database.reading() as connection:
            is_behind = base.digest == declared.digest and base.version <= version
            if not (is_behind and await store.has_version(connection, base.version)):
                base = declared
            news = await store.latest_findings(connection, version, since=base.version)
        manifest, changes_plans = await asyncio.to_thread(overlaid, base.manifest, by_place(news))
        return Snapshot(manifest, declared.digest, version, version if changes_plans else base.plan_version)

    async def _load(self, digest: str) -> Manifest:
        async with self._database.reading() as connection:
            version = await store.find(connection, MANIFEST, digest)
            content = await store.content(connection, digest) if version else None
        if content is None:
            raise NotFound("No manifest has this digest. `bedkeeper doc history beds` lists them.")
        return await asyncio.to_thread(read_manifest, content, Report(is_of_stored_file=True))
