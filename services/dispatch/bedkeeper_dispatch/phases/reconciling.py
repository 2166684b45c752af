"""RECONCILING: asks the gateway what became of a request. It only ever reads."""

from datetime import UTC, timedelta

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_dispatch.claimed_job import MAX_TRIES, ClaimedJob, FailureStreak
from bedkeeper_dispatch.phases.sending import apply_conclusion
from bedkeeper_dispatch.rules.outcomes import Conclusion, after_query


async def reconcile(claimed: ClaimedJob) -> None:
    attempt, definition = claimed.job.attempts[-1], claimed.definition
    reply = await claimed.call(definition.request, request_id=attempt.request_id)
    if reply.is_ok:
        claimed.failures = FailureStreak()
        conclusion = after_query(reply, attempt, definition, claimed.certified_for(reply))
        if conclusion is None and await _is_overdue(claimed, attempt):
            conclusion = Conclusion(
                api.OUTCOME_UNKNOWN, "Long after the deadline, the gateway still has no final word."
            )
    else:
        claimed.failures.add()
        unread = Conclusion(api.OUTCOME_UNKNOWN, f"The gateway's journal cannot be read. {reply.error}")
        conclusion = unread if claimed.failures.count >= MAX_TRIES else None
    if conclusion:
        apply_conclusion(claimed, conclusion, reply.evidence)
        await claimed.save()
    if claimed.job.state != api.JOB_STATE_RECONCILING:
        claimed.failures = FailureStreak()
    elif claimed.job.HasField("doubt"):
        claimed.back_off()
    else:
        claimed.postpone(1 + 2 * claimed.failures.count)


async def _is_overdue(claimed: ClaimedJob, attempt: api.Attempt) -> bool:
    """Uses the database's clock, in case the gateway's has stopped."""
    allowed = claimed.definition.deadline + timedelta(milliseconds=claimed.definition.clock_skew_ms)
    return (
        await claimed.deps.store.now()
        > attempt.committed_at.ToDatetime(UTC) + allowed + claimed.deps.timing.unknown_after
    )
