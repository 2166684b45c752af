"""What can be done to a job now, by whom, and what that would end. The hub has the last word."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_JOBS, FEATURE_UPGRADES, ROLE_ADMIN, User
from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT, Lease
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.job_retries import require_retryable
from bedkeeper.contract.job_words import job_kind, job_status
from bedkeeper.contract.shares import is_for
from bedkeeper.errors import JobConflict

_UNSENT = (api.JOB_STATE_WAITING, api.JOB_STATE_PREPARING)
_OVER = (api.JOB_STATE_ENDING, api.JOB_STATE_ENDED)
_DISPOSABLE = (api.JOB_STATE_RECONCILING, api.JOB_STATE_RUNNING, api.JOB_STATE_STUCK)
_CHANGES = (api.JOB_KIND_UPGRADE, api.JOB_KIND_CHANGE)


def may_control(job: api.Job, user: User, lease: Lease | None) -> bool:
    """Whether they may cancel and resume it. `lease` is the job's, if it is known."""
    return user.role == ROLE_ADMIN or user.name in (job.owner, lease and lease.holder)


def why_no_cancel(job: api.Job) -> str:
    """Empty if a cancel would work."""
    if job.next_job_id:
        return f"The job has ended, and job {job.next_job_id[:8]} has taken its place."
    if job.state in _OVER:
        return f"The job is over. Its status is “{job_status(job)}”."
    if job.state == api.JOB_STATE_STUCK:
        return "The job's outcome is unknown, and only an admin can settle it."
    if job.cancelled_by:
        return f"{job.cancelled_by} has already asked to cancel the job."
    if job.state not in _UNSENT and job.order.kind != api.JOB_KIND_RUN:
        return f"This {job_kind(job)} job has begun, and is never interrupted."
    return ""


def why_no_resume(job: api.Job) -> str:
    if not job.HasField("doubt"):
        return _not_unknown(job)
    return "No further read can settle the job. An admin must dispose of it." if job.doubt.needs_admin else ""


def why_no_dispose(job: api.Job) -> str:
    if job.HasField("disposal"):
        return f"{job.disposal.actor} has already disposed of the job."
    return "" if job.HasField("doubt") and job.state in _DISPOSABLE else _not_unknown(job)


def never_ran(job: api.Job) -> bool:
    try:
        require_retryable(job)
    except JobConflict:
        return False
    return True


def why_no_retry(job: api.Job, user: User, lease: Lease | None) -> str:
    """Of a job that never ran."""
    if user.name != job.owner:
        return f"Only {job.owner} can retry it."
    needed = FEATURE_UPGRADES if job.order.kind in _CHANGES else FEATURE_JOBS
    if user.role != ROLE_ADMIN and (needed not in user.features or job.order.kind == api.JOB_KIND_CONFORMANCE):
        return "You no longer have the right to start such a job."
    # A job that took a lease for itself takes another. Such a lease belongs to no process.
    if lease is None or (lease.term == TERM_HEARTBEAT and not lease.HasField("process")):
        return ""
    if lease.HasField("ending") or not is_for(lease, user.name):
        return "You no longer have the lease that it was started under, so it cannot be retried. Submit it anew."
    return ""


def cancel_consequence(job: api.Job, viewer: str) -> str:
    if job.state == api.JOB_STATE_WAITING:
        return f"This withdraws {_named(job, viewer)}, which loses its place in the queue."
    if job.state == api.JOB_STATE_PREPARING:
        return f"This withdraws {_named(job, viewer)}, which is being prepared."
    return f"This stops {_named(job, viewer)} in mid-run. Its cases get no pass or fail."


def dispose_consequence(job: api.Job, viewer: str) -> str:
    words = f"This ends {_named(job, viewer)}, and its outcome stays unknown for good. "
    words += f"The job will no longer keep others off {job.bed}."
    return (
        words if job.state == api.JOB_STATE_STUCK else f"{words} Its runner may still be running, and is not stopped."
    )


def _named(job: api.Job, viewer: str) -> str:
    what = f"{job_kind(job)} job {job.job_id[:8]}" + (f" on {job.bed}" if job.bed else "")
    if job.acted_by:
        return f"the {what} of {person_words(job.owner, job.acted_by)}"
    return f"your {what}" if job.owner == viewer else f"{job.owner}'s {what}"


def _not_unknown(job: api.Job) -> str:
    return f"The job has no unknown to settle now. Its status is “{job_status(job)}”."
