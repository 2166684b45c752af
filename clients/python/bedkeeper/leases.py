"""`Client.leases`: reading leases and their history, and the changes that need no run."""

from collections.abc import Iterator
from typing import TypeAlias

from bedkeeper import keys
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Event, KeySet, Lease
from bedkeeper.bookings import Booking
from bedkeeper.connection import Connection
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper.ids import as_id
from bedkeeper.needs import Span, duration_of

# A lease, its id, or the name of a bed or lock on which the caller has one lease.
LeaseReference: TypeAlias = Booking | Lease | str

_LARGEST_PAGE = 1000


class Leases:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, lease: LeaseReference) -> Lease:
        return self._connection.call(api.GetLeaseRequest(lease_id=self.id_of(lease)), api.GetLeaseResponse).lease

    def live(self, *, mine: bool = False, holder: str = "", key_prefix: str = "") -> Iterator[Lease]:
        """The leases that have not ended, oldest first."""
        request = api.ListLeasesRequest(
            mine=mine, holder=holder, key_prefix=keys.fold(key_prefix), page_size=_LARGEST_PAGE
        )
        for page in self._connection.pages(request, api.ListLeasesResponse):
            yield from page.leases

    def history(
        self, *, key: str = "", key_prefix: str = "", user: str = "", lease_id: str = "", within: Span | None = None
    ) -> Iterator[Event]:
        """Newest first."""
        request = api.ListEventsRequest(
            key=keys.fold(key),
            key_prefix=keys.fold(key_prefix),
            user=user,
            lease_id=lease_id,
            within=duration_of(within),
        )
        for page in self._connection.pages(request, api.ListEventsResponse):
            yield from page.events

    def lock(self, *names: str, duration: Span | None = None, note: str = "", request_id: str = "") -> Lease:
        """Book things that are not in the manifest, such as licences: all of them or none."""
        wanted = KeySet(keys=[keys.LOCK + keys.fold(name).removeprefix(keys.LOCK) for name in names])
        request = api.AcquireLeaseRequest(keys=wanted, duration=duration_of(duration), note=note, request_id=request_id)
        return self._connection.call(request, api.AcquireLeaseResponse).lease

    def check_fence(self, lease: LeaseReference) -> None:
        """Raises unless the lease gives the caller the right to touch its devices now."""
        self._connection.call(api.CheckFenceRequest(lease_id=self.id_of(lease)), api.CheckFenceResponse)

    def transfer(self, lease: LeaseReference, to: str, *, request_id: str = "") -> Lease:
        request = api.TransferLeaseRequest(lease_id=self.id_of(lease), to_user=to, request_id=request_id)
        return self._connection.call(request, api.TransferLeaseResponse).lease

    def force_release(self, lease: LeaseReference, reason: str) -> Lease:
        """For admins. A bed's name stands for the one lease on it, whoever holds that."""
        request = api.ForceReleaseLeaseRequest(lease_id=self.id_of(lease, mine=False), reason=reason)
        return self._connection.call(request, api.ForceReleaseLeaseResponse).lease

    def audit(self, *, rebuild: bool = False) -> api.AuditLeasesResponse:
        return self._connection.call(api.AuditLeasesRequest(rebuild=rebuild), api.AuditLeasesResponse)

    def prune(self, older_than: Span) -> int:
        """Gives the number of events deleted."""
        request = api.PruneHistoryRequest(older_than=duration_of(older_than))
        return self._connection.call(request, api.PruneHistoryResponse).events_deleted

    def id_of(self, lease: LeaseReference, *, mine: bool = True) -> str:
        if not isinstance(lease, str):
            return lease.lease_id
        return as_id(lease) or self._only_lease_on(lease, mine=mine).lease_id

    def run_id_of(self, run: str) -> str:
        return as_id(run) or self._only_lease_on(run, mine=True).run_id

    def _only_lease_on(self, name: str, *, mine: bool) -> Lease:
        if not (folded := keys.fold(name)):
            raise InvalidArgument("The lease is empty. Give its id, or the name of its bed.")
        found = [lease for lease in self.live(mine=mine) if keys.fold(lease.label) == folded or folded in lease.keys]
        if not found:
            whose = "You hold no" if mine else "There is no"
            raise NotFound(f"{whose} lease on {name!r}, and it is not a lease id. `bedkeeper lease list` shows them.")
        if len(found) > 1:
            ids = ", ".join(lease.lease_id for lease in found)
            raise InvalidArgument(f"There are {len(found)} leases on {name}. Name one by its id: {ids}.")
        return found[0]
