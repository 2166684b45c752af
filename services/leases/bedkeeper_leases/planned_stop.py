"""Before this replica or an orchestrator stops, lengthens heartbeat leases and lets their holders hear of it."""

import asyncio
from datetime import timedelta
from uuid import UUID

from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common import logs
from bedkeeper_leases.store import Store
from bedkeeper_leases.watching import Watches

# With the server's own grace, it must fit in leases.stop_window() and in the time that the launcher allows.
_LONGEST_WAIT = timedelta(seconds=5)
_PAGE = 200


class PlannedStop:
    def __init__(self, store: Store, watches: Watches) -> None:
        self._store = store
        self._watches = watches
        self._unheard: set[UUID] = set()
        self._all_have_heard = asyncio.Event()
        self._preparing: asyncio.Task[None] | None = None
        self._is_stopping = False

    async def prepare(self, *, is_own_stop: bool = True) -> None:
        """Never fails: a holder that has not heard only keeps to its TTL. Stops that overlap share one round."""
        if self._preparing is None or (self._preparing.done() and not self._is_stopping):
            self._preparing = asyncio.create_task(self._tell_holders())
        self._is_stopping |= is_own_stop
        await asyncio.shield(self._preparing)

    async def _tell_holders(self) -> None:
        self._unheard.clear()
        try:
            async with asyncio.timeout(_LONGEST_WAIT.total_seconds()):
                await self._store.begin_stop()
                await self._lengthen_leases()
                with self._watches.asking_for_heartbeats():
                    while self._unheard:
                        self._all_have_heard.clear()
                        await self._all_have_heard.wait()
        except (Unavailable, OutcomeUnknown) as error:
            logs.warning("leases_not_lengthened", message=error.message)
        except TimeoutError:
            logs.warning("stop_not_heard", holders=len(self._unheard))

    def stop_waiting_for(self, lease_id: UUID) -> None:
        """Its holder counts on the longer time, or needs none."""
        self._unheard.discard(lease_id)
        if not self._unheard:
            self._all_have_heard.set()

    async def _lengthen_leases(self) -> None:
        after = 0
        while page := await self._store.lengthen_leases(after, _PAGE):
            # A service that renews a lease under the lease's own id counts on no time, so it has nothing to hear.
            self._unheard.update(row["lease_id"] for row in page if row["renewer"] != row["lease_id"])
            after = page[-1]["serial"]
