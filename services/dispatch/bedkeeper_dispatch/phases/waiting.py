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
from bedkeeper_dispatch.claimed_job import Course, NotSent


async def place(course: Course) -> None:
    others, job, placement = course.others, course.job, course.record.placement
    await _require_rights(course)
    try:
        if not job.lease_id and (lease := await _unless_cancelled(course)):
            job.lease_id, job.bed = lease.lease_id, lease.label
            await course.save()
        if job.cancelled_by:
            return
        confirm = leases.ConfirmLeaseRequest(lease_id=job.lease_id)
        lease = (await others.leases.change(others.lease_api.ConfirmLease, confirm, course.caller)).lease
        describe = DescribeBookingRequest(booking=placement.need, bed=lease.label, keys=lease.keys)
        described = await others.inventory.read(others.bed_api.DescribeBooking, describe, course.caller)
    except Refused as refusal:
        raise NotSent(f"It got no bed. {refusal.message}") from refusal
    placement.booking.CopyFrom(described.booking)
    placement.manifest_digest, job.state = described.manifest_digest, api.JOB_STATE_PREPARING
    await course.save()


async def plan_for(course: Course, placement: Placement) -> PlanBookingResponse:
    request = PlanBookingRequest(booking=placement.need, with_alternatives=True)
    return await course.others.inventory.read(course.others.bed_api.PlanBooking, request, course.caller)


async def _unless_cancelled(course: Course) -> Lease | None:
    others, acquiring = course.others, asyncio.create_task(_acquire(course))
    try:
        while not (await asyncio.wait([acquiring], timeout=others.pace.read_every.total_seconds()))[0]:
            await course.pause(0)
            if course.job.cancelled_by:
                await _leave_queue(course)
                return None
            await _require_rights(course)
        return acquiring.result()
    finally:
        acquiring.cancel()
        await asyncio.gather(acquiring, return_exceptions=True)


async def _require_rights(course: Course) -> None:
    if missing := await course.missing_right():
        await _leave_queue(course)
        raise NotSent(missing)


async def _leave_queue(course: Course) -> None:
    leave = leases.LeaveQueueRequest(request_id=course.pin_id)
    await course.others.leases.change(course.others.lease_api.LeaveQueue, leave, course.caller)


async def _acquire(course: Course) -> Lease:
    others, placement = course.others, course.record.placement
    put = leases.PutAlternativesRequest(alternatives=(await plan_for(course, placement)).alternatives)
    request = leases.AcquireLeaseRequest(
        alternatives_digest=(await others.leases.read(others.lease_api.PutAlternatives, put, course.caller)).digest,
        tenure=job_tenure(placement.priority),
        note=placement.note,
        request_id=course.pin_id,
    )
    if not placement.HasField("wait"):
        return (await others.leases.change(others.lease_api.AcquireLease, request, course.caller)).lease
    waiting = leases.WaitForLeaseRequest(acquire=request, timeout=placement.wait)
    news = others.leases.follow(
        others.lease_api.WaitForLease, waiting, course.caller, lasting=placement.wait.ToTimedelta()
    )
    async with aclosing(news):
        return [each.lease async for each in news if each.HasField("lease")][-1]
