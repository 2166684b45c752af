"""Reserving a free slot, and cancelling a reservation."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from bedkeeper import errors
from bedkeeper.api.leases.v1.reservation_pb2 import RESERVATION_STATE_PENDING, RESERVATION_STATE_STARTED
from bedkeeper.api.leases.v1.schedule_pb2 import Schedule
from bedkeeper.contract.durations import format_duration, parse_duration
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.contract.reservation_words import reservation_status
from bedkeeper.contract.times import parse_time
from bedkeeper.contract.typed_values import whole_number
from bedkeeper_web.forms import Action, Field, OutOfDate
from bedkeeper_web.rendering import link, page
from bedkeeper_web.sections.calendar.periods import Span, as_typed, period_of
from bedkeeper_web.sections.calendar.rows import bookings_in, row_of, spans_in
from bedkeeper_web.sentences import clock
from bedkeeper_web.user_request import UserRequest

# How far past a slot its page looks, to say how long it could be.
_LOOK_AHEAD = timedelta(days=31)
_MOST_NAMED = 3


def slot(user_request: UserRequest) -> Response:
    """The form for a slot, under a sentence that says whether it is still free."""
    lab, zone, now = user_request.lab, user_request.zone, datetime.now(UTC)
    start = _start(user_request)
    period = period_of(f"{start.astimezone(zone):%Y-%m-%d}", "day", zone, now)
    bed = lab.bed(user_request["bed"]).status
    [schedule] = lab.reservations.schedules([bed.bed], period.start, period.end + _LOOK_AHEAD)
    length = _length(user_request, schedule)
    room = next((end - start for begin, end in spans_in(schedule.free) if begin <= start < end), timedelta())
    shown = {
        "period": period,
        "row": row_of(schedule, bed.health, period, user_request.me.name, now),
        "wanted": Span(start, start + length),
        "obstacle": _obstacle(schedule, Span(start, start + length), user_request.me.name, now),
        "longest": min(room, schedule.longest.ToTimedelta()) // timedelta(minutes=1) * timedelta(minutes=1),
        "entries": {"bed": bed.bed, "at": as_typed(start, zone), "duration": format_duration(length)},
    }
    return page("reserve", user_request, shown)


def _start(user_request: UserRequest) -> datetime:
    return parse_time(user_request["at"], datetime.now(UTC), user_request.zone).astimezone(UTC)


def _length(user_request: UserRequest, schedule: Schedule) -> timedelta:
    typed = parse_duration(user_request["duration"]) if user_request["duration"] else schedule.usual.ToTimedelta()
    return min(typed, schedule.longest.ToTimedelta())


def _obstacle(schedule: Schedule, wanted: Span, me: str, now: datetime) -> str:
    """Why the span cannot be reserved. Empty if it can."""
    if wanted.start <= now:
        return f"{clock(wanted.start, UTC)} has passed. Give a later start."
    if not _is_free(schedule, wanted) and (taken := _takers(schedule, wanted, me)):
        return taken
    if schedule.refusal:
        return schedule.refusal
    if wanted.start > schedule.latest_start.ToDatetime(UTC):
        return "That is further ahead than this lab takes reservations."
    if any(start < wanted.end and wanted.start < end for start, end in spans_in(schedule.over_quota)):
        return "You or your team may hold no more beds at that time."
    return "" if _is_free(schedule, wanted) else "That leaves too little time to clean the bed between two holders."


def _is_free(schedule: Schedule, wanted: Span) -> bool:
    return any(start <= wanted.start and wanted.end <= end for start, end in spans_in(schedule.free))


def _takers(schedule: Schedule, wanted: Span, me: str) -> str:
    sentences = [
        f"From {_minute(item.start)} to {_minute(item.end)}, {schedule.label} is {item.words}."
        for item in bookings_in(schedule, me)
        if item.end and item.start < wanted.end and wanted.start < item.end
    ]
    return " ".join(sentences[:_MOST_NAMED])


def _minute(at: datetime) -> str:
    return clock(at.replace(second=0), UTC)


def _reserve(user_request: UserRequest) -> str:
    reservations, bed, start = user_request.lab.reservations, user_request["bed"], _start(user_request)
    if not bed:
        raise errors.InvalidArgument("The form names no bed. Choose a slot in the calendar.")
    addresses = user_request["addresses"]
    try:
        made = reservations.book(
            bed,
            at=start,
            duration=user_request["duration"] or None,
            request_id=user_request["request_id"],
            note=user_request["note"],
            addresses=whole_number(addresses, "the addresses") if addresses.strip("0") else None,
        )
    except errors.LeaseUnavailable as refusal:
        raise errors.LeaseUnavailable(f"{_taken_by(user_request, start)} {refusal.message}".strip()) from refusal
    return link("/calendar", bed=made.label, day=f"{start.astimezone(user_request.zone):%Y-%m-%d}")


def _taken_by(user_request: UserRequest, start: datetime) -> str:
    """The hub's refusal says until when, and not by whom."""
    with suppress(errors.BedkeeperError):
        [schedule] = user_request.lab.reservations.schedules([user_request["bed"]], start, start + _LOOK_AHEAD)
        return _takers(schedule, Span(start, start + _length(user_request, schedule)), user_request.me.name)
    return ""


def _cancel(user_request: UserRequest) -> None:
    user_request.lab.reservations.cancel(user_request["reservation"])


def _whose(user_request: UserRequest) -> str:
    found = user_request.lab.reservations.get(user_request["reservation"])
    is_own = found.holder == user_request.me.name
    if not (is_own or user_request.is_admin):
        raise errors.NotAvailableToYou("Only its holder or an admin may cancel a reservation.")
    start, end = (clock(each.ToDatetime(UTC), UTC) for each in (found.starts_at, found.ends_at))
    which = f"reservation of {labels_in_words(found)} from {start} to {end}"
    if found.state == RESERVATION_STATE_STARTED:
        raise OutOfDate(f"The {which} has started, so it can no longer be cancelled.")
    if found.state != RESERVATION_STATE_PENDING:
        raise OutOfDate(f"The {which} was {reservation_status(found)}.")
    return "" if is_own else f"This cancels {found.holder}\u2019s {which}."


_FIELDS = (
    Field("at", "From", "tomorrow 9:30", required=True, size=34, flag="--at"),
    Field("duration", "For", "2h", size=9, flag="--for"),
    Field("addresses", "Addresses", "0", size=4, flag="--addresses"),
    Field("note", "Note", size=24, flag="--note"),
)
RESERVE = Action("reserve", "Reserve", _reserve, _FIELDS, tone="main")
CANCEL = Action("cancel-reservation", "Cancel reservation", _cancel, consequence=_whose, tone="danger")
