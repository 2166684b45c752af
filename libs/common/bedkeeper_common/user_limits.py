"""Each user's limits in one replica of a service. Past them that user alone waits or is refused."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import timedelta

from cachetools import LRUCache

from bedkeeper.errors import Unavailable
from bedkeeper_common.callers import Caller, Load
from bedkeeper_common.fairness import PerUser
from bedkeeper_common.settings import ServerSettings

_MEASURED_USERS = 10_000
_MEASURE_EVERY = timedelta(minutes=10)
# So that a user who has been refused soon gains from a pruning.
_MEASURE_WHEN_FULL_EVERY = timedelta(seconds=5)


class _OpenCalls:
    def __init__(self, limit: int, what: str, setting: str) -> None:
        self._limit, self._what, self._setting = limit, what, setting
        self._counts: Counter[str] = Counter()

    def add(self, user: str) -> None:
        if self._counts[user] >= self._limit:
            # Not `Refused`: this comes before the request id is looked up, so an earlier try may have taken effect.
            raise Unavailable(
                f"{user} has {self._limit:,} {self._what} already, which is the limit for one user. Nothing was "
                f"changed. Try again when some have ended, or ask an admin to raise {self._setting}.",
                limit=self._setting,
            )
        self._counts[user] += 1

    def remove(self, user: str) -> None:
        self._counts[user] -= 1
        if not self._counts[user]:
            del self._counts[user]


class Admission(AbstractAsyncContextManager[bool]):
    """Counts one call for the length of the block, and holds its turn. Gives whether it had to wait for that."""

    def __init__(self, user: str, open_calls: _OpenCalls | None, turns: asyncio.Semaphore | None) -> None:
        self._user, self._open_calls, self._turns = user, open_calls, turns

    async def __aenter__(self) -> bool:
        if self._open_calls is None:
            return False
        self._open_calls.add(self._user)
        if self._turns is None:
            return False
        must_wait = self._turns.locked()
        try:
            await self._turns.acquire()
        except asyncio.CancelledError:
            self._open_calls.remove(self._user)
            raise
        return must_wait

    def give_up_turn(self) -> None:
        if self._turns is not None:
            self._turns.release()
            self._turns = None

    async def __aexit__(self, *_: object) -> None:
        self.give_up_turn()
        if self._open_calls is not None:
            self._open_calls.remove(self._user)


_UNLIMITED = Admission("", None, None)


class CallLimits:
    def __init__(self, settings: ServerSettings) -> None:
        self._calls = _OpenCalls(settings.user_calls, "calls in flight", "BEDKEEPER_USER_CALLS")
        self._streams = _OpenCalls(settings.user_streams, "open watches and waits", "BEDKEEPER_USER_STREAMS")
        self._turns = {
            Load.ORDINARY: PerUser(settings.user_running_calls),
            Load.EXPENSIVE: PerUser(settings.user_running_expensive_calls),
        }

    def admit(self, caller: Caller, load: Load) -> Admission:
        # A service's call for a user is part of one that was admitted already. If it needed a turn of its own, it
        # could wait for the very calls that wait for it.
        if caller.service is not None or load is Load.UNLIMITED:
            return _UNLIMITED
        if load is Load.WAITING:
            return Admission(caller.name, self._streams, None)
        return Admission(caller.name, self._calls, self._turns[load](caller.name))


@dataclass
class _Usage:
    size: int
    measured_at: float


class StorageLimit:
    """Limits a user's stored bytes, where adding them up costs too much to do for each call.

    Between two measurements it counts what this replica stores, so with several replicas a user can overshoot.
    """

    def __init__(self, limit: int, measure: Callable[[str], Awaitable[int]]) -> None:
        self.limit = limit
        self._measure = measure
        self._measuring = PerUser(1)
        self._usage: LRUCache[str, _Usage] = LRUCache(_MEASURED_USERS)

    async def is_reached(self, user: str) -> bool:
        async with self._measuring(user):
            if (usage := self._usage.get(user)) is None or self._is_stale(usage):
                self._usage[user] = usage = _Usage(await self._measure(user), time.monotonic())
        return usage.size >= self.limit

    def add(self, user: str, size: int) -> None:
        if usage := self._usage.get(user):
            usage.size += size

    def _is_stale(self, usage: _Usage) -> bool:
        period = _MEASURE_WHEN_FULL_EVERY if usage.size >= self.limit else _MEASURE_EVERY
        return time.monotonic() - usage.measured_at >= period.total_seconds()
