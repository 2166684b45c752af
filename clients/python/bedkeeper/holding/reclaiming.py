"""Ends the caller's own leases whose processes have died on this host, so that nobody waits out their TTL.

That includes a lease which has been taken from its process, and whose keys wait for that process to stop.
"""

import os
import threading
import time
from contextlib import AbstractContextManager, suppress
from datetime import timedelta

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.errors import BedkeeperError
from bedkeeper.holding.dead_processes import identity_of, is_gone
from bedkeeper.transport.background import in_background
from bedkeeper.transport.connection import Connection

_POLL_INTERVAL = timedelta(milliseconds=250)
_LIST_AT_MOST_EVERY = timedelta(seconds=1)
_TIMEOUT = timedelta(seconds=2)


def reclaim_if_gone(connection: Connection, lease: Lease) -> Lease:
    """For a lease that has just been taken away: nobody need wait for a process that is known to be dead."""
    me = identity_of(os.getpid())
    if lease.HasField("stop_by") and me and is_gone(lease.process, me):
        with suppress(BedkeeperError):
            lease = connection.once(api.ReclaimLeaseRequest(lease_id=lease.lease_id, witness=me), _TIMEOUT).lease
    return lease


class Reclaimer:
    """It never raises: the TTL frees whatever it misses."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._me = identity_of(os.getpid())
        self._local_leases: dict[str, Lease] = {}
        self._is_stale = True
        self._next_listing = 0.0

    def holders_may_have_changed(self) -> None:
        self._is_stale = True

    def sweep(self) -> bool:
        """Whether it freed anything. It calls the lab only for a stale list or a dead process."""
        if self._me is None:
            return False
        freed = False
        with suppress(BedkeeperError):
            if self._is_stale and time.monotonic() >= self._next_listing:
                self._list(self._me.host)
            for lease in [each for each in self._local_leases.values() if is_gone(each.process, self._me)]:
                self._connection.once(api.ReclaimLeaseRequest(lease_id=lease.lease_id, witness=self._me), _TIMEOUT)
                del self._local_leases[lease.lease_id]
                freed = True
        return freed

    def sweeping(self) -> AbstractContextManager[None]:
        def keep_sweeping(stop: threading.Event) -> None:
            while not stop.wait(_POLL_INTERVAL.total_seconds()):
                self.sweep()

        return in_background(keep_sweeping, "bedkeeper-reclaim")

    def _list(self, host: str) -> None:
        self._is_stale, self._next_listing = False, time.monotonic() + _LIST_AT_MOST_EVERY.total_seconds()
        request = api.ListLeasesRequest(mine=True, host=host, with_stopping=True, page_size=MAX_PAGE_SIZE)
        try:
            page = self._connection.once(request, _TIMEOUT)
        except BedkeeperError:
            self._is_stale = True
            raise
        self._local_leases = {lease.lease_id: lease for lease in page.leases}
