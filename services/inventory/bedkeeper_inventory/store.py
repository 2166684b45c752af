"""The inventory's SQL: contents by digest, each name's versions, findings, and the brokers' addresses."""

from collections.abc import Iterable

import asyncpg

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.api.inventory.v1.document_service_pb2 import DocumentVersion
from bedkeeper_common.database import Connection
from bedkeeper_inventory.findings import Finding

_VERSION = "name, digest, size, published_by, published_at"
_LOCK_NAME = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper document ' || $1, 0))"
_CURRENT_DIGEST = "SELECT digest FROM inventory.versions WHERE name = $1 ORDER BY version DESC LIMIT 1"
_FIND = f"""
    SELECT {_VERSION} FROM inventory.versions WHERE name = $1 AND starts_with(digest, $2) ORDER BY version DESC LIMIT 1
"""
_CONTENT = "SELECT content FROM inventory.contents WHERE digest = $1"
_SAVE_CONTENT = "INSERT INTO inventory.contents (digest, content) VALUES ($1, $2) ON CONFLICT DO NOTHING"
_ADD_VERSION = f"""
    INSERT INTO inventory.versions (name, version, digest, size, published_by, published_at)
    SELECT $1, coalesce(max(version), 0) + 1, $2, $3, $4, clock_timestamp() FROM inventory.versions WHERE name = $1
    RETURNING {_VERSION}
"""
_CURRENT_VERSIONS = f"""
    SELECT DISTINCT ON (name) {_VERSION} FROM inventory.versions WHERE name > $1 ORDER BY name, version DESC LIMIT $2
"""
_HISTORY = f"""
    SELECT version, {_VERSION} FROM inventory.versions WHERE name = $1 AND ($2 = 0 OR version < $2::bigint)
    ORDER BY version DESC LIMIT $3
"""
_PRESENT = "SELECT digest, findings FROM inventory.present($1)"
# The time limit is for a replica that hangs with the lock, and would otherwise stop every booking.
_HOLD_UP_READERS = """
    SELECT set_config('idle_in_transaction_session_timeout', '25s', true),
        pg_advisory_xact_lock(hashtextextended('bedkeeper readers of the manifest', 0))
"""
_LATEST_FINDINGS = """
    SELECT DISTINCT ON (kind, subject, device) kind, subject, device, observation, serial, found_at
    FROM inventory.findings WHERE serial <= $1 ORDER BY kind, subject, device, serial DESC
"""
_ADD_FINDING = """
    INSERT INTO inventory.findings (serial, kind, subject, device, observation)
    SELECT coalesce(max(serial), 0) + 1, $1, $2, $3, $4 FROM inventory.findings
"""
_SAVE_BROKER = """
    INSERT INTO inventory.brokers (broker, address)
    SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM inventory.brokers WHERE broker = $1 AND address = $2)
    ON CONFLICT ON CONSTRAINT one_address_per_broker DO UPDATE SET address = excluded.address
"""
_BROKER_ADDRESS = "SELECT address FROM inventory.brokers WHERE broker = $1"


async def save_broker(connection: Connection, broker: str, address: str) -> None:
    await connection.execute(_SAVE_BROKER, broker, address)


async def broker_address(connection: Connection, broker: str) -> str:
    return await connection.fetchval(_BROKER_ADDRESS, broker) or ""


async def present(connection: Connection, name: str) -> tuple[str, int]:
    """A document's digest, and the version of the findings."""
    [(digest, version)] = await connection.fetch(_PRESENT, name)
    return digest or "", version or 0


async def hold_up_readers(connection: Connection) -> None:
    """Makes `present` wait until this transaction ends."""
    await connection.execute(_HOLD_UP_READERS)


async def latest_findings(connection: Connection, version: int) -> list[Finding]:
    found = []
    for kind, subject, device, encoded, serial, found_at in await connection.fetch(_LATEST_FINDINGS, version):
        observation = Observation.FromString(encoded)
        observation.observed_at.FromDatetime(found_at)
        found.append(Finding(kind, subject, device, observation, serial))
    return found


async def add_findings(connection: Connection, findings: Iterable[Finding]) -> None:
    """In a transaction. Under one lock, so that serials commit in order, and a version never gains a row."""
    await lock(connection, "/findings")
    rows = [(each.kind, each.subject, each.device, each.observation.SerializeToString()) for each in findings]
    await connection.executemany(_ADD_FINDING, rows)


async def lock(connection: Connection, name: str) -> None:
    await connection.execute(_LOCK_NAME, name)


async def current_digest(connection: Connection, name: str) -> str:
    """Empty if nothing has been published under the name."""
    return await connection.fetchval(_CURRENT_DIGEST, name) or ""


async def find(connection: Connection, name: str, digest_start: str = "") -> DocumentVersion | None:
    """The newest version whose digest starts like this."""
    row = await connection.fetchrow(_FIND, name, digest_start)
    return _version(row) if row else None


async def content(connection: Connection, digest: str) -> bytes | None:
    found: bytes | None = await connection.fetchval(_CONTENT, digest)
    return found


async def add(connection: Connection, version: DocumentVersion, content: bytes) -> DocumentVersion:
    """The caller holds the name's lock."""
    await connection.execute(_SAVE_CONTENT, version.digest, content)
    [row] = await connection.fetch(_ADD_VERSION, version.name, version.digest, version.size, version.published_by)
    return _version(row)


async def current_versions(connection: Connection, after_name: str, limit: int) -> list[DocumentVersion]:
    return [_version(row) for row in await connection.fetch(_CURRENT_VERSIONS, after_name, limit)]


async def history(connection: Connection, name: str, before: int, limit: int) -> list[tuple[int, DocumentVersion]]:
    """Versions with their numbers, newest first."""
    return [(row["version"], _version(row)) for row in await connection.fetch(_HISTORY, name, before, limit)]


def _version(row: asyncpg.Record) -> DocumentVersion:
    return DocumentVersion(**{name: value for name, value in row.items() if name != "version"})
