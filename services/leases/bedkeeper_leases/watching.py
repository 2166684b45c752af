"""Streams events. Each watcher reads from its own cursor when it is woken, so a slow one holds nothing and nobody."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from bedkeeper.api.leases.v1.lease_service_pb2 import WatchEventsRequest, WatchEventsResponse
from bedkeeper.errors import HistoryPruned, InvalidArgument
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.fairness import PerUser
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.views import Viewer

_BATCH = 200
_READS_AT_ONCE = 2
_EVERY_LEASE = ""


class Watches:
    def __init__(self, queries: Queries) -> None:
        self._queries = queries
        # An event may wake thousands of one user's watchers, whose reads must not fill everybody's queue.
        self._reads = PerUser(_READS_AT_ONCE)
        # By lease id, so that an event wakes one of a thousand holders.
        self._wakeups: dict[str, set[asyncio.Event]] = defaultdict(set)
        self._wants_heartbeats = False

    async def watch(self, request: WatchEventsRequest, viewer: Viewer) -> AsyncGenerator[WatchEventsResponse, None]:
        lease_id = checked_id(request.lease_id, "lease id") if request.lease_id else None
        cursor = min(request.after, 2**63 - 1) if request.HasField("after") else None
        is_first, has_asked = True, False
        with self._wakeup(str(lease_id or _EVERY_LEASE)) as wakeup:
            while True:
                wakeup.clear()
                async with self._reads(viewer.caller.name):
                    batch = await self._queries.events_after(cursor, request.key_prefix, lease_id, _BATCH)
                # A live lease's events are never pruned, so its watcher misses nothing however long it was idle.
                if cursor and cursor < batch["pruned_through"] and not batch["lease_is_kept"]:
                    raise HistoryPruned(
                        "Events after this cursor have been pruned. Read the leases, and watch from now."
                    )
                if cursor and cursor > batch["newest"]:
                    raise InvalidArgument(
                        "The cursor is past the newest event, so it is not this lab's. Watch from now."
                    )
                events = [viewer.event(row) for row in batch["events"]]
                has_more = len(events) == _BATCH
                cursor = events[-1].sequence if has_more else batch["newest"]
                if events or is_first:
                    yield WatchEventsResponse(events=events, cursor=cursor or 0)
                is_first = False
                if lease_id and self._wants_heartbeats and not has_asked:
                    has_asked = True
                    yield WatchEventsResponse(cursor=cursor or 0)
                if not has_more:
                    await wakeup.wait()

    def ask_for_heartbeats(self) -> None:
        """Sends each watcher of one lease a message with no events, which its holder answers with a heartbeat."""
        self._wants_heartbeats = True
        for lease_id in self._wakeups:
            self.wake(lease_id)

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
