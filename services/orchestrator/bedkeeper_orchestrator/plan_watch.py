"""Tells a waiting run when to plan again or give up, because the beds that it could take have changed."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import timedelta

from bedkeeper.api.inventory.v1.bed_service_pb2 import PlanBookingRequest
from bedkeeper.api.leases.v1.lease_pb2 import Waiter
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.contract.key_states import is_unhealthy
from bedkeeper.errors import BedkeeperError, ManifestChanged, NoMatchingBed, NotFound
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.callers import Caller
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.workflows import Projection, booking_of

_PERIOD = timedelta(seconds=2)
# Of the first waiter over the second, the second over the fourth, and so on.
_HEAD_START = timedelta(seconds=1)
_ANSWERS_KEPT = 1024


class PlanAgain(Exception):
    """The run keeps its place in the queue."""

    def __init__(self, *, allow_doubt: bool) -> None:
        self.allow_doubt = allow_doubt


class PlanWatch:
    """Waiters with the same need share each period's reads."""

    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._plans: SharedCache[str] = SharedCache(_ANSWERS_KEPT)
        self._manifests: SharedCache[str] = SharedCache(1)

    async def until_outdated(self, run: Run, planned: Projection, position: Waiter, caller: Caller) -> Exception:
        """The caller keeps `position` up to date. It describes the best alternative: if that is unhealthy, all are."""
        asked = PlanBookingRequest(booking=booking_of(run), longest_tie=run.context.longest_tie)
        question = asked.SerializeToString(deterministic=True)

        async def present_plan() -> str:
            return (await self._deps.inventory.read(self._deps.bed_api.PlanBooking, asked, caller)).alternatives_digest

        while True:
            period = await _next_period()
            with suppress(BedkeeperError):
                try:
                    if planned.plan != await self._plans.get((question, period), present_plan):
                        return await _in_turn(position, allow_doubt=False)
                except NoMatchingBed:
                    if spoilt := await self._spoilt_by_manifest(run, period, caller):
                        return spoilt
            if planned.depends_on_doubt and is_unhealthy(position.obstacle) and not asked.booking.allow_doubt:
                return await _in_turn(position, allow_doubt=True)

    async def until_spoilt(self, run: Run, caller: Caller) -> ManifestChanged:
        """For a run that names its beds, and so has no other plan."""
        judged = run.context.manifest_digest
        while True:
            period = await _next_period()
            with suppress(BedkeeperError):
                if (digest := await self._present_manifest(period, caller)) != judged:
                    if spoilt := await self._spoilt_by_manifest(run, period, caller):
                        return spoilt
                    judged = digest

    async def _present_manifest(self, period: float, caller: Caller) -> str:
        async def read() -> str:
            asked = PlanBookingRequest(most_alternatives=1)
            return (await self._deps.inventory.read(self._deps.bed_api.PlanBooking, asked, caller)).manifest_digest

        return await self._manifests.get(period, read)

    async def _spoilt_by_manifest(self, run: Run, period: float, caller: Caller) -> ManifestChanged | None:
        """A holder may put a build back before it leaves, so only what a publish has done ends a wait early."""
        try:
            if (digest := await self._present_manifest(period, caller)) != run.context.manifest_digest:
                with_old_builds = PlanBookingRequest(
                    manifest_digest=digest,
                    observations_version=run.context.observations_version,
                    booking=booking_of(run),
                    most_alternatives=1,
                )
                await self._deps.inventory.read(self._deps.bed_api.PlanBooking, with_old_builds, caller)
        except (NoMatchingBed, NotFound) as error:
            return ManifestChanged(f"The manifest changed during the wait. {error.message}")
        return None


async def _next_period() -> float:
    """By the wall clock, so that all waiters on all replicas hear of a change together."""
    length = _PERIOD.total_seconds()
    period, gone = divmod(time.time(), length)
    await asyncio.sleep(length - gone)
    return period


async def _in_turn(position: Waiter, *, allow_doubt: bool) -> PlanAgain:
    """A bed that has joined the plan goes to whoever asks for it first, so those ahead get a start."""
    await asyncio.sleep(_HEAD_START.total_seconds() * math.log2(max(position.position, 1)))
    return PlanAgain(allow_doubt=allow_doubt)
