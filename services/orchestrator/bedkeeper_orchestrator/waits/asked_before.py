"""Finds the wait or the booking that makes a request with `only_once` a second one."""

from uuid import UUID

from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, TERM_BOOKING, Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import ListLeasesRequest
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.contract.keys import fold
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.contract.wait_words import wanted
from bedkeeper.errors import LeaseStateConflict
from bedkeeper_common.callers import Caller
from bedkeeper_common.digests import digest_of
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.job_orders import acquire_of
from bedkeeper_orchestrator.store import Store
from bedkeeper_orchestrator.waits.store import WaitStore


def subject_of(acquire: Acquire) -> str:
    """The same for two requests that differ only in their term, wait, note, or what they take of a named bed."""
    beds = sorted(map(fold, _named(acquire)))
    return f"{'maintain' if _is_maintenance(acquire) else 'book'} {beds or digest_of(acquire.booking.need)}"


class AskedBefore:
    def __init__(self, deps: Dependencies, runs: Store, waits: WaitStore) -> None:
        self._deps = deps
        self._runs = runs
        self._waits = waits

    async def refusal(self, wait: DetachedWait, caller: Caller) -> LeaseStateConflict | None:
        # Waits first: one that is granted between the two reads then shows as a booking.
        return await self._other_wait(wait) or await self.booking(wait, caller)

    async def booking(self, wait: DetachedWait, caller: Caller) -> LeaseStateConflict | None:
        """Only bookings count. A person may well queue behind a script of their own, which holds by heartbeat."""
        request = ListLeasesRequest(mine=True, labels=_named(wait.acquire), page_size=MAX_PAGE_SIZE)
        while True:
            page = await self._deps.leases.read(self._deps.lease_api.ListLeases, request, caller)
            alike = [lease for lease in page.leases if _is_alike(lease, wait)]
            if lease := next(iter(alike if request.labels else await self._meeting_the_need(alike, wait)), None):
                what = f"{labels_in_words(lease)}{' for maintenance' if _is_maintenance(wait.acquire) else ''}"
                return LeaseStateConflict(
                    f"You have {what} already, so you were not put in the queue. To keep it longer, extend it.",
                    lease_id=lease.lease_id,
                )
            if not page.next_page_token:
                return None
            request.page_token = page.next_page_token

    async def _other_wait(self, wait: DetachedWait) -> LeaseStateConflict | None:
        for other in await self._waits.open_of(wait.owner):
            if other.wait_id != wait.wait_id and subject_of(other.acquire) == subject_of(wait.acquire):
                what = f"{'to do maintenance on' if _is_maintenance(wait.acquire) else 'for'} {wanted(other)}"
                return LeaseStateConflict(
                    f"You are already waiting {what}, and keep that place. To ask differently, withdraw it first.",
                    wait_id=other.wait_id,
                )
        return None

    async def _meeting_the_need(self, leases: list[Lease], wait: DetachedWait) -> list[Lease]:
        """Those that were booked by the same need, and the one that the wait stands behind."""
        runs = await self._runs.find_all([UUID(lease.run_id) for lease in leases if lease.run_id])
        need = wait.acquire.booking.need
        same = {each.lease_id for each in runs if acquire_of(each.run.parameters).booking.need == need}
        return [lease for lease in leases if lease.lease_id in (*same, wait.waiter.obstacle.lease_id)]


def _is_alike(lease: Lease, wait: DetachedWait) -> bool:
    is_same_purpose = (lease.purpose == PURPOSE_MAINTENANCE) == _is_maintenance(wait.acquire)
    return is_same_purpose and lease.term == TERM_BOOKING and lease.run_id != wait.wait_id


def _is_maintenance(acquire: Acquire) -> bool:
    return acquire.tenure.purpose == PURPOSE_MAINTENANCE


def _named(acquire: Acquire) -> list[str]:
    return [name.strip() for name in (acquire.booking.bed, *acquire.booking.other_beds) if name.strip()]
