"""Dispatch's SQL."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

import asyncpg

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PutImagePartRequest
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_KIND_RUN, JOB_STATE_ENDED
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.contract.keys import fold
from bedkeeper.errors import LimitExceeded
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.user_limits import StorageLimit
from bedkeeper_definitions.files import parse_definition
from bedkeeper_dispatch.files.store import CopyStore, start_copy
from bedkeeper_dispatch.images import ImageFolder
from bedkeeper_dispatch.notice_source import add_outcome
from bedkeeper_dispatch.rules.lifecycle import needs_worker

_COLUMNS = "serial, request_digest, record, version, cancelled_by, claim, clock_timestamp() AS now"
_SET_RECORD = """
    record = $2, owner = $3, bed = $4, lease_id = $5, bundle_digest = $6, is_open = $7, needs_driver = $8,
    has_doubt = $9
"""
_INSERT = """
    INSERT INTO dispatch.jobs
        (job_id, record, owner, bed, lease_id, bundle_digest, is_open, needs_driver, has_doubt, request_digest)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
"""
_FIND = f"SELECT {_COLUMNS} FROM dispatch.jobs WHERE job_id = $1"
_FIND_BETWEEN = f"SELECT {_COLUMNS} FROM dispatch.jobs WHERE job_id BETWEEN $1 AND $2 ORDER BY serial DESC"
_VERSION = "SELECT version FROM dispatch.jobs WHERE job_id = $1"
_SAVE = f"""
    UPDATE dispatch.jobs SET {_SET_RECORD}, version = version + 1
    WHERE job_id = $1 AND claim = $10 AND (cancelled_by = '' OR NOT $11)
    RETURNING version, cancelled_by
"""
_REPLACE = f"""
    UPDATE dispatch.jobs SET {_SET_RECORD}, version = version + 1, cancelled_by = $10, claim = NULL,
        claimed_until = NULL
    WHERE job_id = $1
"""
_WAKE = """
    UPDATE dispatch.jobs SET version = version + 1, cancelled_by = coalesce(nullif(cancelled_by, ''), $2)
    WHERE job_id = $1 AND is_open
"""
_CLAIM = f"""
    UPDATE dispatch.jobs SET claim = gen_random_uuid(), claimed_until = clock_timestamp() + $2
    WHERE job_id IN (
        SELECT job_id FROM dispatch.jobs
        WHERE needs_driver AND (claim IS NULL OR (claimed_until < clock_timestamp() AND claim <> ALL ($1)))
        ORDER BY serial LIMIT 100 FOR UPDATE SKIP LOCKED
    )
    RETURNING {_COLUMNS}
"""
_RENEW_CLAIMS = (
    "UPDATE dispatch.jobs SET claimed_until = clock_timestamp() + $2 WHERE needs_driver AND claim = ANY ($1)"
)
_LIST = f"""
    SELECT {_COLUMNS} FROM dispatch.jobs
    WHERE $1 IN ('', owner) AND $2 IN ('', bed) AND (is_open OR NOT $3) AND ($4 = 0 OR serial < $4::bigint)
        AND ($6 = '' OR lease_id::text = $6) AND (NOT $7 OR (is_open AND has_doubt IS NOT FALSE))
    ORDER BY serial DESC LIMIT $5
"""
_LOCK_JOBS_OF_LEASE = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper jobs of ' || $1, 0))"
_CONFLICTING_JOB = f"""
    SELECT {_COLUMNS} FROM dispatch.jobs WHERE lease_id = $1 AND (is_open OR (bundle_digest = $2 AND serial > $3))
    ORDER BY is_open DESC, serial DESC LIMIT 1
"""
_PUT_BUNDLE = """
    WITH stored AS (
        INSERT INTO dispatch.bundles (digest, content) VALUES ($2, $3)
        ON CONFLICT ON CONSTRAINT one_bundle_per_digest DO UPDATE SET stored_at = excluded.stored_at
    )
    INSERT INTO dispatch.uploads (owner, digest) VALUES ($1, $2) ON CONFLICT DO NOTHING
"""
_HAS_UPLOADED = "SELECT EXISTS (SELECT FROM dispatch.uploads WHERE owner = $1 AND digest = $2)"
_PUT_EVIDENCE = "INSERT INTO dispatch.evidence (job_id, digest, content) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
_DROP_EVIDENCE = """
    DELETE FROM dispatch.evidence e USING dispatch.jobs j
    WHERE e.job_id = $1 AND e.digest = $2 AND j.job_id = $1 AND j.claim = $3
