"""Gets a run its lease: acquire, store the run, confirm.

If this is interrupted, the grant is either confirmed for a stored run, abandoned, or left to lapse.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from bedkeeper.api.inventory.v1.bed_service_pb2 import (
    DescribeBookingRequest,
    DescribeBookingResponse,
    PlanBookingRequest,
)
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_ABANDONED, END_CAUSE_LAPSED, END_CAUSE_REPLACED, Lease, Waiter
from bedkeeper.api.orchestrator.v1.run_pb2 import Result, Run
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.contract.limits import DEFAULT_WAIT
from bedkeeper.errors import (
    AlternativesUnknown,
    BedkeeperError,
    ManifestChanged,
    NoMatchingBed,
    NotAvailableToYou,
    NotFound,
    OutcomeUnknown,
    Unavailable,
    UndeclaredLease,
)
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.callers import Caller
from bedkeeper_common.tasks import to_completion
from bedkeeper_orchestrator.declarations import Declaration
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.job_orders import acquire_of, time_needed_by
from bedkeeper_orchestrator.plan_watch import PlanWatch
from bedkeeper_orchestrator.store import RunRow, Store
from bedkeeper_orchestrator.workflows import InventoryVersion, Projection, booking_of, inventory_version, queues

_CHECKED_LISTS_CACHE_SIZE = 1024


@dataclass(frozen=True)
class Listener:
    """Whoever waits for a run."""

    # Called with each new position in the queue.
    on_position: Callable[[Waiter], None] = lambda _: None
    # It is a service of the hub, which repeats the request after a crash.
    is_detached: bool = False


def is_lost_grant(lease: Lease) -> bool:
    """It ended before it was confirmed, so nobody has used it, and not because its request was cancelled."""
    return lease.ending.cause in (END_CAUSE_LAPSED, END_CAUSE_REPLACED, END_CAUSE_ABANDONED) and not lease.ending.reason


class Granting:
    def __init__(self, deps: Dependencies, store: Store) -> None:
        self._deps = deps
        self._store = store
        self._plan_watch = PlanWatch(deps)
        self._checked: LRUCache[tuple[Declaration, str], bool] = LRUCache(_CHECKED_LISTS_CACHE_SIZE)
        self._sending: SharedCache[None] = SharedCache(0)

    async def grant(
        self,
        run: Run,
        digest: str,
        declaration: Declaration,
        caller: Caller,
        listener: Listener,
        planned: Projection,
    ) -> Lease | None:
        """The confirmed lease, or None if another try stored this run first. A wait may raise PlanAgain."""
        declaration.check_request(run.lease_request)
        acquire, position = acquire_of(run.parameters), Waiter()

        def note_position(waiter: Waiter) -> None:
            position.CopyFrom(waiter)
            listener.on_position(waiter)

        # Shielded, so that a caller who cancels leaves a lease id to give back.
        acquiring = asyncio.create_task(
            self._acquire(run, declaration, caller, replace(listener, on_position=note_position))
        )
        stored = False
        try:
            if queues(run) and acquire.booking.bed:
                await _unless(self._plan_watch.until_spoilt(run, caller), acquiring)
            elif queues(run) and not run.context.most_alternatives:
                await _unless(self._plan_watch.until_outdated(run, planned, position, caller), acquiring)
            lease = await asyncio.shield(acquiring)
            # Even with no wait: a publish or an upgrade may have come between the plan and the grant.
            described = await self.recheck(run, lease, caller)
            if inventory_version(described) != inventory_version(run.context):
                run.context.granted_manifest_digest = described.manifest_digest
                run.context.granted_observations_version = described.observations_version
            run.MergeFrom(Run(lease=lease, result=Result(booking=described.booking)))
            stored = await self._store.insert(RunRow(run, lease.lease_id, digest))
        except NotAvailableToYou as refusal:
            if acquire.booking.bed or "pool" not in refusal.metadata:
                raise
            raise ManifestChanged("The lab's policy or your teams changed meanwhile. Book again.") from refusal
        finally:
            if not stored:
                if queues(run):
                    acquiring.cancel()  # A retry keeps the queue position, and a missed grant lapses in seconds.
                await to_completion(self._abandon(acquiring, caller))
        return await self.confirm(lease.lease_id, caller) if stored else None

    async def confirm(self, lease_id: str, caller: Caller) -> Lease:
        request = leases.ConfirmLeaseRequest(lease_id=lease_id)
        try:
            return (await self._deps.leases.change(self._deps.lease_api.ConfirmLease, request, caller)).lease
        except Unavailable as error:
            raise OutcomeUnknown(
                "The booking is stored but could not be confirmed. Repeat it with the same request id, or it lapses."
            ) from error

    async def describe(
        self, run: Run, lease: Lease, version: InventoryVersion, caller: Caller, *, was_in_use: bool = False
    ) -> DescribeBookingResponse:
        """The devices and addresses that the lease's keys stand for."""
        request = DescribeBookingRequest(
            **version,
            booking=booking_of(run),
            bed=lease.label,
            keys=lease.keys,
            parts=lease.parts,
            was_in_use=was_in_use,
        )
        return await self._deps.inventory.read(self._deps.bed_api.DescribeBooking, request, caller)

    async def recheck(
        self, run: Run, lease: Lease, caller: Caller, *, was_in_use: bool = False
    ) -> DescribeBookingResponse:
        """`describe` by the current manifest and observations, which may be newer than the run's."""
        try:
            return await self.describe(run, lease, {}, caller, was_in_use=was_in_use)
        except (NotFound, NoMatchingBed) as error:
            raise ManifestChanged(
                f"The manifest, a build or an address in use changed during the wait, and what was granted on "
                f"{labels_in_words(lease)} no longer meets the need. {error.message}"
            ) from error

    async def _acquire(self, run: Run, declaration: Declaration, caller: Caller, listener: Listener) -> Lease:
        await self.check_alternatives(run, declaration, caller)
        try:
            return await self._request_lease(run, caller, listener)
        except AlternativesUnknown:
            await self.put_alternatives(run, declaration, caller)
            return await self._request_lease(run, caller, listener)

    async def _request_lease(self, run: Run, caller: Caller, listener: Listener) -> Lease:
        deps, acquire = self._deps, acquire_of(run.parameters)
        asked = run.lease_request
        if span := time_needed_by(run.parameters):
            # It is not in the stored request, so that the runs of earlier releases replay to theirs.
            asked = deepcopy(asked)
            asked.tenure.needed_for.FromTimedelta(span)
        if not queues(run):
            return (await deps.leases.change(deps.lease_api.AcquireLease, asked, caller)).lease
        timeout = acquire.wait.timeout if acquire.wait.HasField("timeout") else None
        request = leases.WaitForLeaseRequest(
            acquire=asked,
            timeout=timeout,
            is_shortlist=bool(run.context.most_alternatives),
            is_detached=listener.is_detached,
        )
        lasting = checked_duration(timeout, "wait") if timeout else DEFAULT_WAIT
        async with aclosing(
            deps.leases.follow(deps.lease_api.WaitForLease, request, caller, lasting=lasting)
        ) as stream:
            async for news in stream:
                if news.HasField("waiter"):
                    listener.on_position(news.waiter)
        return news.lease

    async def check_alternatives(self, run: Run, declaration: Declaration, caller: Caller) -> None:
        """`put_alternatives`, unless the list is short or has been put before."""
        digest = run.lease_request.alternatives_digest
        if digest and (declaration, digest) not in self._checked:
            await self.put_alternatives(run, declaration, caller)

    async def put_alternatives(self, run: Run, declaration: Declaration, caller: Caller) -> None:
        """Check the long list that the lease request names, and give it to the lease service."""
        deps, key = self._deps, (declaration, run.lease_request.alternatives_digest)

        async def send() -> None:
            asked = PlanBookingRequest(
                **inventory_version(run.context),
                booking=booking_of(run),
                with_alternatives=True,
                most_alternatives=run.context.most_alternatives,
                longest_tie=run.context.longest_tie,
            )
            listed = (await deps.inventory.read(deps.bed_api.PlanBooking, asked, caller)).alternatives
            await asyncio.to_thread(declaration.check_alternatives, listed)
            put = leases.PutAlternativesRequest(alternatives=listed)
            if (await deps.leases.read(deps.lease_api.PutAlternatives, put, caller)).digest != key[1]:
                raise UndeclaredLease("This workflow named a list other than its plan's. Report this as a fault.")
            self._checked[key] = True

        await self._sending.get(key, send)

    async def _abandon(self, acquiring: asyncio.Task[Lease], caller: Caller) -> None:
        # If this fails the grant lapses by itself. The lease service refuses to abandon what a retry has confirmed.
        await asyncio.wait([acquiring])
        if acquiring.cancelled():
            return
        with suppress(BedkeeperError):
            request = leases.AbandonLeaseRequest(lease_id=acquiring.result().lease_id)
            await self._deps.leases.change(self._deps.lease_api.AbandonLease, request, caller)


async def _unless(outdated: Coroutine[Any, Any, Exception], acquiring: asyncio.Task[Lease]) -> None:
    """Returns when `acquiring` is done, or raises what `outdated` gives before that."""
    watching = asyncio.create_task(outdated)
    try:
        await asyncio.wait([acquiring, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
    if not acquiring.done():
        raise watching.result()
