"""A bed's page, and the pages of its history."""

from datetime import timedelta
from functools import partial
from itertools import islice

from starlette.responses import Response

from bedkeeper import Client
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract import keys
from bedkeeper.contract.usage import usage_of
from bedkeeper.errors import InvalidArgument
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.needs import typed_need
from bedkeeper_web.page_parts import read_part
from bedkeeper_web.rendering import page
from bedkeeper_web.sections.bed import marks
from bedkeeper_web.sections.bed.access import access_to
from bedkeeper_web.sections.bed.holdings import holdings_of
from bedkeeper_web.sections.bed.offers import offers_of
from bedkeeper_web.sections.bed.safety import safety_of
from bedkeeper_web.sections.bed.view import BedView
from bedkeeper_web.timeline import timeline_of
from bedkeeper_web.topology import picture_of
from bedkeeper_web.user_request import UserRequest

_PERIODS = {"1h": timedelta(hours=1), "24h": timedelta(hours=24), "7d": timedelta(days=7), "30d": timedelta(days=30)}
_EVENTS_PER_PAGE, _EVENTS_SHOWN = 50, 8
_RESERVATIONS_READ, _RESERVATIONS_SHOWN = 100, 5
_JOBS_DRAWN, _JOBS_SHOWN = 100, 5


@unless_unchanged
def bed(user_request: UserRequest) -> Response:
    lab, period = user_request.lab, user_request["period"] if user_request["period"] in _PERIODS else "24h"
    user_request.require_beds_feature()
    found = lab.bed(user_request["name"])
    name, problems = found.facts.bed, dict[str, str]()
    read = partial(read_part, problems)
    booked = read("yielded", lambda: list(lab.leases.live(beds=[name]))) or []
    ahead = read("reservations", lambda: list(islice(lab.reservations.all(found.facts), _RESERVATIONS_READ))) or []
    view = BedView(found, user_request.me, user_request.zone, booked, user_request.waits, ahead)
    need = typed_need(user_request)
    present = {
        "view": view,
        "safety": safety_of(view, partial(_fence_failure, lab)),
        "holdings": holdings_of(view),
        "marks": marks.marks_of(view),
        "unknown_jobs": marks.unknown_jobs(view),
        "give_up": marks.command_to_give_up(view),
        "offers": offers_of(view, for_some_devices="devices" in need),
        "need": need,
        "is_check_due": any(each.condition.is_check_due for each in view.states),
        "access": access_to(view),
        "picture": picture_of(found.facts),
    }
    report = read("usage", lambda: lab.leases.usage(_PERIODS[period], bed=name))
    jobs = read("jobs", lambda: list(islice(lab.jobs.all(bed=name), _JOBS_DRAWN))) or []
    over_time = {
        "reservations": ahead[:_RESERVATIONS_SHOWN],
        "has_more_reservations": len(ahead) > _RESERVATIONS_SHOWN,
        "period": period,
        "periods": _PERIODS,
        "report": report,
        "timeline": report and timeline_of(report, jobs),
        "use": report and usage_of(report, [name]).beds[0],
        "latest_jobs": jobs[:_JOBS_SHOWN],
        "jobs_drawn": len(jobs) if len(jobs) == _JOBS_DRAWN else 0,
        "history": read("history", lambda: lab.leases.page_of_history(_EVENTS_SHOWN, key_prefix=keys.bed_prefix(name))),
    }
    return page("bed", user_request, present | over_time | {"problems": problems})


@unless_unchanged
def history(user_request: UserRequest) -> Response:
    """It needs no manifest, so a bed that has been dropped keeps its history."""
    user_request.require_beds_feature()
    if not (name := user_request["bed"]):
        raise InvalidArgument("The address names no bed.")
    found = user_request.lab.leases.page_of_history(
        _EVENTS_PER_PAGE, user_request["page"], key_prefix=keys.bed_prefix(name)
    )
    return page("history", user_request, {"name": name, "history": found})


def _fence_failure(lab: Client, lease: Lease) -> str:
    """The lease service has the last word. It also knows of the lease's other beds."""
    problems: dict[str, str] = {}
    read_part(problems, "fence", lambda: lab.leases.check_fence(lease))
    return f"The lab does not confirm your lease. {problems['fence']}" if problems else ""