"""
_EVIDENCE = "SELECT content FROM dispatch.evidence WHERE job_id = $1 AND starts_with(digest, $2) LIMIT 1"
_COUNT_EVIDENCE = "SELECT count(*) FROM dispatch.evidence WHERE job_id = $1 AND digest = ANY ($2)"
_STORED_BYTES = """
    SELECT (
        SELECT coalesce(sum(octet_length(content)), 0) FROM dispatch.uploads JOIN dispatch.bundles USING (digest)
        WHERE owner = $1
    ) + (
        SELECT coalesce(sum(octet_length(content)), 0) FROM dispatch.jobs JOIN dispatch.evidence USING (job_id)
        WHERE owner = $1
    ) + (
        SELECT coalesce(sum(octet_length(content)), 0) FROM dispatch.uploads JOIN dispatch.bundle_parts USING (digest)
        WHERE owner = $1
    ) + (
        SELECT coalesce(sum(octet_length(content)), 0) FROM dispatch.unchecked_parts WHERE owner = $1
    ) + (
        SELECT coalesce(sum(stored_bytes), 0) FROM dispatch.jobs JOIN dispatch.copies USING (job_id) WHERE owner = $1
    )
"""
# At least the time in milliseconds, so that it still rises after this database has been restored.
_NEXT_IN_SEQUENCE = """
    INSERT INTO dispatch.sequences AS s VALUES ($1, (extract(epoch FROM clock_timestamp()) * 1000)::bigint)
    ON CONFLICT ON CONSTRAINT one_sequence_per_executor DO UPDATE SET latest = greatest(s.latest + 1, excluded.latest)
    RETURNING latest
