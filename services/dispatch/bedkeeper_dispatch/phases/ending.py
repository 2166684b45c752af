"""ENDING: releases all that a job holds. Also keeps the bed frozen for as long as the job's outcome is unknown."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.inventory.v1.bed_service_pb2 import PlanBookingRequest
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.errors import Refused
from bedkeeper_dispatch.claimed_job import ClaimedJob
from bedkeeper_dispatch.metrics import count_ended_job
from bedkeeper_dispatch.phases import gateway_lease, upgrading
from bedkeeper_dispatch.phases.waiting import release_own_lease
from bedkeeper_dispatch.rules.lifecycle import has_failed, successor

_UNKNOWN_IS_NOT_KEPT = "The job's outcome was unknown, so its lease was released."


async def match_freeze_to_doubt(claimed: ClaimedJob) -> None:
    deps, job, record = claimed.deps, claimed.job, claimed.record
    has_doubt = job.HasField("doubt")
    if not record.freeze_reason or (has_doubt and job.frozen):
        return
    # A thaw needs the freeze's id, so ask for the freeze either way. The request id makes a repeat harmless.
    freeze = leases.FreezeKeysRequest(
        keys=record.pinned_keys, reason=record.freeze_reason, request_id=f"job {job.job_id}, freeze {record.freezes}"
    )
    freeze_id = (await deps.leases.change(deps.lease_api.FreezeKeys, freeze, claimed.caller)).freeze_id
    if has_doubt:
        await release_own_lease(claimed)  # The pin and the freeze keep the bed, and an admin may need to take it.
        claimed.add_step(f"Froze {job.bed}.")
        if job.order.HasField("keep_on_failure"):
            job.not_kept_reason = _UNKNOWN_IS_NOT_KEPT
    else:
        why = f"{job.disposal.actor} disposed of job" if job.HasField("disposal") else "the gateway has settled job"
        thaw = leases.ThawKeysRequest(keys=record.pinned_keys, freeze_id=freeze_id, reason=f"{why} {job.job_id}")
        await deps.leases.change(deps.lease_api.ThawKeys, thaw, claimed.caller)
        record.freeze_reason = ""
        claimed.add_step(f"Thawed {job.bed}.")
    job.frozen = has_doubt
    await claimed.save()


async def end(claimed: ClaimedJob) -> None:
    deps, job = claimed.deps, claimed.job
    await gateway_lease.release(claimed)
    await upgrading.restore_build_if_unsent(claimed)
    await deps.leases.change(deps.lease_api.UnpinKeys, leases.UnpinKeysRequest(pin_id=claimed.pin_id), claimed.caller)
    next_job = await _next_job(claimed)
    if not (next_job and next_job.job.lease_id) and not await _keep_if_failed(claimed):
        await release_own_lease(claimed)
    job.state, job.next_job_id = api.JOB_STATE_ENDED, next_job.job.job_id if next_job else ""
    job.ended_at.FromDatetime(await deps.store.now())
    await claimed.save(next_job=next_job)
    deps.wakeups.claimable.set()
    count_ended_job(job)


async def _keep_if_failed(claimed: ClaimedJob) -> bool:
    """Whether the job's lease has become its owner's booking. If that was wanted and cannot be, the job says why."""
    deps, job = claimed.deps, claimed.job
    if not job.order.HasField("keep_on_failure"):
        return False
    if not has_failed(job):
        job.not_kept_reason = _UNKNOWN_IS_NOT_KEPT if job.outcome == api.OUTCOME_UNKNOWN and job.lease_id else ""
        return False
    job.not_kept_reason = job.not_kept_reason or await claimed.missing_right()
    if job.not_kept_reason:
        return False
    # With a request id, a repeat after a crash gets the first answer, whatever the owner has done with the booking.
    keep = leases.KeepLeaseRequest(
        lease_id=job.lease_id, duration=job.order.keep_on_failure, request_id=f"{claimed.pin_id}, keep"
    )
    try:
        kept = (await deps.leases.change(deps.lease_api.KeepLease, keep, claimed.caller)).lease
    except Refused as refusal:
        job.not_kept_reason = refusal.message
        return False
    job.kept_until.CopyFrom(kept.expires_at)
    claimed.add_step(f"Kept {job.bed} as a booking of {job.owner}.")
    return True


async def _next_job(claimed: ClaimedJob) -> Record | None:
    next_job = successor(claimed.record)
    if next_job and next_job.job.state == api.JOB_STATE_WAITING:
        if await claimed.missing_right():  # No other bed would help.
            return None
        deps, request = claimed.deps, PlanBookingRequest(booking=next_job.placement.need, most_alternatives=1)
        request.booking.teams[:] = claimed.caller.user.teams
        try:
            await deps.inventory.read(deps.bed_api.PlanBooking, request, claimed.caller)
        except Refused:  # No other bed matches, and this job's own reason is the one to give.
            return None
    return next_job
