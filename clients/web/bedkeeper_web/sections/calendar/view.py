"""The calendar's page: a row for each bed."""

from datetime import UTC, datetime

from starlette.responses import Response

from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsResponse
from bedkeeper.errors import InvalidArgument, LimitExceeded, NoMatchingBed
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.needs import need_in, typed_need
from bedkeeper_web.rendering import link, page
from bedkeeper_web.sections.calendar.periods import period_of
from bedkeeper_web.sections.calendar.rows import row_of
from bedkeeper_web.user_request import UserRequest

_BEDS_PER_PAGE = 15


@unless_unchanged
def calendar(user_request: UserRequest) -> Response:
    user_request.require_beds_feature()
    now, zone = datetime.now(UTC), user_request.zone
    period = period_of(user_request["day"], user_request["view"], zone, now)
    listing, refusal = _beds(user_request)
    names = [match.bed for match in listing.beds]
    schedules = user_request.lab.reservations.schedules(names, period.start, period.end) if names else []
    rows = [
        row_of(schedule, match.health, period, user_request.me.name, now)
        for schedule, match in zip(schedules, listing.beds, strict=True)
    ]
    filters = {name: user_request[name] for name in ("bed", "name") if user_request[name]} | typed_need(user_request)

    def address(**changes: object) -> str:
        query = filters | {name: user_request[name] for name in ("view", "day", "page")} | changes
        return link("/calendar", **{name: str(value) for name, value in query.items() if value})

    today, refusals = now.astimezone(zone).date(), {row.refusal for row in rows}
    latest_start = schedules[0].latest_start.ToDatetime(UTC) if schedules else None
    shown = {
        "period": period,
        "rows": rows,
        "listing": listing,
        "refusal": refusal,
        # Such as the limit on a user's reservations, which is said once.
        "common_refusal": refusals.pop() if len(refusals) == 1 else "",
        "filters": filters,
        "address": address,
        "earlier": period.first_day > today and address(day=max(period.moved(-1), today)),
        "later": address(day=period.moved(1)),
        "latest_start": latest_start if latest_start and latest_start < period.end else None,
    }
    return page("calendar", user_request, shown)


def _beds(user_request: UserRequest) -> tuple[ListBedsResponse, str]:
    """Or else what is wrong with the filter."""
    lab = user_request.lab
    if user_request["bed"]:
        return ListBedsResponse(beds=[lab.bed(user_request["bed"]).status]), ""
    try:
        name, need = user_request["name"], need_in(user_request)
        return lab.page_of_beds(_BEDS_PER_PAGE, user_request["page"], unknowns_last=True, name=name, **need), ""
    except (NoMatchingBed, InvalidArgument, LimitExceeded) as refusal:
        return ListBedsResponse(), refusal.message
