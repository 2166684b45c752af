"""WAITING: asks the orchestrator for a lease, for a job that is detached, moves to another bed or is retried."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from datetime import UTC

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.leases.v1.lease_pb2 import Tenure, Waiter
from bedkeeper.api.leases.v1.lease_service_pb2 import ReleaseLeaseRequest
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as orchestrator
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedJob, Parameters, Run, Wait
from bedkeeper.contract.limits import WAIT_OVERDUE_AFTER
from bedkeeper.errors import LeaseUnavailable, Refused
from bedkeeper_common.callers import Caller
from bedkeeper_common.tasks import cancel_and_wait
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.rules.lifecycle import note_position, pin_id_of

_OVERDUE = "Its wait ran out while the hub was down."


async def join_queue(deps: Dependencies, record: Record) -> None:
    """Gets a job that is not stored yet its place or its bed, or raises the refusal. Its worker goes on from there."""
    async with aclosing(_request_lease(deps, record)) as stream:
        news = await anext(stream)
    if news.HasField("waiter"):
        record.job.state = api.JOB_STATE_WAITING
        note_position(record, news.waiter)
    else:
        _place_on_bed(record, news.answer.run)


async def acquire_lease(claimed: ClaimedJob) -> None:
    job = claimed.job
    await claimed.require_rights()
    if job.lease_id:  # Release 0.1.0 stored the lease before it knew the lease's devices.
        await release_own_lease(claimed)
        job.lease_id = ""
        await claimed.save()
    try:
        run = await _unless_cancelled(claimed)
    except Refused as refusal:
        raise NotSent(f"It got no bed. {refusal.message}") from refusal
    if run is None or await claimed.lost_history():  # The worker then ends the job, which releases any grant.
        return
    _place_on_bed(claimed.record, run)
    await claimed.save()


async def release_own_lease(claimed: ClaimedJob) -> None:
    """If the job has no lease yet, ends its wait and releases any grant whose answer it has not seen."""
    deps, job = claimed.deps, claimed.job
    if not claimed.record.placement.owns_lease:
        return
    with suppress(Refused):
        if job.lease_id:
            release = ReleaseLeaseRequest(lease_id=job.lease_id)
            await deps.leases.change(deps.lease_api.ReleaseLease, release, claimed.caller)
        else:
            cancel = orchestrator.CancelRunRequest(request_id=claimed.pin_id)
            await deps.orchestrator.change(deps.orchestrator_api.CancelRun, cancel, claimed.caller)


async def _unless_cancelled(claimed: ClaimedJob) -> Run | None:
    deps, job, positions = claimed.deps, claimed.job, deque[Waiter](maxlen=1)
    overdue_at = await _overdue_at(claimed)
    if time.monotonic() > overdue_at:
        raise LeaseUnavailable(_OVERDUE)
    following = asyncio.create_task(_follow_run(claimed, positions.append))
    try:
        while not (await asyncio.wait([following], timeout=deps.timing.poll_interval.total_seconds()))[0]:
            await claimed.pause(0)
            if claimed.job.cancelled_by:
                return None
            await claimed.require_rights()
            if time.monotonic() > overdue_at:
                raise LeaseUnavailable(_OVERDUE)
            if positions and (waiter := positions.pop()) != job.waiter:
                note_position(claimed.record, waiter)
                if not await claimed.save():
                    return None
        return following.result()
    finally:
        await cancel_and_wait(following)


async def _overdue_at(claimed: ClaimedJob) -> float:
    """Any later, the lease service would take the request for a new one, with a new deadline."""
    if not claimed.job.HasField("waiter"):
        return math.inf
    left = claimed.job.waiter.deadline.ToDatetime(UTC) + WAIT_OVERDUE_AFTER - await claimed.deps.store.now()
    return time.monotonic() + left.total_seconds()


async def _follow_run(claimed: ClaimedJob, on_position: Callable[[Waiter], None]) -> Run:
    async with aclosing(_request_lease(claimed.deps, claimed.record)) as stream:
        async for news in stream:
            if news.HasField("waiter"):
                on_position(news.waiter)
    return news.answer.run


def _request_lease(deps: Dependencies, record: Record) -> AsyncGenerator[orchestrator.FollowRunResponse, None]:
    """The request is the same after a restart, so it keeps its place in the queue and gets at most one lease."""
    job, placement = record.job, record.placement
    acquire = Acquire(
        booking=placement.need,
        note=placement.note,
        tenure=Tenure(priority=placement.priority),
        wait=Wait(timeout=placement.wait) if placement.HasField("wait") else None,
    )
    wanted = BedJob(acquire=acquire, lease_for_job_id=job.job_id)
    if job.order.HasField("keep_on_failure"):
        wanted.order.keep_on_failure.CopyFrom(job.order.keep_on_failure)
    start = orchestrator.StartRunRequest(parameters=Parameters(bed_job=wanted), request_id=pin_id_of(record))
    return deps.orchestrator.follow(
        deps.orchestrator_api.FollowRun,
        orchestrator.FollowRunRequest(start=start),
        Caller(record.user),
        lasting=placement.wait.ToTimedelta(),
    )


def _place_on_bed(record: Record, run: Run) -> None:
    job, placement = record.job, record.placement
    job.lease_id, job.bed, job.state = run.lease.lease_id, run.lease.label, api.JOB_STATE_PREPARING
    job.ClearField("waiter")
    placement.booking.CopyFrom(run.result.booking)
    placement.manifest_digest = run.context.granted_manifest_digest or run.context.manifest_digest
