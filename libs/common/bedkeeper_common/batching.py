"""Sends the commands that come while one batch is in the database together, as the next."""

import asyncio
import contextvars
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from enum import Enum, auto
from itertools import chain, islice, zip_longest
from typing import Generic, NamedTuple, TypeVar

import asyncpg

from bedkeeper.errors import InvalidArgument, OutcomeUnknown, Unavailable

_LARGEST_BATCH = 128
# Then the next goes on another connection, so that a dead one holds up only its own batch.
_NEXT_BATCH_AFTER = timedelta(milliseconds=100)

_Command = TypeVar("_Command")
_Answer = TypeVar("_Answer")


class Again(Enum):
    """In place of an answer: the command must be sent again."""

    NOT_REACHED = auto()
    # It is long work. It goes on in batches of its own, which take turns with everybody else's.
    UNFINISHED = auto()


class _Entry(NamedTuple, Generic[_Command, _Answer]):
    command: _Command
    user: str
    answer: asyncio.Future[_Answer]
    context: contextvars.Context


class _Turns(Generic[_Command, _Answer]):
    """Users take turns, one command each, so that nobody waits behind another's backlog."""

    def __init__(self) -> None:
        self._queues: OrderedDict[str, deque[_Entry[_Command, _Answer]]] = OrderedDict()
        self._just_served: set[str] = set()
        self._room = _LARGEST_BATCH

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, entry: _Entry[_Command, _Answer]) -> None:
        self._queues.setdefault(entry.user, deque()).append(entry)

    def first(self) -> _Entry[_Command, _Answer]:
        return next(iter(self._queues.values()))[0]

    def take(self) -> list[_Entry[_Command, _Answer]]:
        # Only now, so that a user who has come since the last batch goes before them.
        for user in self._just_served & self._queues.keys():
            self._queues.move_to_end(user)
        rounds = zip_longest(*islice(self._queues.values(), self._room))
        batch = list(islice(filter(None, chain.from_iterable(rounds)), self._room))
        for entry in batch:
            self._queues[entry.user].popleft()
            if not self._queues[entry.user]:
                del self._queues[entry.user]
        self._just_served = {entry.user for entry in batch}
        return batch

    def settle(self, reached: Sequence[_Entry[_Command, _Answer]], left: Sequence[_Entry[_Command, _Answer]]) -> None:
        """Puts back what a batch did not reach. The next batch is then smaller, since sending a command costs too."""
        self._room = len(reached) + 1 if left else min(_LARGEST_BATCH, self._room + len(reached))
        served = {entry.user for entry in reached}
        for entry in reversed(left):
            self._queues.setdefault(entry.user, deque()).appendleft(entry)
            if entry.user not in served:
                self._queues.move_to_end(entry.user, last=False)
                self._just_served.discard(entry.user)


class Batches(Generic[_Command, _Answer]):
    """A command is answered only once its batch has committed. One that comes alone is sent at once."""

    def __init__(
        self, commit: Callable[[Sequence[_Command]], Awaitable[Sequence[_Answer | Again]]], *, at_once: int
    ) -> None:
        self._commit = commit
        self._at_once = at_once
        self._waiting = _Turns[_Command, _Answer]()
        self._unfinished = _Turns[_Command, _Answer]()
        self._is_turn_of_unfinished = False
        self._sending: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._latest: asyncio.Task[None] | None = None

    async def submit(self, command: _Command, user: str = "") -> _Answer:
        answer: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
        self._waiting.add(_Entry(command, user, answer, contextvars.copy_context()))
        if self._latest is None:
            self._start_next()
        return await answer

    def _start_next(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._latest = self._timer = None
        if (queue := self._waiting or self._unfinished) and len(self._sending) < self._at_once:
            # The statement is a span of one of its commands' traces.
            self._latest = asyncio.create_task(self._send_next(), context=queue.first().context)
            self._sending.add(self._latest)
            self._latest.add_done_callback(self._ended)
            self._timer = asyncio.get_running_loop().call_later(_NEXT_BATCH_AFTER.total_seconds(), self._start_next)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._sending.discard(task)
        if self._latest in (task, None):
            self._start_next()

    async def _send_next(self) -> None:
        self._is_turn_of_unfinished = bool(self._unfinished) and not (self._waiting and self._is_turn_of_unfinished)
        queue = self._unfinished if self._is_turn_of_unfinished else self._waiting
        await self._send(queue.take(), queue)

    async def _send(self, batch: Sequence[_Entry[_Command, _Answer]], queue: _Turns[_Command, _Answer]) -> None:
        if not (batch := [entry for entry in batch if not entry.answer.cancelled()]):
            return
        try:
            answers = await self._commit([entry.command for entry in batch])
        except (Unavailable, OutcomeUnknown) as error:
            for entry in batch:
                _fail(entry.answer, type(error)(error.message))  # One each, since each gets its own trace id.
        except Exception as error:  # noqa: BLE001 (it is passed on to the callers)
            is_rolled_back = isinstance(error, asyncpg.PostgresError | InvalidArgument)
            for entry in batch:
                if is_rolled_back and len(batch) > 1:
                    await self._send([entry], queue)  # So that only the command that caused it fails.
                else:
                    _fail(entry.answer, error)
        else:
            self._deliver(list(zip(batch, answers, strict=True)), queue)

    def _deliver(
        self,
        answered: Sequence[tuple[_Entry[_Command, _Answer], _Answer | Again]],
        queue: _Turns[_Command, _Answer],
    ) -> None:
        queue.settle(
            reached=[entry for entry, answer in answered if answer is not Again.NOT_REACHED],
            left=[entry for entry, answer in answered if answer is Again.NOT_REACHED],
        )
        for entry, answer in answered:
            if answer is Again.UNFINISHED:
                self._unfinished.add(entry)
        # First, so that the database works on the next batch while these callers are answered.
        if self._latest is asyncio.current_task():
            self._start_next()
        for entry, answer in answered:
            if not (isinstance(answer, Again) or entry.answer.cancelled()):
                entry.answer.set_result(answer)


def _fail(answer: asyncio.Future[_Answer], error: Exception) -> None:
    if not answer.cancelled():
        answer.set_exception(error)
