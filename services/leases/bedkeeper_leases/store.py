"""Sends changes, heartbeats and fence checks to the database. Each is decided in `functions/`.

Changes and long reads each have a share of the connections. So however many of them wait, some connections are left
for heartbeats and fence checks, which take no lock.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import asyncpg

from bedkeeper.errors import OutcomeUnknown
from bedkeeper_common.batching import Again, Batches
from bedkeeper_common.database import Database
from bedkeeper_leases.commands import THE_SERVICE, ApplyDeadlines, Command, Sender
from bedkeeper_leases.views import Row

_CHANGE = "SELECT leases.change($1)"
_HEARTBEATS = "SELECT leases.heartbeats($1)"
_BEGIN_STOP = "SELECT leases.begin_stop()"
_LENGTHEN_LEASES = "SELECT lease_id, serial, renewer FROM leases.lengthen_leases($1, $2)"
_CHECK_FENCE = "SELECT leases.check_fence($1, $2, $3, clock_timestamp())"
_ON_TIME_AT = "SELECT leases.on_time_at()"
_STORE_LIST = "SELECT leases.store_list($1, $2, $3)"
_POLL = "SELECT leases.poll($1)"
_RETRY_PAUSE = timedelta(milliseconds=5)


class Store:
    def __init__(self, database: Database, connections: int) -> None:
        self._database = database
        quarter = max(1, connections // 4)
        self._changes = Batches[Row, Row](self._commit_changes, at_once=quarter)
        self._heartbeats = Batches[Row, Row | None](self._commit_heartbeats, at_once=quarter)
        self._fence_checks = asyncio.Semaphore(quarter)
        self._long_reads = asyncio.Semaphore(max(1, connections * 3 // 8))
        # Set when a change has left work for a later one.
        self.has_work = asyncio.Event()

    async def change(self, command: Command, sender: Sender = THE_SERVICE) -> Row:
        change = {"action": command.action, "sender": sender, "arguments": command}
        return await self._changes.submit(change, sender.caller)

    async def heartbeat(
        self, lease_id: UUID, caller: str, renewer: UUID | None = None, number: int = 0, counts_on_seconds: float = 0
    ) -> Row:
        beat = {
            "lease_id": lease_id,
            "caller": caller,
            "renewer": renewer,
            "number": number,
            "counts_on_seconds": counts_on_seconds,
        }
        return await self._once_not_due(lambda: self._heartbeats.submit(beat, caller))

    async def begin_stop(self) -> None:
        async with self._database.writing() as connection:
            await connection.execute(_BEGIN_STOP)

    async def lengthen_leases(self, after_serial: int, size: int) -> list[asyncpg.Record]:
        async with self._database.writing() as connection:
            return await connection.fetch(_LENGTHEN_LEASES, after_serial, size)

    async def check_fence(self, lease_id: UUID, holder: str, keys: Sequence[str]) -> Row:
        async def check() -> Row | None:
            async with self._fence_checks, self._database.reading() as connection:
                answer: Row | None = await connection.fetchval(_CHECK_FENCE, lease_id, holder, keys)
            return answer

        return await self._once_not_due(check)

    async def put_list(self, digest: str, content: Row, sender: str) -> None:
        await self.fetch(_STORE_LIST, digest, content, sender)

    async def poll(self, replica: UUID) -> Row:
        async with self._database.reading() as connection:
            state: Row = await connection.fetchval(_POLL, replica)
        return state

    async def fetch(self, query: str, *arguments: object) -> list[asyncpg.Record]:
        """For a statement that changes nothing, or only what is safe to lose and to repeat."""
        async with self._long_reads, self._database.reading() as connection:
            return await connection.fetch(query, *arguments)

    async def catch_up(self) -> datetime:
        """For readers. Gives the time up to which all deadlines have been applied."""
        async with self._database.reading() as connection:
            now: datetime | None = await connection.fetchval(_ON_TIME_AT)
        return now or await self.apply_deadlines()

    async def apply_deadlines(self) -> datetime:
        try:
            return datetime.fromisoformat((await self.change(ApplyDeadlines()))["now"])
        except OutcomeUnknown as error:  # It does only what time would have done anyway.
            raise self._database.unavailable(error) from error

    async def _once_not_due(self, attempt: Callable[[], Awaitable[Row | None]]) -> Row:
        while (answer := await attempt()) is None:
            await self.catch_up()
            await asyncio.sleep(_RETRY_PAUSE.total_seconds())
        return answer

    async def _commit_changes(self, commands: Sequence[Row]) -> list[Row | Again]:
        *answers, has_work = await self._commit(_CHANGE, commands)
        if has_work:
            self.has_work.set()
        return [
            Again.NOT_REACHED if answer is None else Again.UNFINISHED if "unfinished" in answer else answer
            for answer in answers
        ]

    async def _commit_heartbeats(self, beats: Sequence[Row]) -> list[Row | None]:
        return await self._commit(_HEARTBEATS, beats)

    async def _commit(self, statement: str, batch: Sequence[Row]) -> list[Any]:
        async with self._database.writing() as connection:
            return [row[0] for row in await connection.fetch(statement, batch)]
