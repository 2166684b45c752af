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
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import ObservationRecord, latest_by_device, with_observations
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
    """A manifest with the observations of one moment."""

    manifest: Manifest
    digest: str
    version: int
    # An earlier version, if the observations since then change no plan.
    plan_version: int

    @property
    def version_fields(self) -> "_VersionFields":
        return {"manifest_digest": self.digest, "observations_version": self.version}


class _VersionFields(TypedDict):
    manifest_digest: str
    observations_version: int


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._manifests: SharedCache[Manifest] = SharedCache(_MANIFESTS_KEPT)
        self._observed_snapshots: SharedCache[Snapshot] = SharedCache(_MANIFESTS_KEPT)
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
            known = await self._observed_snapshots.get(
                (digest, version), partial(self._apply_observations, known, version)
            )
        if is_present:
            self._latest = known
        return known

    async def record(self, found: list[ObservationRecord]) -> None:
        async with self._database.transaction() as connection:
            await store.add_observations(connection, found)

    async def note_publish(self, connection: Connection, previous_digest: str, manifest: Manifest) -> None:
        """In the publish's transaction, so that no reader has the new manifest with observations that it ends."""
        before = (await self.snapshot(previous_digest)).manifest
        await store.lock_observations(connection)
        latest = latest_by_device(await store.latest_observations(connection))
        await store.add_observations(connection, await asyncio.to_thread(after_publish, before, manifest, latest))

    def remember(self, digest: str, manifest: Manifest) -> None:
        self._manifests.put(digest, manifest)

    async def plan(self, snapshot: Snapshot, booking: BookingNeed) -> Plan:
        def compute() -> Plan:
            listed: AlternativeList = Planner(snapshot.manifest, booking).alternatives()
            return Plan(digest_of(listed), listed.SerializeToString())

        return await self._plans.get(
            (snapshot.digest, snapshot.plan_version, digest_of(booking)), lambda: asyncio.to_thread(compute)
        )

    async def _apply_observations(self, declared: Snapshot, version: int) -> Snapshot:
        """Starts from the latest snapshot where it can, since every job adds observations."""
        base = self._latest
        async with self._database.reading() as connection:
            is_behind = base.digest == declared.digest and base.version <= version
            if not (is_behind and await store.has_version(connection, base.version)):
                base = declared
            new_records = await store.latest_observations(connection, version, since=base.version)
        manifest, changes_plans = await asyncio.to_thread(
            with_observations, base.manifest, latest_by_device(new_records)
        )
        return Snapshot(manifest, declared.digest, version, version if changes_plans else base.plan_version)

    async def _load(self, digest: str) -> Manifest:
        async with self._database.reading() as connection:
            version = await store.find(connection, MANIFEST, digest)
            content = await store.content(connection, digest) if version else None
        if content is None:
            raise NotFound("No manifest has this digest. `bedkeeper doc history beds` lists them.")
        return await asyncio.to_thread(read_manifest, content, Report(is_of_stored_file=True))
