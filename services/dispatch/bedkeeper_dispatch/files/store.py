"""The SQL for copies of jobs' output and files."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum, auto
from uuid import UUID

from bedkeeper_common.database import Connection, Database


class State(StrEnum):
    OUTPUT = auto()
    FILES = auto()
    CLEANING = auto()
    STORED = auto()
    FAILED = auto()
    PRUNED = auto()


UNFINISHED = (State.OUTPUT, State.FILES, State.CLEANING)

_IS_UNFINISHED = "state IN ('output', 'files', 'cleaning')"
_COLUMNS = "job_id::text, attempt, state, problem, output_problem, stored_bytes, claim"
_START = """
    INSERT INTO dispatch.copies AS c (job_id, attempt) VALUES ($1, $2)
    ON CONFLICT ON CONSTRAINT one_copy_per_job DO UPDATE
    SET attempt = $2, state = DEFAULT, problem = '', output_problem = '', failing_since = NULL, claim = NULL
    WHERE c.attempt < $2
    RETURNING true
"""
_FIND = f"SELECT {_COLUMNS} FROM dispatch.copies WHERE job_id = $1"
_RENEW_CLAIMS = f"""
    UPDATE dispatch.copies SET claimed_until = clock_timestamp() + $2 WHERE {_IS_UNFINISHED} AND claim = ANY ($1)
"""
_CLAIM = f"""
    UPDATE dispatch.copies SET claim = gen_random_uuid(), claimed_until = clock_timestamp() + $2
    WHERE job_id IN (
        SELECT job_id FROM dispatch.copies
        WHERE {_IS_UNFINISHED} AND (claim IS NULL OR (claimed_until < clock_timestamp() AND claim <> ALL ($1)))
        LIMIT 100 FOR UPDATE SKIP LOCKED
    )
    RETURNING {_COLUMNS}
"""
_SAVE = """
    UPDATE dispatch.copies
    SET state = $3, problem = $4, output_problem = $5, stored_bytes = $6, changed_at = clock_timestamp(),
        failing_since = CASE WHEN $4 <> '' THEN coalesce(failing_since, clock_timestamp()) END
    WHERE job_id = $1 AND claim = $2
    RETURNING coalesce(clock_timestamp() - failing_since, '0')
"""
_EXPIRED = """
    SELECT job_id::text FROM dispatch.copies JOIN dispatch.jobs USING (job_id)
    WHERE state IN ('stored', 'failed') AND changed_at < now() - $1::interval AND NOT is_open LIMIT 1
"""
_MARK_PRUNED = "UPDATE dispatch.copies SET state = 'pruned', stored_bytes = 0 WHERE job_id = $1"
_UNKNOWN = """
    SELECT id FROM unnest($1::text[]) id WHERE NOT EXISTS (SELECT FROM dispatch.copies WHERE job_id = id::uuid)
"""


@dataclass
class Copy:
    job_id: str
    attempt: int
    state: str
    problem: str
    output_problem: str
    stored_bytes: int
    claim: UUID | None


class CopyStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def find(self, job_id: str) -> Copy | None:
        async with self._database.reading() as connection:
            row = await connection.fetchrow(_FIND, job_id)
        return Copy(*row) if row else None

    async def claim(self, held: Sequence[UUID], ttl: timedelta) -> list[Copy]:
        """Renews the claims that are held, and takes the copies that no replica is making."""
        async with self._database.writing() as connection:
            if held:
                await connection.execute(_RENEW_CLAIMS, held, ttl)
            return [Copy(*row) for row in await connection.fetch(_CLAIM, held, ttl)]

    async def release_claims(self, claims: Sequence[UUID]) -> None:
        async with self._database.writing() as connection:
            await connection.execute(_RENEW_CLAIMS, claims, timedelta())

    async def save(self, copy: Copy) -> timedelta | None:
        """For how long it has had a problem. None if another replica has taken it over."""
        fields = (copy.state, copy.problem, copy.output_problem, copy.stored_bytes)
        async with self._database.writing() as connection:
            failing_for: timedelta | None = await connection.fetchval(_SAVE, copy.job_id, copy.claim, *fields)
        return failing_for

    async def expired(self, retention_period: timedelta) -> str | None:
        """The id of one ended job whose copy is older than this."""
        async with self._database.reading() as connection:
            job_id: str | None = await connection.fetchval(_EXPIRED, retention_period)
        return job_id

    async def mark_pruned(self, job_id: str) -> None:
        async with self._database.writing() as connection:
            await connection.execute(_MARK_PRUNED, job_id)

    async def unknown_among(self, job_ids: Sequence[str]) -> list[str]:
        async with self._database.reading() as connection:
            return [row[0] for row in await connection.fetch(_UNKNOWN, job_ids)]


async def start_copy(connection: Connection, job_id: str, attempt: int) -> bool:
    """False if this attempt has one already. It replaces an earlier attempt's."""
    return bool(await connection.fetchval(_START, job_id, attempt))
