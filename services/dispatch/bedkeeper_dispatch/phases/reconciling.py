"""RECONCILING: asks the gateway what became of a request. It only ever reads."""

from datetime import UTC, timedelta

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_dispatch.claimed_job import TRIES, Course, Streak
from bedkeeper_dispatch.phases.sending import adopt
from bedkeeper_dispatch.rules.outcomes import Conclusion, after_query


async def reconcile(course: Course) -> None:
    attempt, definition = course.job.attempts[-1], course.definition
    reply = await course.call(definition.request, request_id=attempt.request_id)
    if reply.is_ok:
        course.failures = Streak()
        conclusion = after_query(reply, attempt, definition, course.certified_for(reply))
        if conclusion is None and await _is_overdue(course, attempt):
            conclusion = Conclusion(
                api.OUTCOME_UNKNOWN, "Long after the deadline, the gateway still has no final word."
            )
    else:
        course.failures.add()
        unread = Conclusion(api.OUTCOME_UNKNOWN, f"The gateway's journal cannot be read. {reply.trouble}")
        conclusion = unread if course.failures.count >= TRIES else None
    if conclusion:
        adopt(course, conclusion, reply.evidence)
        await course.save()
    if course.job.state != api.JOB_STATE_RECONCILING:
        course.failures = Streak()
    elif course.job.HasField("doubt"):
        course.back_off()
    else:
        course.postpone(1 + 2 * course.failures.count)


async def _is_overdue(course: Course, attempt: api.Attempt) -> bool:
    """By this side's clock, in case the gateway's stands still."""
    allowed = course.definition.deadline + timedelta(milliseconds=course.definition.clock_skew_ms)
    return (
        await course.others.store.now() > attempt.committed_at.ToDatetime(UTC) + allowed + course.others.pace.patience
    )
