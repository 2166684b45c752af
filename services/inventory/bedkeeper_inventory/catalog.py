"""Manifests with their observations, each worked out once per digest and off the event loop."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.errors import NotFound
from bedkeeper_common.batching import Batches
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.database import Connection, Database
from bedkeeper_inventory import store
from bedkeeper_inventory.bed_index import BedIndex
from bedkeeper_inventory.document_names import MANIFEST
from bedkeeper_inventory.manifest.model import Bed, Manifest
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import ObservationRecord, latest_by_device, with_observations
from bedkeeper_inventory.observations_after_publish import after_publish

_MANIFESTS_KEPT = 3
_PRESENT_READS_AT_ONCE = 3
_CHANGES_KEPT = 64


@dataclass(frozen=True)
class Change:
    """What some observations replaced."""

    # The one that they ended.
    plan_version: int
    beds: Mapping[str, Bed]
    changes_certified: bool
    changes_addresses: bool


@dataclass(frozen=True)
class Snapshot:
    """A manifest with the observations of one moment."""

    manifest: Manifest
    index: BedIndex
    digest: str
    version: int = 0
    # An earlier version, if the observations since then change no plan.
    plan_version: int = 0
    # The latest that may have changed a plan, newest first.
    changes: tuple[Change, ...] = ()

    @property
    def version_fields(self) -> "_VersionFields":
        return {"manifest_digest": self.digest, "observations_version": self.version}


class _VersionFields(TypedDict):
    manifest_digest: str
    observations_version: int


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._present_reads = Batches[None, tuple[str, int]](self._read_present, at_once=_PRESENT_READS_AT_ONCE)
        self._manifests: SharedCache[Snapshot] = SharedCache(_MANIFESTS_KEPT)
        self._observed_snapshots: SharedCache[Snapshot] = SharedCache(_MANIFESTS_KEPT)
        self._latest = declared_snapshot(Manifest({}, ()), "")

    async def present(self) -> tuple[str, int]:
        """Asked of the database each time, so that a publish on another replica counts at once."""
        return await self._present_reads.submit(None)

    async def _read_present(self, askers: Sequence[None]) -> list[tuple[str, int]]:
        """Callers share only a statement that is sent after they have asked, so none gets an older answer."""
        async with self._database.reading() as connection:
            return [await store.present(connection, MANIFEST)] * len(askers)

    async def snapshot(self, digest: str, version: int = 0) -> Snapshot:
        """With no digest, the present one."""
        is_present = not digest
        if is_present:
            digest, version = await self.present()
        if not digest:
            raise NotFound("The lab has no manifest yet. An admin publishes one with `bedkeeper doc put beds FILE`.")
        known = await self._manifests.get(digest, lambda: self._load(digest))
        if version:
            known = await self._observed_snapshots.get(
                (digest, version), partial(self._apply_observations, known, version)
            )
        if is_present:
            self._latest = known
        return known

    async def predates_networks(self, digest: str) -> bool:
        async with self._database.reading() as connection:
            return await store.predates_networks(connection, digest)

    async def record(self, found: list[ObservationRecord]) -> None:
        async with self._database.transaction() as connection:
            await store.add_observations(connection, found)

    async def note_publish(self, connection: Connection, previous_digest: str, manifest: Manifest) -> None:
        """In the publish's transaction, so that no reader has the new manifest with observations that it ends."""
        before = (await self.snapshot(previous_digest)).manifest
        await store.lock_observations(connection)
        latest = latest_by_device(await store.latest_observations(connection))
        await store.add_observations(connection, await asyncio.to_thread(after_publish, before, manifest, latest))

    async def login_changes(self, since: int) -> list[Observation]:
        async with self._database.reading() as connection:
            return await store.login_changes(connection, since)

    async def remember(self, digest: str, manifest: Manifest) -> None:
        self._manifests.put(digest, await asyncio.to_thread(declared_snapshot, manifest, digest))

    async def _apply_observations(self, declared: Snapshot, version: int) -> Snapshot:
        """Starts from the latest snapshot where it can, since every job adds observations."""
        base = self._latest
        async with self._database.reading() as connection:
            is_behind = base.digest == declared.digest and base.version <= version
            if not (is_behind and await store.has_version(connection, base.version)):
                base = declared
            new_records = await store.latest_observations(connection, version, since=base.version)
        return await asyncio.to_thread(observed_snapshot, base, new_records, version)

    async def _load(self, digest: str) -> Snapshot:
        async with self._database.reading() as connection:
            version = await store.find(connection, MANIFEST, digest)
            content = await store.content(connection, digest) if version else None
        if content is None:
            raise NotFound("No manifest has this digest. `bedkeeper doc history beds` lists them.")
        report = Report(is_of_stored_file=True, predates_networks=await self.predates_networks(digest))
        return await asyncio.to_thread(lambda: declared_snapshot(read_manifest(content, report), digest))


def declared_snapshot(manifest: Manifest, digest: str) -> Snapshot:
    return Snapshot(manifest, BedIndex.of(manifest), digest)


def observed_snapshot(base: Snapshot, records: list[ObservationRecord], version: int) -> Snapshot:
    before = base.manifest
    after, changes_plans = with_observations(before, latest_by_device(records))
    if not changes_plans:
        return replace(base, manifest=after, version=version)
    replaced = {name: bed for name, bed in before.beds.items() if after.beds[name] is not bed}
    change = Change(base.plan_version, replaced, before.certified != after.certified, before.in_use is not after.in_use)
    index, changes = base.index.updated(before, after, replaced), (change, *base.changes)[:_CHANGES_KEPT]
    if after.pools_by_bed is not before.pools_by_bed:  # No earlier plan can be kept.
        changes = ()
    return Snapshot(after, index, base.digest, version, version, changes)
