"""Acquire, store, confirm. Wherever this stops, the grant is confirmed for a stored run, given back, or lapsing."""

import asyncio
from contextlib import suppress

from cachetools import LRUCache

from bedkeeper.api.inventory.v1.bed_service_pb2 import DescribeBookingRequest, PlanBookingRequest
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.errors import AlternativesUnknown, BedkeeperError, OutcomeUnknown, Unavailable, UndeclaredLease
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.callers import Caller
from bedkeeper_common.tasks import to_completion
from bedkeeper_orchestrator.collaborators import Collaborators
from bedkeeper_orchestrator.declarations import Declaration
from bedkeeper_orchestrator.store import Store, Stored

_LISTS_KEPT = 1024


class Granting:
    def __init__(self, others: Collaborators, store: Store) -> None:
        self._others = others
        self._store = store
        self._checked: LRUCache[tuple[Declaration, str], bool] = LRUCache(_LISTS_KEPT)
        self._sending: SharedCache[None] = SharedCache(0)

    async def grant(self, run: Run, digest: str, declaration: Declaration, caller: Caller) -> Lease | None:
        """The confirmed lease, or None if another try stored this run first."""
        declaration.check_request(run.lease_request)
        # Shielded, so that a caller who cancels leaves a lease id to give back.
        acquiring = asyncio.create_task(self._acquire(run, declaration, caller))
        stored = False
        try:
            lease = await asyncio.shield(acquiring)
            await self.describe(run, lease, caller)
            stored = await self._store.insert(Stored(run, lease.lease_id, digest))
        finally:
            if not stored:
                await to_completion(self._give_back(acquiring, caller))
        return await self.confirm(lease.lease_id, caller) if stored else None

    async def confirm(self, lease_id: str, caller: Caller) -> Lease:
        request = leases.ConfirmLeaseRequest(lease_id=lease_id)
        try:
            return (await self._others.leases.change(self._others.lease_api.ConfirmLease, request, caller)).lease
        except Unavailable as error:
            raise OutcomeUnknown(
                "The booking is stored but could not be confirmed. Repeat it with the same request id, or it lapses."
            ) from error

    async def _acquire(self, run: Run, declaration: Declaration, caller: Caller) -> Lease:
        others, request = self._others, run.lease_request
        if request.alternatives_digest and (declaration, request.alternatives_digest) not in self._checked:
            await self._send_list(run, declaration, caller)
        try:
            return (await others.leases.change(others.lease_api.AcquireLease, request, caller)).lease
        except AlternativesUnknown:
            await self._send_list(run, declaration, caller)
            return (await others.leases.change(others.lease_api.AcquireLease, request, caller)).lease

    async def _send_list(self, run: Run, declaration: Declaration, caller: Caller) -> None:
        """Check the long list that the lease request names, and give it to the lease service."""
        others, key = self._others, (declaration, run.lease_request.alternatives_digest)

        async def send() -> None:
            booking = run.parameters.bed_booking.acquire.booking
            asked = PlanBookingRequest(
                manifest_digest=run.context.manifest_digest, booking=booking, with_alternatives=True
            )
            listed = (await others.inventory.read(others.bed_api.PlanBooking, asked, caller)).alternatives
            await asyncio.to_thread(declaration.check_list, listed)
            put = leases.PutAlternativesRequest(alternatives=listed)
            if (await others.leases.read(others.lease_api.PutAlternatives, put, caller)).digest != key[1]:
                raise UndeclaredLease("This workflow named a list other than its plan's. Report this as a fault.")
            self._checked[key] = True

        await self._sending.get(key, send)

    async def describe(self, run: Run, lease: Lease, caller: Caller) -> None:
        """Put the lease in the run, with the devices and addresses that its keys stand for."""
        request = DescribeBookingRequest(
            manifest_digest=run.context.manifest_digest,
            booking=run.parameters.bed_booking.acquire.booking,
            bed=lease.label,
            keys=lease.keys,
        )
        described = await self._others.inventory.read(self._others.bed_api.DescribeBooking, request, caller)
        run.lease.CopyFrom(lease)
        run.result.booking.CopyFrom(described.booking)

    async def _give_back(self, acquiring: asyncio.Task[Lease], caller: Caller) -> None:
        # If this fails the grant lapses by itself. The lease service refuses to abandon what a retry has confirmed.
        with suppress(BedkeeperError):
            request = leases.AbandonLeaseRequest(lease_id=(await acquiring).lease_id)
            await self._others.leases.change(self._others.lease_api.AbandonLease, request, caller)
