"""Streams events. Each watcher reads from its own cursor when it is woken, so a slow one holds nothing and nobody."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from uuid import UUID

from cachetools import TTLCache

from bedkeeper.api.leases.v1.lease_service_pb2 import WatchEventsRequest, WatchEventsResponse
from bedkeeper.errors import HistoryPruned, InvalidArgument
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.fairness import PerUser
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.views import Viewer

_BATCH = 200
_READS_AT_ONCE = 2
# So that one user's crowd of watchers leaves most of the processor to others.
_PAUSE_IN_A_CROWD = timedelta(milliseconds=4)
_RECENT_READS, _RECENT_FOR = 64, timedelta(seconds=30)
_EVERY_LEASE = ""


class Watches:
    def __init__(self, queries: Queries) -> None:
        self._queries = queries
        # An event may wake thousands of one user's watchers, whose reads must not fill everybody's queue.
        self._turns_for_all, self._turns_for_leases = PerUser(_READS_AT_ONCE), PerUser(_READS_AT_ONCE)
        # Watchers that are at one cursor share one read.
        self._recent: TTLCache[object, WatchEventsResponse] = TTLCache(_RECENT_READS, _RECENT_FOR.total_seconds())
        # By lease id, so that an event wakes one of a thousand holders.
        self._wakeups: dict[str, set[asyncio.Event]] = defaultdict(set)
        # While holders are asked for heartbeats, a value that no other round of asking has.
        self._asking: object = None

    async def watch(self, request: WatchEventsRequest, viewer: Viewer) -> AsyncGenerator[WatchEventsResponse, None]:
        lease_id = checked_id(request.lease_id, "lease id") if request.lease_id else None
        cursor = min(request.after, 2**63 - 1) if request.HasField("after") else None
        is_first = True
        asked: object = None
        with self._wakeup(str(lease_id or _EVERY_LEASE)) as wakeup:
            while True:
                wakeup.clear()
                response, may_have_more = await self._read(cursor, request.key_prefix, lease_id, viewer)
                cursor = response.cursor
                if response.events or is_first:
                    yield response
                is_first = False
                if lease_id and self._asking not in (None, asked):
                    asked = self._asking
                    yield WatchEventsResponse(cursor=cursor)
                if not may_have_more:
                    await wakeup.wait()

    async def _read(
        self, cursor: int | None, key_prefix: str, lease_id: UUID | None, viewer: Viewer
    ) -> tuple[WatchEventsResponse, bool]:
        """Also says whether to read again at once."""
        user = viewer.caller.name
        if lease_id:
            async with self._turns_for_leases(user):
                return await self._query(cursor, key_prefix, lease_id, viewer)
        async with (turns := self._turns_for_all(user)):
            if turns.locked():
                await asyncio.sleep(_PAUSE_IN_A_CROWD.total_seconds())
            if shared := self._recent.get(question := (user, viewer.caller.is_admin, key_prefix, cursor)):
                return shared, True
            response, has_more = await self._query(cursor, key_prefix, None, viewer)
            if response.events:
                self._recent[question] = response
            return response, has_more

    async def _query(
        self, cursor: int | None, key_prefix: str, lease_id: UUID | None, viewer: Viewer
    ) -> tuple[WatchEventsResponse, bool]:
        batch = await self._queries.events_after(cursor, key_prefix, lease_id, _BATCH)
        # A live lease's events are never pruned, so its watcher misses nothing however long it was idle.
        if cursor and cursor < batch["pruned_through"] and not batch["lease_is_kept"]:
            raise HistoryPruned("Events after this cursor have been pruned. Read the leases, and watch from now.")
        if cursor and cursor > batch["newest"]:
            raise InvalidArgument("The cursor is past the newest event, so it is not this lab's. Watch from now.")
        events = [viewer.event(row) for row in batch["events"]]
        has_more = len(events) == _BATCH
        return WatchEventsResponse(events=events, cursor=events[-1].sequence if has_more else batch["newest"]), has_more

    @contextmanager
    def asking_for_heartbeats(self) -> Iterator[None]:
        """Sends each watcher of one lease a message with no events, which its holder answers with a heartbeat."""
        self._asking = object()
        for lease_id in self._wakeups:
            self.wake(lease_id)
        try:
            yield
        finally:
            self._asking = None

    def wake(self, lease_id: str) -> None:
        for topic in (lease_id, _EVERY_LEASE):
            for wakeup in self._wakeups.get(topic, ()):
                wakeup.set()

    async def wake_for(self, after: int, through: int) -> None:
        """For events whose notification may have been lost."""
        if self._wakeups:
            for lease_id in await self._queries.leases_with_events(after, through):
                self.wake(lease_id)

    @contextmanager
    def _wakeup(self, topic: str) -> Iterator[asyncio.Event]:
        self._wakeups[topic].add(wakeup := asyncio.Event())
        try:
            yield wakeup
        finally:
            self._wakeups[topic].discard(wakeup)
            if not self._wakeups[topic]:
                del self._wakeups[topic]
