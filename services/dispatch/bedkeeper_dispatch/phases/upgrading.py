"""Keeps the inventory's record of a bed's build true through an upgrade, and judges the upgrade.

The build is unknown from before the change is sent until it is read again, or the change is known to have reached
nothing. So a crash at any step leaves it unknown, and never wrong.
"""

from contextlib import suppress

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_service_pb2 import RecordFindingsRequest
from bedkeeper_dispatch.claimed_job import Course, NotSent
from bedkeeper_dispatch.phases import gateway_lease, probing
from bedkeeper_dispatch.rules import lifecycle, verdicts
from bedkeeper_dispatch.rules.replies import Reply


async def announce(course: Course) -> None:
    await probing.record(course, RecordFindingsRequest(attempt=course.pin_id, changing=_seats(course)))


async def withdraw_if_unsent(course: Course) -> None:
    """At the end of any job, while it still has its pin."""
    job = course.job
    may_have_announced = job.order.kind == api.JOB_KIND_UPGRADE and course.record.HasField("gateway_lease")
    if may_have_announced and all(attempt.outcome in lifecycle.NEVER_RAN for attempt in job.attempts):
        await probing.record(course, RecordFindingsRequest(attempt=course.pin_id, unchanged=_seats(course)))


async def finish(course: Course, status: Reply, state: str) -> None:
    job, change = course.job, course.definition.change
    await announce(course)  # Again, since a manifest that was published meanwhile cannot have known how it would end.
    if state != "done" or not job.HasField("exit_code") or not change or job.exit_code not in change.settled_codes:
        course.doubt(
            "The change broke off, so nobody knows how it left the devices.", status.evidence, needs_admin=True
        )
    if job.doubt.needs_admin:
        course.conclude(api.OUTCOME_UNKNOWN, "Nothing is sent to the bed again.")
        return
    reported = f"reported a failure (exit code {job.exit_code})" if job.exit_code else "reported success"
    has_failed_cases = bool(change and change.has_cases and not verdicts.is_success(job.cases, job.exit_code))
    try:
        await gateway_lease.take(course)  # It may have run out while dispatch was down.
        builds = await probing.read_installed(course, is_applied=not (job.exit_code or has_failed_cases))
    except NotSent as unread:
        words = f"The change {reported}, but its build was not observed. {unread} Try `bedkeeper observe`."
        course.conclude(api.OUTCOME_ACCEPTED, words, unread.evidence)
        return
    with suppress(NotSent):  # The verdict rests on the builds alone.
        await probing.read_the_rest(course)
    carried = f"{job.bed} is observed to carry {job.order.build}."
    if wrong := " ".join(f"{each.device} {each.mismatch}." for each in builds if each.mismatch):
        words = f"The install {reported}, and {wrong}"
    elif has_failed_cases:
        words = f"Not all of the install's cases passed, although {carried}"
    elif job.exit_code:
        words = f"The change {reported}, although {carried} See `bedkeeper job logs {job.job_id}`."
    else:
        words, job.succeeded = carried, True
    course.conclude(api.OUTCOME_ACCEPTED, words, builds[0].evidence)


def _seats(course: Course) -> list[str]:
    return [seat.device for seat in course.definition.seats]
