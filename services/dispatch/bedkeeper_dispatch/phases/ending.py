"""Freezes and thaws a job's bed, and ENDING: gives everything back."""

from contextlib import suppress

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.errors import Refused
from bedkeeper_dispatch.claimed_job import Course
from bedkeeper_dispatch.metrics import note_ending
from bedkeeper_dispatch.phases import gateway_lease, upgrading
from bedkeeper_dispatch.phases.waiting import plan_for
from bedkeeper_dispatch.rules.lifecycle import successor


async def match_freeze_to_doubt(course: Course) -> None:
    others, job, record = course.others, course.job, course.record
    has_doubt = job.HasField("doubt")
    if not record.freeze_reason or (has_doubt and job.frozen):
        return
    # Also before a thaw. The request id gives the same freeze again, and makes a stale replica's late one harmless.
    freeze = leases.FreezeKeysRequest(
        keys=record.pinned_keys, reason=record.freeze_reason, request_id=f"job {job.job_id}, freeze {record.freezes}"
    )
    freeze_id = (await others.leases.change(others.lease_api.FreezeKeys, freeze, course.caller)).freeze_id
    if has_doubt:
        await _release_own_lease(course)  # The pin and the freeze keep the bed, and an admin may need to take it.
        course.note(f"Froze {job.bed}.")
    else:
        why = f"{job.disposal.actor} disposed of job" if job.HasField("disposal") else "the gateway has settled job"
        thaw = leases.ThawKeysRequest(keys=record.pinned_keys, freeze_id=freeze_id, reason=f"{why} {job.job_id}")
        await others.leases.change(others.lease_api.ThawKeys, thaw, course.caller)
        record.freeze_reason = ""
        course.note(f"Thawed {job.bed}.")
    job.frozen = has_doubt
    await course.save()


async def end(course: Course) -> None:
    others, job = course.others, course.job
    await gateway_lease.release(course)
    await upgrading.withdraw_if_unsent(course)
    await others.leases.change(others.lease_api.UnpinKeys, leases.UnpinKeysRequest(pin_id=course.pin_id), course.caller)
    following = await _following(course)
    if not (following and following.job.lease_id):
        await _release_own_lease(course)
    job.state, job.next_job_id = api.JOB_STATE_ENDED, following.job.job_id if following else ""
    job.ended_at.FromDatetime(await others.store.now())
    await course.save(following=following)
    others.bells.work.set()
    note_ending(job)


async def _following(course: Course) -> Record | None:
    following = successor(course.record)
    if following and following.job.state == api.JOB_STATE_WAITING:
        if await course.missing_right():  # No other bed would help.
            return None
        try:
            await plan_for(course, following.placement)
        except Refused:  # No other bed matches, and this job's own reason is the one to give.
            return None
    return following


async def _release_own_lease(course: Course) -> None:
    if course.record.placement.owns_lease and course.job.lease_id:
        request = leases.ReleaseLeaseRequest(lease_id=course.job.lease_id)
        with suppress(Refused):
            await course.others.leases.change(course.others.lease_api.ReleaseLease, request, course.caller)
