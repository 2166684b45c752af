"""The inventory's SQL: contents by digest, each name's versions, observations, and the brokers' addresses."""

from collections.abc import Iterable

import asyncpg

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.api.inventory.v1.document_service_pb2 import DocumentVersion
from bedkeeper_common.database import Connection
from bedkeeper_inventory.observations import THE_LAB, Kind, ObservationRecord, superseding_kinds
from bedkeeper_inventory.policy.model import Policy

_VERSION = "name, digest, size, published_by, published_at"
_LOCK_NAME = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper document ' || $1, 0))"
_CURRENT_DIGEST = "SELECT digest FROM inventory.versions WHERE name = $1 ORDER BY version DESC LIMIT 1"
_FIND = f"""
    SELECT {_VERSION} FROM inventory.versions WHERE name = $1 AND starts_with(digest, $2) ORDER BY version DESC LIMIT 1
"""
_FIND_DIGESTS = """
    SELECT (
        SELECT digest FROM inventory.versions WHERE name = w.name AND starts_with(digest, w.start)
        ORDER BY version DESC LIMIT 1
    )
    FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS w (name, start, place) ORDER BY place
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
_BLOCK_READERS = """
    SELECT set_config('idle_in_transaction_session_timeout', '25s', true),
        pg_advisory_xact_lock(hashtextextended('bedkeeper readers of the manifest', 0))
"""
_OBSERVATION = "kind, subject, device, observation, attempt, serial, found_at"
_ALL_OBSERVATIONS = f"SELECT {_OBSERVATION} FROM inventory.findings ORDER BY serial"
_LOGIN_CHANGES = "SELECT observation FROM inventory.findings WHERE serial > $1 AND kind = $2 ORDER BY serial"
_POLICY = """
    SELECT observation FROM inventory.findings WHERE (kind, subject, device) = ($1, $2, $3) ORDER BY serial DESC LIMIT 1
"""
_PREDATES_NETWORKS = "SELECT true FROM inventory.manifests_before_networks WHERE digest = $1"
_HAS_VERSION = "SELECT EXISTS (SELECT FROM inventory.findings WHERE serial = $1)"
_LATEST_OBSERVATIONS = f"""
    SELECT {_OBSERVATION}
    FROM (SELECT DISTINCT subject, device FROM inventory.findings WHERE serial > $1 AND serial <= $2) AS place (s, d),
    unnest($3::text[]) AS kinds (k),
    LATERAL (
        SELECT {_OBSERVATION} FROM inventory.findings f
        WHERE (kind, subject, device) = (k, s, d) AND serial <= $2 AND NOT (kind = 'changing' AND EXISTS (
            SELECT FROM inventory.findings
            WHERE attempt = f.attempt AND attempt <> '' AND kind = 'unchanged' AND serial <= $2
        ))
        ORDER BY serial DESC LIMIT 1
    ) AS latest
"""
# Serials follow the clock. Otherwise a restore or a failover could reuse one that a cache still holds.
# A late request adds nothing: neither a superseded observation, nor the start of an upgrade that has finished.
_ADD_OBSERVATION = """
    INSERT INTO inventory.findings (serial, kind, subject, device, observation, attempt, read_after)
    SELECT greatest(
        (SELECT max(serial) + 1 FROM inventory.findings), (extract(epoch FROM clock_timestamp()) * 1000000)::bigint
    ), $1, $2, $3, $4, $5, $6
    WHERE NOT EXISTS (
        SELECT FROM inventory.findings
        WHERE kind = ANY($7::text[]) AND subject = $2 AND device = $3
            AND serial > $6::bigint AND coalesce(read_after, serial) > $6::bigint
    ) AND NOT ($1::text = 'changing' AND EXISTS (
        SELECT FROM inventory.findings
        WHERE attempt = $5::text AND attempt <> '' AND kind = 'build' AND subject = $2 AND device = $3
    ))
"""
_NO_LIMIT = 2**63 - 1
_SAVE_BROKER = """
    INSERT INTO inventory.brokers (broker, address)
    SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM inventory.brokers WHERE broker = $1 AND address = $2)
    ON CONFLICT ON CONSTRAINT one_address_per_broker DO UPDATE SET address = excluded.address
"""
_BROKER_ADDRESS = "SELECT address FROM inventory.brokers WHERE broker = $1"


async def save_broker(connection: Connection, broker: str, address: str) -> None:
    await connection.execute(_SAVE_BROKER, broker, address)


async def broker_address(connection: Connection, broker: str) -> str | None:
    """Empty for a broker inside an agent, and None for one that has never run."""
    address: str | None = await connection.fetchval(_BROKER_ADDRESS, broker)
    return address


async def present(connection: Connection, name: str) -> tuple[str, int]:
    """A document's digest, and the version of the observations."""
    [(digest, version)] = await connection.fetch(_PRESENT, name)
    return digest or "", version or 0


async def block_readers(connection: Connection) -> None:
    """Makes `present` wait until this transaction ends."""
    await connection.execute(_BLOCK_READERS)


async def predates_networks(connection: Connection, digest: str) -> bool:
    return bool(await connection.fetchval(_PREDATES_NETWORKS, digest))


async def policy(connection: Connection) -> Policy:
    stored = await connection.fetchval(_POLICY, Kind.POLICY, *THE_LAB)
    return Policy.decoded(Observation.FromString(stored).values[0]) if stored else Policy()


async def has_version(connection: Connection, version: int) -> bool:
    return bool(await connection.fetchval(_HAS_VERSION, version))


async def latest_observations(
    connection: Connection, version: int = _NO_LIMIT, *, since: int = 0
) -> list[ObservationRecord]:
    """The latest of each kind, for each device with an observation after `since`. A withdrawn upgrade is left out."""
    return list(map(_observation_record, await connection.fetch(_LATEST_OBSERVATIONS, since, version, list(Kind))))


async def login_changes(connection: Connection, since: int) -> list[Observation]:
    return [Observation.FromString(stored) for (stored,) in await connection.fetch(_LOGIN_CHANGES, since, Kind.LOGIN)]


async def all_observations(connection: Connection) -> list[ObservationRecord]:
    return list(map(_observation_record, await connection.fetch(_ALL_OBSERVATIONS)))


async def lock_observations(connection: Connection) -> None:
    """So that serials commit in order, and a version never gains a row."""
    await lock(connection, "/findings")


async def add_observations(connection: Connection, records: Iterable[ObservationRecord]) -> None:
    """In a transaction."""
    await lock_observations(connection)
    rows = [
        (
            f.kind,
            f.subject,
            f.device,
            f.observation.SerializeToString(),
            f.attempt,
            f.read_after,
            superseding_kinds(f.kind),
        )
        for f in records
    ]
    await connection.executemany(_ADD_OBSERVATION, rows)


async def lock(connection: Connection, name: str) -> None:
    await connection.execute(_LOCK_NAME, name)


async def find_digests(connection: Connection, references: list[tuple[str, str]]) -> list[str]:
    """For each name and start of a digest, the newest version's digest, or empty."""
    rows = await connection.fetch(_FIND_DIGESTS, [name for name, _ in references], [start for _, start in references])
    return [digest or "" for (digest,) in rows]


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


def _observation_record(row: asyncpg.Record) -> ObservationRecord:
    observation = Observation.FromString(row["observation"])
    if not observation.HasField("observed_at"):  # A copy of an earlier observation keeps that one's time.
        observation.observed_at.FromDatetime(row["found_at"])
    return ObservationRecord(
        row["kind"], row["subject"], row["device"], observation, row["attempt"], serial=row["serial"]
    )
