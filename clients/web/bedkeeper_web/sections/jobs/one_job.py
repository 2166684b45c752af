"""One job's page."""

from datetime import UTC
from functools import partial

from starlette.responses import Response

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as rpc
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.job_words import bed_and_disposal_words, caveats
from bedkeeper.errors import NotFound
from bedkeeper_web.numbered_pages import numbered_page
from bedkeeper_web.page_parts import read_part
from bedkeeper_web.rendering import page
from bedkeeper_web.sections.jobs import offers
from bedkeeper_web.sections.jobs.cases import failures_first, verdict_counts
from bedkeeper_web.sentences import clock
from bedkeeper_web.user_request import UserRequest

_CASES_ON_A_PAGE, _FILES_ON_A_PAGE = 25, 25


def job(user_request: UserRequest) -> Response:
    try:
        found = user_request.lab.jobs.get(user_request["id"])
    except NotFound as error:
        raise NotFound("There is no job with this id.") from error
    files = _files(user_request, found) if found.order.kind == api.JOB_KIND_RUN and found.attempts else None
    # A job that never ran may be retried, and files are copied after the end.
    may_change = offers.never_ran(found) or (files is not None and files.state < rpc.FILES_STATE_READY)
    shown = {
        "job": found,
        "is_live": found.state != api.JOB_STATE_ENDED or may_change,
        "notes": list(bed_and_disposal_words(found, lambda at: clock(at.ToDatetime(UTC), user_request.zone))),
        "caveats": list(caveats(found)),
        "counts": verdict_counts(found.cases),
        "cases": numbered_page(
            failures_first(found.cases, user_request["find"]), user_request["page"], _CASES_ON_A_PAGE
        ),
        "files": files,
        "rpc": rpc,
    }
    return page("job", user_request, shown | _offers(user_request, found))


def _files(user_request: UserRequest, job: api.Job) -> rpc.ListJobFilesResponse:
    """With no state if the hub could not be asked."""
    jobs, token, wanted = user_request.lab.jobs, user_request["files"], user_request["path"]
    # The cases' logs would bury the rest, and each is a click from its case.
    case_logs = bool(wanted) or not job.cases
    ask = partial(jobs.page_of_files, job, _FILES_ON_A_PAGE, token, containing=wanted, case_logs=case_logs)
    problems: dict[str, str] = {}
    if (files := read_part(problems, "files", ask)) is None:
        return rpc.ListJobFilesResponse(problem=f"The files cannot be listed. {problems['files']}")
    return files


def _lease_of(user_request: UserRequest, job: api.Job) -> Lease | None:
    try:
        return user_request.lab.leases.get(job.lease_id)
    except NotFound:  # Pruned. Only the hub can still tell whether a retry needs it.
        return None


def _offers(user_request: UserRequest, job: api.Job) -> dict[str, object]:
    me, lease, problem, never_ran = user_request.me, None, "", offers.never_ran(job)
    is_colleagues = job.state != api.JOB_STATE_ENDED and not offers.may_control(job, me, None)
    if job.lease_id and (is_colleagues or (never_ran and job.owner == me.name)):
        problems: dict[str, str] = {}
        lease = read_part(problems, "lease", lambda: _lease_of(user_request, job))
        if problems:
            problem = f"The job's lease cannot be read, so the board cannot tell what you may do. {problems['lease']}"
    may_control = offers.may_control(job, me, lease)
    why_no_retry = offers.why_no_retry(job, me, lease) if never_ran else ""
    return {
        "never_ran": never_ran,
        "may_cancel": may_control and not offers.why_no_cancel(job),
        "may_resume": may_control and not offers.why_no_resume(job),
        "may_retry": never_ran and not why_no_retry and not problem,
        "may_dispose": user_request.is_admin and not offers.why_no_dispose(job),
        "why_no_retry": why_no_retry,
        "lease_problem": problem,
    }
