"""Once, for a database from release 0.1.0: does to its findings what each publish since would have done today."""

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
from bedkeeper_inventory.observations import Finding, Kind, Place, place_of
from bedkeeper_inventory.observations_after_publish import after_publish

_IS_DUE = "SELECT EXISTS (SELECT FROM inventory.backfill_due)"
_CLAIM = "DELETE FROM inventory.backfill_due RETURNING true"
_PUBLISHES = "SELECT published_at, digest FROM inventory.versions WHERE name = $1 ORDER BY version"


async def backfill_findings(database: Database, catalog: Catalog) -> None:
    while True:
        async with database.reading() as connection:
            if not await connection.fetchval(_IS_DUE):
                return
            present = await store.present(connection, MANIFEST)
            publishes = [(at, digest) for at, digest in await connection.fetch(_PUBLISHES, MANIFEST)]
            stored = await store.every_finding(connection)
        findings = await _replayed([each for each in stored if each.kind != Kind.CERTIFIED], publishes, catalog)
        async with database.transaction() as connection:
            await store.lock(connection, MANIFEST)
            await store.lock_findings(connection)
            # A replica of the older release may have gone on meanwhile.
            if present == await store.present(connection, MANIFEST) and await connection.fetchval(_CLAIM):
                await store.add_findings(connection, findings)


async def _replayed(stored: list[Finding], publishes: list[tuple[datetime, str]], catalog: Catalog) -> list[Finding]:
    """The latest of each kind for each device, oldest first."""
    known: dict[Place, dict[str, Finding]] = {}
    serials = count(1)

    def add(findings: Iterable[Finding]) -> None:
        for each in findings:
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
            add(_refiled(each, manifest) for each in meanwhile)
    return sorted((each for found in known.values() for each in found.values()), key=lambda each: each.serial)


def _refiled(finding: Finding, manifest: Manifest) -> Finding:
    """A shared device's were stored under the bed through which they were made."""
    devices = bed.devices if (bed := manifest.beds.get(finding.subject)) else ()
    subject = next((place_of(each)[0] for each in devices if fold(each.name) == finding.device), finding.subject)
    return replace(finding, subject=subject)
