"""WAITING: takes a lease for a job that moves to another bed, or is tried again."""

import asyncio
from contextlib import aclosing

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Placement
from bedkeeper.api.inventory.v1.bed_service_pb2 import DescribeBookingRequest, PlanBookingRequest, PlanBookingResponse
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.job_leases import job_tenure
from bedkeeper.errors import Refused
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent


async def acquire_lease(claimed: ClaimedJob) -> None:
    deps, job, placement = claimed.deps, claimed.job, claimed.record.placement
    await _require_rights(claimed)
    try:
        if not job.lease_id and (lease := await _unless_cancelled(claimed)):
            job.lease_id, job.bed = lease.lease_id, lease.label
            await claimed.save()
        if job.cancelled_by:
            return
        confirm = leases.ConfirmLeaseRequest(lease_id=job.lease_id)
        lease = (await deps.leases.change(deps.lease_api.ConfirmLease, confirm, claimed.caller)).lease
        describe = DescribeBookingRequest(booking=placement.need, bed=lease.label, keys=lease.keys)
        described = await deps.inventory.read(deps.bed_api.DescribeBooking, describe, claimed.caller)
    except Refused as refusal:
        raise NotSent(f"It got no bed. {refusal.message}") from refusal
    placement.booking.CopyFrom(described.booking)
    placement.manifest_digest, job.state = described.manifest_digest, api.JOB_STATE_PREPARING
    await claimed.save()


async def plan_for(claimed: ClaimedJob, placement: Placement) -> PlanBookingResponse:
    request = PlanBookingRequest(booking=placement.need, with_alternatives=True)
    return await claimed.deps.inventory.read(claimed.deps.bed_api.PlanBooking, request, claimed.caller)


async def _unless_cancelled(claimed: ClaimedJob) -> Lease | None:
    deps, acquiring = claimed.deps, asyncio.create_task(_acquire(claimed))
    try:
        while not (await asyncio.wait([acquiring], timeout=deps.timing.poll_interval.total_seconds()))[0]:
            await claimed.pause(0)
            if claimed.job.cancelled_by:
                await _leave_queue(claimed)
                return None
            await _require_rights(claimed)
        return acquiring.result()
    finally:
        acquiring.cancel()
        await asyncio.gather(acquiring, return_exceptions=True)


async def _require_rights(claimed: ClaimedJob) -> None:
    if missing := await claimed.missing_right():
        await _leave_queue(claimed)
        raise NotSent(missing)


async def _leave_queue(claimed: ClaimedJob) -> None:
    leave = leases.LeaveQueueRequest(request_id=claimed.pin_id)
    await claimed.deps.leases.change(claimed.deps.lease_api.LeaveQueue, leave, claimed.caller)


async def _acquire(claimed: ClaimedJob) -> Lease:
    deps, placement = claimed.deps, claimed.record.placement
    put = leases.PutAlternativesRequest(alternatives=(await plan_for(claimed, placement)).alternatives)
    request = leases.AcquireLeaseRequest(
        alternatives_digest=(await deps.leases.read(deps.lease_api.PutAlternatives, put, claimed.caller)).digest,
        tenure=job_tenure(placement.priority),
        note=placement.note,
        request_id=claimed.pin_id,
    )
    if not placement.HasField("wait"):
        return (await deps.leases.change(deps.lease_api.AcquireLease, request, claimed.caller)).lease
    waiting = leases.WaitForLeaseRequest(acquire=request, timeout=placement.wait)
    news = deps.leases.follow(
        deps.lease_api.WaitForLease, waiting, claimed.caller, lasting=placement.wait.ToTimedelta()
    )
    async with aclosing(news):
        return [each.lease async for each in news if each.HasField("lease")][-1]
