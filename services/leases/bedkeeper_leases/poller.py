"""Brings news from the database to this replica's streams: by push, and once a second in case a push is lost."""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta

from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_leases.commands import DropReplicas, ServeQueue
from bedkeeper_leases.store import Store
from bedkeeper_leases.waiting import Waits
from bedkeeper_leases.watching import Watches

CHANNEL = "bedkeeper_leases"
_PERIOD = timedelta(seconds=1)
_PAUSE_FOR_WORK = timedelta(milliseconds=50)
_SHORTEST_PAUSE = timedelta(milliseconds=5)


class Poller:
    def __init__(self, store: Store, waits: Waits, watches: Watches) -> None:
        self._store = store
        self._waits = waits
        self._watches = watches
        self._queue_version = -1
        self._has_dead_replicas = False
        self.sequence: int | None = None

    def notified(self, payload: str) -> None:
        topic, _, subject = payload.partition(" ")
        if topic == "waiter":
            self._waits.wake(int(subject))
        elif topic == "granted":
            ticket, _, lease = subject.partition(" ")
            self._waits.wake(int(ticket), json.loads(lease))
        else:
            for lease_id in subject.split(" "):
                self._watches.wake(lease_id)

    async def poll_for_ever(self) -> None:
        """Also wakes at the instant that a lease or a wait is due, so that the next waiter does not have to ask."""
        while True:
            pause = _PERIOD
            with suppress(Unavailable):
                pause = await self.poll()
            await asyncio.sleep(max(pause, _SHORTEST_PAUSE).total_seconds())

    async def finish_work_for_ever(self) -> None:
        """Apart from the polls, so that a wait for the lock does not make this replica look dead."""
        while await self._store.has_work.wait():
            self._store.has_work.clear()
            command, self._has_dead_replicas = DropReplicas() if self._has_dead_replicas else ServeQueue(), False
            with suppress(Unavailable, OutcomeUnknown):
                await self._store.change(command)

    async def poll(self) -> timedelta:
        state = await self._store.poll(self._waits.replica)
        self._has_dead_replicas = state["has_dead_replicas"]
        if state["has_work"] or self._has_dead_replicas:
            self._store.has_work.set()
        if (state["queue_version"], state["sequence"]) != (self._queue_version, self.sequence):
            self._waits.refresh()
        if self.sequence is not None and state["sequence"] > self.sequence:
            await self._watches.wake_for(self.sequence, state["sequence"])
        self._queue_version, self.sequence = state["queue_version"], state["sequence"]
        if state["has_work"]:
            return _PAUSE_FOR_WORK
        return _PERIOD if state["due_in"] is None else min(_PERIOD, timedelta(seconds=state["due_in"]))
