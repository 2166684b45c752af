"""Taking a bed out of use, and putting it back."""

from datetime import timedelta

from bedkeeper.api.leases.v1.lease_pb2 import HAND_OVER_POLICY_PREEMPT, PURPOSE_MAINTENANCE
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.errors import DeviceUnavailable, LeaseUnavailable, NotAvailableToYou
from bedkeeper_web.booking import queue_once
from bedkeeper_web.forms import REASON, Action, Field, OutOfDate
from bedkeeper_web.sections.bed.holdings import holder_of
from bedkeeper_web.sections.bed.marks import freezes_on, pins_on
from bedkeeper_web.sections.bed.offers import needs_override
from bedkeeper_web.sections.bed.safety import keys_for_maintenance
from bedkeeper_web.sections.bed.stakes import interrupting, work_under
from bedkeeper_web.sections.bed.view import BedView, view_for
from bedkeeper_web.user_request import UserRequest

_USUAL_WAIT = "1h"


def request_maintenance(user_request: UserRequest) -> None:
    _ask_for_bed(user_request)


def preempted(user_request: UserRequest) -> str:
    return _forced_out(view_for(user_request, user_request["bed"]))


def override(user_request: UserRequest) -> None:
    _ask_for_bed(user_request, user_request["reason"])


def overridden(user_request: UserRequest) -> str:
    view = view_for(user_request, user_request["bed"])
    if not needs_override(view):
        raise OutOfDate(f"{view.name} is no longer frozen or pinned. Use “Request maintenance”.")
    states = view.states_of(keys_for_maintenance(view))
    marks = " ".join(f"{each.words.rstrip('.')}." for each in (*freezes_on(view, states), *pins_on(view, states)))
    jobs = "".join(f" The job {job.job_id[:8]} of {job.owner} will give no verdicts." for job in view.found.jobs)
    taken = f"This takes {view.name} in spite of what holds it, and of any reservation."
    return f"{taken} {marks}{jobs} {_forced_out(view)}".strip()


def freeze(user_request: UserRequest) -> None:
    user_request.lab.freeze(user_request["bed"], user_request["reason"], request_id=user_request["request_id"])


def frozen_out(user_request: UserRequest) -> str:
    view = view_for(user_request, user_request["bed"])
    every = [key for device in view.devices for key in device.keys]
    frozen = {key for key in every if key.startswith(keys.BED)} or set(every)
    return " ".join(
        f"{holder_of(lease)} keeps the lease on {labels_in_words(lease)}, but can no longer use it."
        f"{interrupting(work_under(user_request, lease))} Tell them, in case they are working on it by hand."
        for lease in view.found.leases
        if frozen.intersection(lease.keys) and not lease.warning
    )


def thaw(user_request: UserRequest) -> None:
    """Only the freeze that the user saw. One that came since may be for a worse fault."""
    view, freeze_id = view_for(user_request, user_request["bed"]), user_request["freeze"]
    marks = {each.id: each for each in freezes_on(view, view.states)}
    if freeze_id not in marks:
        now = "".join(f" {each.words.rstrip('.')}." for each in marks.values()) or f" {view.name} is not frozen."
        raise OutOfDate(f"That freeze has been lifted already.{now}")
    if marks[freeze_id].action != "thaw":
        raise NotAvailableToYou(f"That freeze cannot be lifted from here. {marks[freeze_id].advice}")
    frozen = [each.key for each in view.states if any(freeze.freeze_id == freeze_id for freeze in each.freezes)]
    request_id = user_request["request_id"]
    user_request.lab.leases.thaw(frozen, user_request["reason"], freeze_id=freeze_id, request_id=request_id)


def reopen(user_request: UserRequest) -> None:
    if not user_request.lab.reopen(user_request["bed"], reason=user_request["reason"]):
        raise OutOfDate("The lab has been reopened already.")


def check(user_request: UserRequest) -> None:
    """A maintainer's check ends a report, so it must be the report that they have read."""
    view = view_for(user_request, user_request["bed"])
    health = view.found.status.health
    if view.may_maintain and health.needs_maintainer and health.reason.split() != user_request["fault"].split():
        raise OutOfDate(f"{view.name} has a fault that your page did not show: {health.reason}")
    found = user_request.lab.check(view.name, wait=timedelta(), request_id=user_request["request_id"])
    # An agent remembers that a check is due, and the page says so. A gateway that runs alone does not.
    if found.problem:
        raise DeviceUnavailable(f"The check of {view.name} did not finish. {found.problem}")
    if found.progress == api.CHECK_PROGRESS_IN_USE and not found.status.health.agent:
        raise LeaseUnavailable(f"{view.name} is in use, so it was not checked.")


def report(user_request: UserRequest) -> None:
    user_request.lab.report(user_request["bed"], user_request["reason"], request_id=user_request["request_id"])


def _forced_out(view: BedView) -> str:
    wanted = keys_for_maintenance(view)
    leases = [each for each in view.found.leases if wanted.intersection(each.keys)]
    return " ".join(
        f"The lease of {holder_of(each)} on {labels_in_words(each)} is forced out unless it yields in time. "
        "A job that is running finishes first."
        for each in leases
        if each.policy == HAND_OVER_POLICY_PREEMPT and each.purpose != PURPOSE_MAINTENANCE
    )


def _ask_for_bed(user_request: UserRequest, override: str = "") -> None:
    wait, note = user_request["wait"] or _USUAL_WAIT, user_request["note"] or override
    queue_once(user_request, user_request["bed"], maintenance=True, override=override, wait=wait, note=note)


_REQUEST = (
    Field("duration", "For", "2h", size=5, flag="--for"),
    Field("wait", "Wait up to", _USUAL_WAIT, size=7, flag="--wait"),
)
_NOTE = Field("note", "Note", size=20, flag="--note")
ACTIONS = (
    Action("request-maintenance", "Request maintenance", request_maintenance, [*_REQUEST, _NOTE], preempted),
    Action("override", "Override", override, [*_REQUEST, REASON], overridden, "danger"),
    Action("freeze", "Freeze", freeze, [REASON], frozen_out, "danger"),
    Action("thaw", "Thaw", thaw, [REASON], tone="main"),
    Action("reopen-bed", "Reopen", reopen, [REASON], tone="main"),
    Action("check", "Check now", check),
    Action("report", "Report as broken", report, [Field("reason", "What is wrong", required=True, size=28)]),
)
