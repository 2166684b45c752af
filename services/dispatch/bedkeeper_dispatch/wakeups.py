"""Wakes a job's driver and watchers when it changes: at once on this replica, and within a second on any other."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from weakref import WeakValueDictionary

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper_common.telemetry import untraced
from bedkeeper_dispatch.store import Store

_LOOK_EVERY = timedelta(seconds=1)


class Bells:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._bells: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        # A job may need a driver.
        self.work = asyncio.Event()

    def ring(self, job_id: str) -> None:
        if bell := self._bells.pop(job_id, None):
            bell.set()

    async def change_of(self, job: Job, within: timedelta = timedelta.max) -> bool:
        """Whether the stored job has become newer than this copy."""
        deadline = time.monotonic() + within.total_seconds()
        while True:
            bell = self._bells.setdefault(job.job_id, asyncio.Event())
            with untraced():
                if await self._store.version(job.job_id) > job.version:
                    return True
            left = deadline - time.monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), min(left, _LOOK_EVERY.total_seconds()))
            if not bell.is_set() and time.monotonic() >= deadline:
                return False
