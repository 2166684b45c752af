"""WAITING: asks the orchestrator for a new lease, for a job that moves to another bed or is retried."""

import asyncio
from contextlib import aclosing, suppress

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper.api.leases.v1.lease_service_pb2 import ReleaseLeaseRequest
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as orchestrator
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedJob, Parameters, Run, Wait
from bedkeeper.errors import Refused
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent


async def acquire_lease(claimed: ClaimedJob) -> None:
    job, placement = claimed.job, claimed.record.placement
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
    job.lease_id, job.bed, job.state = run.lease.lease_id, run.lease.label, api.JOB_STATE_PREPARING
    placement.booking.CopyFrom(run.result.booking)
    placement.manifest_digest = run.context.granted_manifest_digest or run.context.manifest_digest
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
    following = asyncio.create_task(_follow_run(claimed))
    try:
        while not (await asyncio.wait([following], timeout=claimed.deps.timing.poll_interval.total_seconds()))[0]:
            await claimed.pause(0)
            if claimed.job.cancelled_by:
                return None
            await claimed.require_rights()
        return following.result()
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)


async def _follow_run(claimed: ClaimedJob) -> Run:
    """The request is the same after a restart, so it keeps its place in the queue and gets at most one lease."""
    deps, placement = claimed.deps, claimed.record.placement
    acquire = Acquire(
        booking=placement.need,
        note=placement.note,
        tenure=Tenure(priority=placement.priority),
        wait=Wait(timeout=placement.wait) if placement.HasField("wait") else None,
    )
    start = orchestrator.StartRunRequest(
        parameters=Parameters(bed_job=BedJob(acquire=acquire, lease_for_job_id=claimed.job.job_id)),
        request_id=claimed.pin_id,
    )
    stream = deps.orchestrator.follow(
        deps.orchestrator_api.FollowRun,
        orchestrator.FollowRunRequest(start=start),
        claimed.caller,
        lasting=placement.wait.ToTimedelta(),
    )
    async with aclosing(stream):
        return [each.answer.run async for each in stream if each.HasField("answer")][-1]
