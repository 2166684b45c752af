"""Sends the changes that come while one batch is in the database together, as the next."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import asyncpg

from bedkeeper.errors import InvalidArgument, OutcomeUnknown, Unavailable
from bedkeeper_leases.views import Row

_LARGEST_BATCH = 128
# Then the next goes on another connection, so that a dead one holds up only its own batch.
_NEXT_BATCH_AFTER = timedelta(milliseconds=100)


class _Entry(NamedTuple):
    command: Row
    answer: asyncio.Future[Any]
    context: contextvars.Context


class Batches:
    """A change is answered only once its batch has committed. One that comes alone is sent at once."""

    def __init__(self, commit: Callable[[Sequence[Row]], Awaitable[Sequence[Any]]]) -> None:
        self._commit = commit
        self._waiting: list[_Entry] = []
        self._sending: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._latest: asyncio.Task[None] | None = None

    async def submit(self, command: Row) -> Any:
        entry = _Entry(command, asyncio.get_running_loop().create_future(), contextvars.copy_context())
        self._waiting.append(entry)
        if self._latest is None:
            self._start_next()
        return await entry.answer

    def _start_next(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._latest = self._timer = None
        if self._waiting:
            # The statement is a span of its first change's trace.
            self._latest = asyncio.create_task(self._send_waiting(), context=self._waiting[0].context)
            self._sending.add(self._latest)
            self._latest.add_done_callback(self._ended)
            self._timer = asyncio.get_running_loop().call_later(_NEXT_BATCH_AFTER.total_seconds(), self._start_next)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._sending.discard(task)
        if task is self._latest:
            self._start_next()

    async def _send_waiting(self) -> None:
        batch, self._waiting = self._waiting[:_LARGEST_BATCH], self._waiting[_LARGEST_BATCH:]
        await self._send(batch)

    async def _send(self, batch: Sequence[_Entry]) -> None:
        if not (batch := [entry for entry in batch if not entry.answer.cancelled()]):
            return
        try:
            answers = await self._commit([entry.command for entry in batch])
        except (Unavailable, OutcomeUnknown) as error:
            for entry in batch:
                _fail(entry, type(error)(error.message))  # One each, since each gets its own trace id.
        except Exception as error:  # noqa: BLE001 (it is passed on to the callers)
            is_rolled_back = isinstance(error, asyncpg.PostgresError | InvalidArgument)
            for entry in batch:
                if is_rolled_back and len(batch) > 1:
                    await self._send([entry])  # So that only the command that caused it fails.
                else:
                    _fail(entry, error)
        else:
            for entry, answer in zip(batch, answers, strict=True):
                if not entry.answer.cancelled():
                    entry.answer.set_result(answer)


def _fail(entry: _Entry, error: Exception) -> None:
    if not entry.answer.cancelled():
        entry.answer.set_exception(error)
