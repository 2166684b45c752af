"""NoticeSourceService, and the outbox that it reads."""

from bedkeeper.api.dispatch.v1 import notice_source_service_pb2 as api
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_ENDED, OUTCOME_UNKNOWN, Job, Order
from bedkeeper.contract.timestamps import time_of, to_timestamp
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_common.database import Connection, Database

_ADD = "INSERT INTO dispatch.unnoticed_outcomes (outcome_id, job) VALUES ($1, $2) ON CONFLICT DO NOTHING"
_DELETE = "DELETE FROM dispatch.unnoticed_outcomes WHERE outcome_id = ANY ($1)"
_OLDEST = "SELECT outcome_id, job FROM dispatch.unnoticed_outcomes ORDER BY serial LIMIT 200"
_LONGEST_REASON = 1000


def summary_of(job: Job) -> Job:
    """What a notice says of it, with the fields that tell one ending from another."""
    return Job(
        job_id=job.job_id,
        order=Order(kind=job.order.kind),
        owner=job.owner,
        bed=job.bed,
        ended_at=to_timestamp(time_of(job, "ended_at")),
        state=job.state,
        outcome=job.outcome,
        reason=job.reason[:_LONGEST_REASON],
        succeeded=job.succeeded,
        exit_code=job.exit_code if job.HasField("exit_code") else None,
        uncertified=job.uncertified,
        shows=job.shows,
        next_job_id=job.next_job_id,
    )


async def add_outcome(connection: Connection, job: Job) -> None:
    """Call it in the transaction that saves the job. A retry would overwrite the outcome in the job itself."""
    if job.state == JOB_STATE_ENDED:
        outcome_id = f"{job.job_id} ended {job.ended_at.ToMicroseconds()}"
    elif job.outcome == OUTCOME_UNKNOWN and not job.HasField("disposal"):
        outcome_id = f"{job.job_id} unknown {len(job.attempts)}"
    else:
        return
    await connection.execute(_ADD, outcome_id, summary_of(job).SerializeToString())


class NoticeSource:
    def __init__(self, database: Database) -> None:
        self._database = database

    @allow(services=(Service.ORCHESTRATOR,), is_routine=True)
    async def ReadJobOutcomes(self, request: api.ReadJobOutcomesRequest, _: Caller) -> api.ReadJobOutcomesResponse:
        async with self._database.writing() as connection:
            if request.acknowledged:
                await connection.execute(_DELETE, list(request.acknowledged))
            rows = await connection.fetch(_OLDEST)
        return api.ReadJobOutcomesResponse(
            outcomes=[api.JobOutcome(outcome_id=outcome_id, job=Job.FromString(job)) for outcome_id, job in rows]
        )
