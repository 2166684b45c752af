"""One bed."""

from contextlib import suppress
from datetime import timedelta
from itertools import islice

from starlette.responses import Response

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract import keys
from bedkeeper.contract.keys import fold
from bedkeeper.contract.lease_words import ending_words, labels_in_words
from bedkeeper.contract.usage import usage_of
from bedkeeper.errors import InvalidArgument, LeaseStateConflict, Unavailable
from bedkeeper_web.auth import UserRequest
from bedkeeper_web.forms import REASON, Action, Field
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.rendering import Page, page
from bedkeeper_web.timeline import timeline_of
from bedkeeper_web.topology import picture_of

PERIODS = {"1h": timedelta(hours=1), "24h": timedelta(hours=24), "7d": timedelta(days=7), "30d": timedelta(days=30)}
_MAX_JOBS, _MAX_LISTED = 200, 50


@unless_unchanged
def bed(user_request: UserRequest) -> Response:
    lab, period = user_request.lab, user_request["period"] if user_request["period"] in PERIODS else "24h"
    found = lab.bed(user_request["name"])
    name = found.facts.bed
    report, jobs = lab.leases.usage(PERIODS[period], bed=name), _jobs_on(user_request, name)
    shown = {
        "bed": found,
        "picture": picture_of(found.facts),
        "period": period,
        "periods": PERIODS,
        "report": report,
        "timeline": timeline_of(report, jobs or ()),
        "use": usage_of(report, [name]).beds[0],
        "past": _latest_leases(user_request, name, PERIODS[period]),
        "bed_jobs": jobs and jobs[:_MAX_LISTED],
        "waits": [each for each in user_request.waits if fold(each.acquire.booking.bed) == fold(name)],
    }
    return page("bed", user_request, shown)


def _latest_leases(user_request: UserRequest, bed: str, period: timedelta) -> list[Lease]:
    leases, prefix = user_request.lab.leases, keys.bed_prefix(bed)
    found = {lease.lease_id: lease for lease in leases.live(key_prefix=prefix)}
    for event in leases.history(key_prefix=prefix, within=period):
        if len(found) >= _MAX_LISTED:
            break
        if event.HasField("lease"):
            found.setdefault(event.lease.lease_id, event.lease)
    return sorted(found.values(), key=lambda lease: -lease.granted_at.ToMicroseconds())[:_MAX_LISTED]


def _jobs_on(user_request: UserRequest, bed: str) -> list[Job] | None:
    """None while dispatch is down, and in a lab that has none."""
    with suppress(Unavailable, InvalidArgument):
        return list(islice(user_request.lab.jobs.all(bed=bed), _MAX_JOBS))
    return None


def extend(user_request: UserRequest) -> None:
    duration = user_request["duration"] or None
    user_request.lab.extend(user_request["lease"], duration, request_id=user_request["request_id"])


def transfer(user_request: UserRequest) -> None:
    user_request.lab.leases.transfer(user_request["lease"], user_request["to"], request_id=user_request["request_id"])


def release(user_request: UserRequest) -> None:
    user_request.lab.release(user_request["lease"], request_id=user_request["request_id"])


def force_release(user_request: UserRequest) -> None:
    user_request.lab.leases.force_release(user_request["lease"], user_request["reason"])


def forced_out(user_request: UserRequest) -> str:
    lease = user_request.lab.leases.get(user_request["lease"])
    if lease.HasField("ending"):
        raise LeaseStateConflict(f"The lease of {lease.holder} has ended already: {ending_words(lease)}.")
    return f"This ends the lease of {lease.holder} on {labels_in_words(lease)}."


def freeze(user_request: UserRequest) -> None:
    user_request.lab.freeze(user_request["bed"], user_request["reason"], request_id=user_request["request_id"])


def thaw(user_request: UserRequest) -> None:
    user_request.lab.thaw(user_request["bed"], user_request["reason"], request_id=user_request["request_id"])


PAGES: dict[str, Page] = {"/bed": bed}
ACTIONS = (
    Action("extend", "Extend", extend, [Field("duration", "Extend by", "2h", size=6)]),
    Action("transfer", "Transfer", transfer, [Field("to", "Transfer to", "user", required=True)]),
    Action("release", "Release", release, tone="main"),
    Action("force-release", "Force release", force_release, [REASON], forced_out, "danger"),
    Action("freeze", "Freeze", freeze, [REASON], tone="danger"),
    Action("thaw", "Thaw", thaw, [REASON], tone="danger"),
)
