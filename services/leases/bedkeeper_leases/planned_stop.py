"""Before this replica stops, it lengthens heartbeat leases and gives their holders a moment to hear of it."""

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

    async def prepare(self) -> None:
        """Never fails: a holder that has not heard only keeps to its TTL."""
        try:
            async with asyncio.timeout(_LONGEST_WAIT.total_seconds()):
                await self._store.begin_stop()
                await self._lengthen_leases()
                self._watches.ask_for_heartbeats()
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
