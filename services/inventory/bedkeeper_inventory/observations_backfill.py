"""Upgrades a database from release 0.1.0, once, by replaying each publish's effect on the stored observations."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

from bedkeeper.contract.keys import fold
from bedkeeper_common.database import Database
from bedkeeper_inventory import store
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.document_names import MANIFEST
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.observations import DeviceId, Kind, ObservationRecord, device_id_of
from bedkeeper_inventory.observations_after_publish import after_publish

_IS_DUE = "SELECT EXISTS (SELECT FROM inventory.backfill_due)"
_CLAIM = "DELETE FROM inventory.backfill_due RETURNING true"
_PUBLISHES = "SELECT published_at, digest FROM inventory.versions WHERE name = $1 ORDER BY version"


async def backfill_observations(database: Database, catalog: Catalog) -> None:
    while True:
        async with database.reading() as connection:
            if not await connection.fetchval(_IS_DUE):
                return
            present = await store.present(connection, MANIFEST)
            publishes = [(at, digest) for at, digest in await connection.fetch(_PUBLISHES, MANIFEST)]
            stored = await store.all_observations(connection)
        records = await _replayed([each for each in stored if each.kind != Kind.CERTIFIED], publishes, catalog)
        async with database.transaction() as connection:
            await store.lock(connection, MANIFEST)
            await store.lock_observations(connection)
            # A replica of the older release may have gone on meanwhile.
            if present == await store.present(connection, MANIFEST) and await connection.fetchval(_CLAIM):
                await store.add_observations(connection, records)


async def _replayed(
    stored: list[ObservationRecord], publishes: list[tuple[datetime, str]], catalog: Catalog
) -> list[ObservationRecord]:
    """The latest of each kind for each device, oldest first."""
    known: dict[DeviceId, dict[str, ObservationRecord]] = {}
    serials = count(1)

    def add(records: Iterable[ObservationRecord]) -> None:
        for each in records:
            known.setdefault((each.subject, each.device), {})[each.kind] = replace(each, serial=next(serials))

    manifest, left = Manifest({}, ()), stored[::-1]
    ends = [at for at, _ in publishes[1:]] + [datetime.max.replace(tzinfo=UTC)]
    for (_, digest), end in zip(publishes, ends, strict=False):
        meanwhile = []
        while left and left[-1].observation.observed_at.ToDatetime(UTC) < end:
            meanwhile.append(left.pop())
        if known or meanwhile:
            before, manifest = manifest, (await catalog.snapshot(digest)).manifest
            add(await asyncio.to_thread(after_publish, before, manifest, known))
            add(_with_current_subject(each, manifest) for each in meanwhile)
    return sorted((each for found in known.values() for each in found.values()), key=lambda each: each.serial)


def _with_current_subject(record: ObservationRecord, manifest: Manifest) -> ObservationRecord:
    """Release 0.1.0 stored a shared device's observations under the bed through which they were made."""
    devices = bed.devices if (bed := manifest.beds.get(record.subject)) else ()
    subject = next((device_id_of(each)[0] for each in devices if fold(each.name) == record.device), record.subject)
    return replace(record, subject=subject)
