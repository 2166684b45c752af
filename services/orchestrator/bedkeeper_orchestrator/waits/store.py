"""The SQL of detached waits."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

import asyncpg

from bedkeeper.api.orchestrator.v1.wait_pb2 import (
    WAIT_STATE_CANCELLED,
    WAIT_STATE_GRANTED,
    WAIT_STATE_WAITING,
    DetachedWait,
)
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Database

_COLUMNS = "serial, request_id, record, created_at, ended_at, cancelled_by, claim, clock_timestamp() AS now"
_INSERT = f"""
    INSERT INTO orchestrator.waits (
        wait_id, owner, request_id, record, is_granted, ended_at, claim, claimed_until, subject
    ) VALUES (
        $1, $2, $3, $4, $5, CASE WHEN $5 THEN clock_timestamp() END, gen_random_uuid(), clock_timestamp() + $6, $7
    )
    ON CONFLICT DO NOTHING RETURNING {_COLUMNS}
"""
_FIND = f"SELECT {_COLUMNS} FROM orchestrator.waits WHERE wait_id = $1"
_OPEN_OF = f"SELECT {_COLUMNS} FROM orchestrator.waits WHERE owner = $1 AND ended_at IS NULL AND cancelled_by = ''"
_LIST = f"""
    SELECT {_COLUMNS} FROM orchestrator.waits
    WHERE $1 IN ('', owner) AND (NOT $2 OR (NOT is_granted AND cancelled_by = '')) AND ($3 = 0 OR serial < $3::bigint)
    ORDER BY serial DESC LIMIT $4
"""
_RENEW_CLAIMS = """
    UPDATE orchestrator.waits SET claimed_until = clock_timestamp() + $2
    WHERE ended_at IS NULL AND claim = ANY ($1) AND cancelled_by = '' RETURNING claim
"""
_CLAIM = f"""
    UPDATE orchestrator.waits SET claim = gen_random_uuid(), claimed_until = clock_timestamp() + $1
    WHERE wait_id IN (
        SELECT wait_id FROM orchestrator.waits WHERE ended_at IS NULL AND claimed_until < clock_timestamp()
        ORDER BY serial LIMIT 100 FOR UPDATE SKIP LOCKED
    )
    RETURNING {_COLUMNS}
"""
# Once it has been cancelled, it can end only as that.
_SAVE = """
    UPDATE orchestrator.waits SET record = $2, is_granted = $3, ended_at = CASE WHEN $4 THEN clock_timestamp() END
    WHERE wait_id = $1 AND ended_at IS NULL AND CASE WHEN cancelled_by = '' THEN claim = $5 ELSE $6 END
"""
_CANCEL = f"""
    UPDATE orchestrator.waits SET cancelled_by = coalesce(nullif(cancelled_by, ''), $2)
    WHERE wait_id = $1 AND NOT is_granted RETURNING {_COLUMNS}
"""


@dataclass(frozen=True)
class WaitRow:
    wait: DetachedWait
    request_id: str
    serial: int
    claim: UUID
    # The database's time when the row was read.
    now: datetime


class WaitStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def insert(
        self, wait: DetachedWait, request_id: str, claim_ttl: timedelta, subject: str | None
    ) -> WaitRow | None:
        """The caller has its claim. None if another try was stored first, or its owner waits for this subject."""
        columns = (wait.wait_id, wait.owner, request_id, wait.SerializeToString(), wait.state == WAIT_STATE_GRANTED)
        async with self._database.writing() as connection:
            row = await connection.fetchrow(_INSERT, *columns, claim_ttl, subject)
        return _wait_row(row) if row else None

    async def find(self, wait_id: UUID) -> WaitRow | None:
        async with self._database.reading() as connection:
            row = await connection.fetchrow(_FIND, wait_id)
        return _wait_row(row) if row else None

    async def open_of(self, owner: str) -> list[DetachedWait]:
        async with self._database.reading() as connection:
            return [_wait_row(row).wait for row in await connection.fetch(_OPEN_OF, owner)]

    async def listed(self, *, owner: str, needs_attention: bool, before: int, limit: int) -> list[WaitRow]:
        async with self._database.reading() as connection:
            return list(map(_wait_row, await connection.fetch(_LIST, owner, needs_attention, before, limit)))

    async def renew_claims(self, claims: Sequence[UUID], ttl: timedelta) -> set[UUID]:
        """Those that are still good: their waits have not ended, been cancelled or gone to another replica."""
        async with self._database.writing() as connection:
            return {row["claim"] for row in await connection.fetch(_RENEW_CLAIMS, claims, ttl)}

    async def claim_lapsed(self, ttl: timedelta) -> list[WaitRow]:
        async with self._database.writing() as connection:
            return sorted(map(_wait_row, await connection.fetch(_CLAIM, ttl)), key=lambda row: row.serial)

    async def save(self, row: WaitRow) -> None:
        """Changes nothing if the claim is no longer good, unless it records a cancellation."""
        state = row.wait.state
        columns = (row.wait.SerializeToString(), state == WAIT_STATE_GRANTED, state != WAIT_STATE_WAITING)
        async with self._database.writing() as connection:
            await connection.execute(_SAVE, row.wait.wait_id, *columns, row.claim, state == WAIT_STATE_CANCELLED)

    async def mark_cancelled(self, wait_id: UUID, user: str) -> WaitRow | None:
        """None if there is no such wait, or it has been granted."""
        async with self._database.writing() as connection:
            row = await connection.fetchrow(_CANCEL, wait_id, user)
        return _wait_row(row) if row else None

    def delete_expired(self) -> AsyncIterator[int]:
        return delete_in_steps(
            self._database, "orchestrator.waits", "ended_at < now() - $1::interval", REQUEST_IDS_LAST
        )


def _wait_row(row: asyncpg.Record) -> WaitRow:
    wait = DetachedWait.FromString(row["record"])
    wait.cancelled_by = row["cancelled_by"]
    wait.created_at.FromDatetime(row["created_at"])
    if row["ended_at"]:
        wait.ended_at.FromDatetime(row["ended_at"])
    return WaitRow(wait, row["request_id"], row["serial"], row["claim"], row["now"])
