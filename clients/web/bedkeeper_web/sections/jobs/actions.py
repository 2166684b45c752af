"""Cancel, Resume, Retry and Dispose. Each reads the job again, so a stale page does nothing but what it said."""

from collections.abc import Callable

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.errors import JobConflict, NotAvailableToYou
from bedkeeper_web.forms import REASON, Action, Field
from bedkeeper_web.sections.jobs import offers
from bedkeeper_web.user_request import UserRequest


def _job(user_request: UserRequest, why_not: Callable[[Job], str]) -> Job:
    job = user_request.lab.jobs.get(user_request["job"])
    if obstacle := why_not(job):
        raise JobConflict(obstacle, job_id=job.job_id)
    return job


def _cancel_consequence(user_request: UserRequest) -> str:
    job, me = _job(user_request, offers.why_no_cancel), user_request.me
    if not (
        offers.may_control(job, me, None) or offers.may_control(job, me, user_request.lab.leases.get(job.lease_id))
    ):
        raise NotAvailableToYou("Only a job's owner, the holder of its lease and admins cancel it.")
    return offers.cancel_consequence(job, me.name)


def _cancel(user_request: UserRequest) -> None:
    user_request.lab.jobs.cancel(user_request["job"])


def _resume(user_request: UserRequest) -> None:
    user_request.lab.jobs.resume(_job(user_request, offers.why_no_resume))


def _retry(user_request: UserRequest) -> None:
    user_request.lab.jobs.retry(user_request["job"], request_id=user_request["request_id"])


def _dispose_consequence(user_request: UserRequest) -> str:
    if not user_request.is_admin:
        raise NotAvailableToYou("Only an admin disposes of a job.")
    return offers.dispose_consequence(_job(user_request, offers.why_no_dispose), user_request.me.name)


def _dispose(user_request: UserRequest) -> None:
    job, reason, force = user_request["job"], user_request["reason"], bool(user_request["force"])
    user_request.lab.jobs.dispose(job, reason, force=force, request_id=user_request["request_id"])


_FORCE = Field("force", "Although its runner may live", kind="checkbox", flag="--force")
CANCEL = Action("cancel-job", "Cancel job", _cancel, consequence=_cancel_consequence, tone="danger")
RESUME = Action("resume-job", "Resume", _resume, tone="main")
RETRY = Action("retry-job", "Retry", _retry, tone="main")
DISPOSE = Action("dispose", "Dispose", _dispose, [REASON, _FORCE], consequence=_dispose_consequence, tone="danger")
