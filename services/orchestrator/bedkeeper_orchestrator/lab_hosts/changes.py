"""Wakes the lab hosts whose keys have changed. A replica follows the lease events once, however many hosts watch."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import timedelta

from bedkeeper.api.leases.v1.lease_service_pb2 import WatchEventsRequest
from bedkeeper.contract.keys import LAB
from bedkeeper.errors import BedkeeperError
from bedkeeper_orchestrator.dependencies import Dependencies

_WATCH_FOR = timedelta(hours=1)
_RETRY_PAUSE = timedelta(milliseconds=200)


class LeaseChanges:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._watchers: dict[asyncio.Event, Callable[[], Collection[str]]] = {}
        self._is_watched = asyncio.Event()

    @contextmanager
    def watching(self, keys: Callable[[], Collection[str]]) -> Iterator[asyncio.Event]:
        self._watchers[wakeup := asyncio.Event()] = keys
        self._is_watched.set()
        try:
            yield wakeup
        finally:
            del self._watchers[wakeup]
            if not self._watchers:
                self._is_watched.clear()

    async def follow_forever(self) -> None:
        while await self._is_watched.wait():
            with suppress(BedkeeperError):
                await self._follow()
            await asyncio.sleep(_RETRY_PAUSE.total_seconds())

    async def _follow(self) -> None:
        stream = self._deps.leases.follow(
            self._deps.lease_api.WatchEvents, WatchEventsRequest(), None, lasting=_WATCH_FOR
        )
        async with aclosing(stream) as batches:
            async for batch in batches:
                if not self._watchers:
                    return
                changed = {key for event in batch.events for key in event.keys}
                for wakeup, keys in self._watchers.items():
                    # Only the first message is empty, and anything may have happened before it.
                    if not changed or LAB in changed or any(key in keys() for key in changed):
                        wakeup.set()