"""


@dataclass(frozen=True)
class JobRow:
    record: Record
    serial: int
    request_digest: str
    claim: UUID | None
    # The database's time when the row was read.
    now: datetime


class Store:
    def __init__(self, database: Database, bytes_per_user: int, files_folder: Path | None) -> None:
        self.database = database
        self.files_folder = files_folder
        self.images = ImageFolder(files_folder)
        self.copies = CopyStore(database)
        self.has_new_copy = asyncio.Event()
        self.storage = StorageLimit(bytes_per_user, self._stored_bytes)

    async def now(self) -> datetime:
        now: datetime = await self._value("SELECT clock_timestamp()")
        return now

    async def find(self, job_id: UUID | str) -> JobRow | None:
        async with self.database.reading() as connection:
            return await find(connection, job_id)

    async def find_between(self, first: UUID, last: UUID) -> list[JobRow]:
        async with self.database.reading() as connection:
            return list(map(_job_row, await connection.fetch(_FIND_BETWEEN, first, last)))

    async def version(self, job_id: str) -> int:
        return int(await self._value(_VERSION, job_id))

    async def listed(
        self,
        *,
        owner: str,
        bed: str,
        only_open: bool,
        before: int,
        limit: int | None,
        lease_id: str = "",
        only_unknown: bool = False,
    ) -> list[JobRow]:
        """`only_unknown` also gives the open jobs that an earlier release saved last."""
        async with self.database.reading() as connection:
            return list(
                map(
                    _job_row,
                    await connection.fetch(_LIST, owner, fold(bed), only_open, before, limit, lease_id, only_unknown),
                )
            )

    async def claim(self, held: Sequence[UUID], ttl: timedelta) -> list[JobRow]:
        """Renews the claims that are held, and takes the jobs that no worker has claimed."""
        async with self.database.writing() as connection:
            if held:
                await connection.execute(_RENEW_CLAIMS, held, ttl)
            return list(map(_job_row, await connection.fetch(_CLAIM, held, ttl)))

    async def release_claims(self, claims: Sequence[UUID]) -> None:
        await self._write(_RENEW_CLAIMS, claims, timedelta())

    async def save(self, record: Record, claim: UUID, *, unless_cancelled: bool, next_job: Record | None) -> bool:
        """False if nothing was written."""
        async with self.database.transaction() as connection:
            # A committed attempt that a database crash could forget would be submitted twice.
            await connection.execute("SET LOCAL synchronous_commit = on")
            if (saved := await connection.fetchrow(_SAVE, *_record_columns(record), claim, unless_cancelled)) is None:
                return False
            await add_outcome(connection, record.job)
            # In the commit that first names the task, so that no crash leaves a run whose files nobody copies.
            is_new_copy = (
                self.files_folder
                and _has_downloads(record)
                and await start_copy(connection, record.job.job_id, len(record.job.attempts))
            )
            if next_job:
                await insert(connection, next_job, "")
                await connection.execute(_WAKE, next_job.job.job_id, saved["cancelled_by"])
        record.job.version, record.job.cancelled_by = saved
        if is_new_copy:
            self.has_new_copy.set()
        return True

    async def wake(self, job_id: str, cancelled_by: str = "") -> None:
        """Raises an open job's version, which wakes its worker. With `cancelled_by`, also cancels the job."""
        await self._write(_WAKE, job_id, cancelled_by)

    async def put_bundle(self, owner: str, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        # A repeat is never refused: it may belong to a request that has started its job already.
        is_new = not await self.has_uploaded(owner, digest)
        if is_new:
            await self.require_room(owner)
        await self._write(_PUT_BUNDLE, owner, digest, content)
        self.storage.add(owner, len(content) if is_new else 0)
        return digest

    async def put_image_part(self, owner: str, part: PutImagePartRequest) -> bool:
        """True once the owner has the whole image stored."""
        if await asyncio.to_thread(self.images.renew, owner, part.digest):
            return True
        await self.require_room(owner)
        is_stored = await asyncio.to_thread(self.images.put_part, owner, part)
        self.storage.add(owner, len(part.content))
        return is_stored

    async def require_room(self, owner: str) -> None:
        if await self.storage.is_reached(owner):
            raise LimitExceeded(
                f"The bundles, evidence and files of {owner} have reached {self.storage.limit:,} bytes, the limit "
                "for one user. Ask an admin to run `bedkeeper job prune`, or to raise BEDKEEPER_USER_JOB_BYTES.",
                limit="BEDKEEPER_USER_JOB_BYTES",
            )

    async def _stored_bytes(self, owner: str) -> int:
        return int(await self._value(_STORED_BYTES, owner)) + await asyncio.to_thread(self.images.stored_bytes, owner)

    async def has_uploaded(self, owner: str, digest: str) -> bool:
        return bool(await self._value(_HAS_UPLOADED, owner, digest))

    async def put_evidence(self, job_id: str, owner: str, content: bytes) -> str:
        """Never refused for its size: the job has run, and its verdicts need the proof."""
        await self._write(_PUT_EVIDENCE, job_id, digest := hashlib.sha256(content).hexdigest(), content)
        self.storage.add(owner, len(content))
        return digest

    async def drop_evidence(self, job_id: str, digest: str, claim: UUID) -> None:
        await self._write(_DROP_EVIDENCE, job_id, digest, claim)

    async def evidence(self, job_id: str, digest_start: str) -> bytes | None:
        found: bytes | None = await self._value(_EVIDENCE, job_id, digest_start)
        return found

    async def has_evidence(self, job_id: str, digests: set[str]) -> bool:
        return bool(digests) and await self._value(_COUNT_EVIDENCE, job_id, list(digests)) == len(digests)

    async def next_in_sequence(self, executor: str) -> int:
        return int(await self._write(_NEXT_IN_SEQUENCE, executor))

    async def _value(self, query: str, *arguments: object) -> Any:
        async with self.database.reading() as connection:
            return await connection.fetchval(query, *arguments)

    async def _write(self, query: str, *arguments: object) -> Any:
        async with self.database.writing() as connection:
            return await connection.fetchval(query, *arguments)


async def find(connection: Connection, job_id: UUID | str, *, lock: bool = False) -> JobRow | None:
    row = await connection.fetchrow(f"{_FIND} FOR UPDATE" if lock else _FIND, job_id)
    return _job_row(row) if row else None


async def insert(connection: Connection, record: Record, request_digest: str) -> None:
    record.job.created_at.FromDatetime(await connection.fetchval("SELECT clock_timestamp()"))
    await connection.execute(_INSERT, *_record_columns(record), request_digest)


async def replace(connection: Connection, record: Record) -> None:
    """The caller has the row's lock. A worker that has claimed the job loses its claim."""
    await connection.execute(_REPLACE, *_record_columns(record), record.job.cancelled_by)
    await add_outcome(connection, record.job)
    record.job.version += 1


async def conflicting_job(
    connection: Connection, lease_id: str, bundle_digest: str | None, after: int
) -> JobRow | None:
    """An open job under this lease, or one with this bundle. Blocks new jobs under the lease until the commit."""
    await connection.execute(_LOCK_JOBS_OF_LEASE, lease_id)
    row = await connection.fetchrow(_CONFLICTING_JOB, lease_id, bundle_digest, after)
    return _job_row(row) if row else None


def _has_downloads(record: Record) -> bool:
    job = record.job
    has_task = job.order.kind == JOB_KIND_RUN and bool(job.attempts and job.attempts[-1].task_id)
    return has_task and parse_definition(record.definition).downloads


def _record_columns(record: Record) -> tuple[object, ...]:
    job = record.job
    copied = (job.owner, fold(job.bed), job.lease_id or None, job.order.bundle_digest)
    standing = (job.state != JOB_STATE_ENDED, needs_worker(job), job.HasField("doubt"))
    return job.job_id, record.SerializeToString(), *copied, *standing


def _job_row(row: asyncpg.Record) -> JobRow:
    record = Record.FromString(row["record"])
    record.job.version, record.job.cancelled_by = row["version"], row["cancelled_by"]
    return JobRow(record, row["serial"], row["request_digest"], row["claim"], row["now"])
