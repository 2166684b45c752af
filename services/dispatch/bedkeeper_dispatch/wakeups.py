"""Wakes a job's worker and watchers when it changes: at once on this replica, and within a second on any other."""

import asyncio
import time
from datetime import timedelta
from weakref import WeakValueDictionary

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper_common.tasks import sleep_unless
from bedkeeper_common.telemetry import untraced
from bedkeeper_dispatch.store import Store

_POLL_INTERVAL = timedelta(seconds=1)


class Wakeups:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._events: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        # Set when there may be a job to claim.
        self.claimable = asyncio.Event()

    def notify(self, job_id: str) -> None:
        if event := self._events.pop(job_id, None):
            event.set()

    async def wait_for_change(self, job: Job, within: timedelta = timedelta.max) -> bool:
        """Waits until the stored job is newer than this copy. False if `within` passes first."""
        deadline = time.monotonic() + within.total_seconds()
        while True:
            event = self._events.setdefault(job.job_id, asyncio.Event())
            with untraced():
                if await self._store.version(job.job_id) > job.version:
                    return True
            left = deadline - time.monotonic()
            await sleep_unless(event, timedelta(seconds=min(left, _POLL_INTERVAL.total_seconds())))
            if not event.is_set() and time.monotonic() >= deadline:
                return False
