"""The colour that goes with a job's status."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.job_words import ran_before_certification

_ENDINGS = {api.OUTCOME_CANCELLED: "cancelled", api.OUTCOME_UNKNOWN: "unknown"}


def job_tone(job: api.Job) -> str:
    """A class in the style sheet."""
    if job.HasField("doubt"):
        return "unknown"
    if job.state != api.JOB_STATE_ENDED:
        return "held"
    if job.succeeded:
        return "pass"
    if job.outcome == api.OUTCOME_ACCEPTED and ran_before_certification(job):
        return "no_verdict"
    return "cancelled" if job.next_job_id else _ENDINGS.get(job.outcome, "fail")
