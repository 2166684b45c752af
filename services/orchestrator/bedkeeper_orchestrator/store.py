"""The orchestrator's SQL."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

import asyncpg

from bedkeeper.api.orchestrator.v1.run_pb2 import Run, Workflow
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.errors import BedkeeperError, LimitExceeded, Refused
from bedkeeper_common.batching import Batches
from bedkeeper_common.database import Database
from bedkeeper_common.request_ids import encoded, refusal_in
from bedkeeper_common.user_limits import StorageLimit
from bedkeeper_orchestrator.records import packed, short_digest, unpacked

_BATCHES_AT_ONCE = 3
_COLUMNS = "run_id, serial, lease_id, digest, created_at, record, refusal"
_INSERT = """
    INSERT INTO orchestrator.runs (run_id, owner, workflow, lease_id, digest, record)
    SELECT * FROM unnest($1::uuid[], $2::text[], $3::text[], $4::uuid[], $5::text[], $6::bytea[])
    ON CONFLICT ON CONSTRAINT one_run_per_id DO NOTHING RETURNING run_id::text, created_at
"""
_INSERT_REFUSAL = """
    INSERT INTO orchestrator.runs (run_id, owner, workflow, digest, record, refusal) VALUES ($1, $2, '', $3, '', $4)
    ON CONFLICT ON CONSTRAINT one_run_per_id DO NOTHING RETURNING true
"""
_DELETE = "DELETE FROM orchestrator.runs WHERE run_id = $1 AND lease_id = $2"
_READ_ONLY_BYTES = """
    SELECT coalesce(sum(octet_length(record)), 0) FROM orchestrator.runs
    WHERE owner = $1 AND workflow IN ('WORKFLOW_BED_SEARCH', 'WORKFLOW_BED_FACTS') AND created_at > now() - $2::interval
"""
# One lookup for each id. With ANY, a plan made while the table was small would go on reading all of it.
_FIND = f"""
    SELECT {_COLUMNS} FROM unnest($1::uuid[]) wanted,
    LATERAL (SELECT {_COLUMNS} FROM orchestrator.runs WHERE run_id = wanted LIMIT 1) found
"""
_FIND_ALL = f"SELECT {_COLUMNS} FROM orchestrator.runs WHERE run_id = ANY ($1) AND refusal IS NULL"
_LIST = f"""
    SELECT {_COLUMNS} FROM orchestrator.runs
    WHERE ($1 = '' OR owner = $1) AND ($2 = '' OR workflow = $2) AND ($3::uuid IS NULL OR lease_id = $3)
        AND ($4 = 0 OR serial < $4::bigint) AND refusal IS NULL
    ORDER BY serial DESC LIMIT $5
"""


class _NewRow(NamedTuple):
    run_id: str
    owner: str
    workflow: str
    lease_id: str | None
    digest: str
    record: bytes


@dataclass(frozen=True)
class RunRow:
    run: Run
    # The lease that the run acquired, changed, or has from its predecessor. Empty if there is none.
    lease_id: str
    digest: str
    serial: int = 0
    # If set, the request was refused or cancelled, and this row only reserves the run's id.
    refusal: BedkeeperError | None = None

    def answers(self, digest: str) -> bool:
        """Whether it was stored for the request with this digest. Refusals and older runs have the digest whole."""
        return self.digest in (digest, short_digest(digest))


class Store:
    def __init__(self, database: Database, search_bytes_per_user: int) -> None:
        self._database = database
        self._storage = StorageLimit(search_bytes_per_user, self._read_only_bytes)
        self._inserts = Batches[_NewRow, datetime | None](self._insert_all, at_once=_BATCHES_AT_ONCE)
        self._lookups = Batches[UUID, asyncpg.Record | None](self._look_up, at_once=_BATCHES_AT_ONCE)

    async def insert_read_only(self, stored: RunRow) -> bool:
        """`insert` for a search or a reading of facts, which count against their owner's limit."""
        owner = stored.run.owner
        if await self._storage.is_reached(owner):
            raise LimitExceeded(
                f"The searches of {owner} in the last {REQUEST_IDS_LAST.days} days have reached "
                f"{self._storage.limit:,} bytes, the limit for one user. Booking still works, and `bed list` and "
                "`bed show` store nothing. Search less often, or ask an admin to raise BEDKEEPER_USER_SEARCH_BYTES.",
                limit="BEDKEEPER_USER_SEARCH_BYTES",
            )
        self._storage.add(owner, stored.run.ByteSize())
        return await self.insert(stored)

    async def _read_only_bytes(self, owner: str) -> int:
        async with self._database.reading() as connection:
            return int(await connection.fetchval(_READ_ONLY_BYTES, owner, REQUEST_IDS_LAST))

    async def insert(self, stored: RunRow) -> bool:
        """Store the run and set its time. False if another try of it was stored first."""
        run = stored.run
        workflow, digest, record = (
            Workflow.Name(run.workflow),
            short_digest(stored.digest),
            packed(run, stored.lease_id),
        )
        created_at = await self._inserts.submit(
            _NewRow(run.run_id, run.owner, workflow, stored.lease_id or None, digest, record)
        )
        if created_at is not None:
            run.created_at.FromDatetime(created_at)
        return created_at is not None

    async def insert_refusal(self, run_id: UUID, owner: str, digest: str, refusal: Refused) -> bool:
        """False if something else was stored first. An empty digest stands for any request."""
        async with self._database.writing() as connection:
            return bool(await connection.fetchval(_INSERT_REFUSAL, run_id, owner, digest, encoded(refusal)))

    async def delete(self, run_id: UUID, lease_id: str) -> None:
        """Leaves a later try's run, which has another lease."""
        async with self._database.writing() as connection:
            await connection.execute(_DELETE, run_id, lease_id)

    async def find(self, run_id: UUID) -> RunRow | None:
        row = await self._lookups.submit(run_id)
        return _run_row(row) if row else None

    async def find_all(self, run_ids: Sequence[UUID]) -> list[RunRow]:
        return await self._fetch(_FIND_ALL, run_ids)

    async def listed(
        self, *, owner: str, workflow: str, lease_id: UUID | None, before: int, limit: int
    ) -> list[RunRow]:
        return await self._fetch(_LIST, owner, workflow, lease_id, before, limit)

    async def _insert_all(self, rows: Sequence[_NewRow]) -> list[datetime | None]:
        # In the order of their ids, so that two batches never wait for each other. Of two with one id, the first wins.
        columns = zip(*sorted(rows, key=lambda row: row.run_id), strict=True)
        async with self._database.writing() as connection:
            times = {row[0]: row[1] for row in await connection.fetch(_INSERT, *columns)}
        return [times.pop(row.run_id, None) for row in rows]

    async def _look_up(self, run_ids: Sequence[UUID]) -> list[asyncpg.Record | None]:
        async with self._database.reading() as connection:
            found = {row["run_id"]: row for row in await connection.fetch(_FIND, run_ids)}
        return [found.get(run_id) for run_id in run_ids]

    async def _fetch(self, query: str, *arguments: object) -> list[RunRow]:
        async with self._database.reading() as connection:
            return [_run_row(row) for row in await connection.fetch(query, *arguments)]


def _run_row(row: asyncpg.Record) -> RunRow:
    lease_id = str(row["lease_id"] or "")
    run = unpacked(row["record"], str(row["run_id"]), lease_id)
    run.created_at.FromDatetime(row["created_at"])
    refusal = refusal_in(row["refusal"]) if row["refusal"] else None
    return RunRow(run, lease_id, row["digest"], row["serial"], refusal)
