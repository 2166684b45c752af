"""Keeps the inventory's record of a bed's build true through an upgrade or another change, and judges the change.

The build is unknown from before the change is sent until it is read again, or the change is known to have reached
nothing. So a crash at any step leaves it unknown, and never wrong.
"""

from contextlib import suppress

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_service_pb2 import RecordFindingsRequest
from bedkeeper.contract.job_retries import NEVER_RAN
from bedkeeper_definitions.model import JOB_BUILD
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.phases import gateway_lease, probing
from bedkeeper_dispatch.rules import lifecycle, verdicts
from bedkeeper_dispatch.rules.replies import Reply

_MAX_PROBLEM = 1500


async def mark_build_unknown(claimed: ClaimedJob) -> None:
    await probing.record(claimed, RecordFindingsRequest(attempt=claimed.pin_id, changing=_seats(claimed)))


async def restore_build_if_unsent(claimed: ClaimedJob) -> None:
    """Undoes `mark_build_unknown` if the change never ran. Call it while the job still has its pin."""
    job = claimed.job
    may_have_marked = job.order.kind in lifecycle.CHANGES and claimed.record.HasField("gateway_lease")
    may_have_run = job.outcome == api.OUTCOME_UNKNOWN or any(a.outcome not in NEVER_RAN for a in job.attempts)
    if may_have_marked and not may_have_run:
        await probing.record(claimed, RecordFindingsRequest(attempt=claimed.pin_id, unchanged=_seats(claimed)))


async def finish(claimed: ClaimedJob, status: Reply, state: str) -> None:
    job, change = claimed.job, claimed.definition.change
    await mark_build_unknown(claimed)  # Again, in case a manifest published meanwhile has set a build.
    problem = (status.text(claimed.definition.status.problem) or "")[:_MAX_PROBLEM]
    if state != "done" or not job.HasField("exit_code") or not change or job.exit_code not in change.settled_codes:
        broke_off = f"The change broke off, so nobody knows how it left the devices. {problem}".strip()
        claimed.mark_unknown(broke_off, status.evidence, needs_admin=True)
    if job.doubt.needs_admin:
        claimed.conclude(api.OUTCOME_UNKNOWN, "Nothing is sent to the bed again.")
        return
    reported = f"reported a failure (exit code {job.exit_code})" if job.exit_code else "reported success"
    has_failed_cases = bool(change and change.has_cases and not verdicts.is_success(job.cases, job.exit_code))
    try:
        await gateway_lease.take(claimed)  # It may have run out while dispatch was down.
        builds = await probing.read_installed(claimed, is_applied=not (job.exit_code or has_failed_cases))
    except NotSent as unread:
        reason = f"The change {reported}, but its build was not observed. {unread} Try `bedkeeper observe`."
        if problem:
            reason = f"{problem.rstrip('.')}. The build of {job.bed} is unknown until it has been read again."
        claimed.conclude(api.OUTCOME_ACCEPTED, reason, unread.evidence)
        return
    with suppress(NotSent):  # The verdict rests on the builds alone.
        await probing.read_the_rest(claimed)
    carried = f"{job.bed} is observed to carry {job.order.build}."
    wrong = " ".join(f"{each.device} {each.mismatch}." for each in builds if each.mismatch)
    if job.order.kind == api.JOB_KIND_CHANGE:
        disturbance = await claimed.disturbance()
        reason = f"The change {job.order.change} {reported}. {problem or disturbance}".strip()
        job.succeeded = not (job.exit_code or disturbance)
    elif problem:
        reason = f"The change {reported}. {problem.rstrip('.')}. {wrong or carried}"
    elif wrong:
        reason = f"The install {reported}, and {wrong}"
    elif has_failed_cases:
        reason = f"Not all of the install's cases passed, although {carried}"
    elif job.exit_code:
        reason = f"The change {reported}, although {carried} See `bedkeeper job logs {job.job_id}`."
    else:
        reason, job.succeeded = carried, True
    claimed.conclude(api.OUTCOME_ACCEPTED, reason, builds[0].evidence if builds else status.evidence)


def _seats(claimed: ClaimedJob) -> list[str]:
    """A change that installs nothing casts no doubt on a build that could never be read again."""
    definition, is_upgrade = claimed.definition, claimed.job.order.kind == api.JOB_KIND_UPGRADE
    return [
        seat.device
        for seat in definition.seats
        if is_upgrade or any(probe.expect == JOB_BUILD for probe in definition.probes_of(seat).values())
    ]
