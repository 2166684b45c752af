"""Brings news from the database to this replica's streams: by push, and once a second in case a push is lost."""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta

from bedkeeper.errors import Unavailable
from bedkeeper_leases.store import Store
from bedkeeper_leases.waiting import Waits
from bedkeeper_leases.watching import Watches

CHANNEL = "bedkeeper_leases"
_PERIOD = timedelta(seconds=1)
_SHORTEST_PAUSE = timedelta(milliseconds=5)


class Pulse:
    def __init__(self, store: Store, waits: Waits, watches: Watches) -> None:
        self._store = store
        self._waits = waits
        self._watches = watches
        self._queue_version = -1
        self.sequence: int | None = None

    def notified(self, payload: str) -> None:
        topic, _, subject = payload.partition(" ")
        if topic == "waiter":
            self._waits.call(int(subject))
        elif topic == "granted":
            ticket, _, lease = subject.partition(" ")
            self._waits.call(int(ticket), json.loads(lease))
        else:
            for lease_id in subject.split(" "):
                self._watches.ring(lease_id)

    async def keep_beating(self) -> None:
        """Also wakes at the instant that a lease or a wait is due, so that the next waiter does not have to ask."""
        while True:
            pause = _PERIOD
            with suppress(Unavailable):
                pause = await self.beat()
            await asyncio.sleep(max(pause, _SHORTEST_PAUSE).total_seconds())

    async def beat(self) -> timedelta:
        pulse = await self._store.pulse(self._waits.replica)
        if (pulse["queue_version"], pulse["sequence"]) != (self._queue_version, self.sequence):
            self._waits.refresh()
        if self.sequence is not None and pulse["sequence"] > self.sequence:
            await self._watches.ring_for(self.sequence, pulse["sequence"])
        self._queue_version, self.sequence = pulse["queue_version"], pulse["sequence"]
        return _PERIOD if pulse["due_in"] is None else min(_PERIOD, timedelta(seconds=pulse["due_in"]))
