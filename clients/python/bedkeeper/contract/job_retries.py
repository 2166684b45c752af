"""Which jobs may be tried again."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import word_for
from bedkeeper.errors import JobConflict

NEVER_RAN = (api.OUTCOME_NOT_SENT, api.OUTCOME_TARGET_REJECTED, api.OUTCOME_PROVEN_NOT_EXECUTED)


def require_retryable(job: api.Job) -> None:
    if job.next_job_id:
        raise JobConflict(f"Job {job.next_job_id} has taken this one's place.", job_id=job.next_job_id)
    outcomes = [job.outcome, *(attempt.outcome for attempt in job.attempts)]
    if job.state != api.JOB_STATE_ENDED and job.outcome != api.OUTCOME_UNKNOWN:
        raise JobConflict("The job has not ended. Wait for its outcome.", job_id=job.job_id)
    if (other := next((each for each in outcomes if each not in NEVER_RAN), None)) is not None:
        raise JobConflict(
            f"Its outcome is {word_for(api.Outcome, other)}, and only a job that cannot have run is tried again. "
            "Once it has ended, a new submit with --rerun runs it anew.",
            job_id=job.job_id,
        )
