"""The start page: what is the user's own, and what needs an admin. No part of it reads the rest of the lab."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import TypeAlias

from starlette.responses import Response

from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_ENDED, Job
from bedkeeper.api.leases.v1.lease_pb2 import Freeze, KeyState, Lease
from bedkeeper.api.leases.v1.reservation_pb2 import RESERVATION_STATE_MISSED, Reservation
from bedkeeper.contract import keys
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.contract.typed_values import whole_number
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper_web.forms import Action
from bedkeeper_web.lease_standing import actions_on, warnings_of
from bedkeeper_web.page_parts import read_part
from bedkeeper_web.rendering import Page, link, page
from bedkeeper_web.user_request import UserRequest

_ROWS, _ROWS_WHEN_ALONE, _ENDED_JOBS = 10, 100, 3
_RECENT = timedelta(days=7)
_LAST_PAGE = 1000


@dataclass(frozen=True)
class Booking:
    lease: Lease
    warnings: Sequence[str]
    # The names of the actions that would work.
    offers: Sequence[str]

    @property
    def devices(self) -> list[str]:
        """A booking may have only part of its bed. With several beds, each device is named with its own."""
        own = keys.BED if self.lease.parts else keys.bed_prefix(self.lease.label)
        taken = (key for key in self.lease.keys if key.startswith(keys.DEVICES))
        return [key.removeprefix(own).removeprefix(keys.SHARED) for key in taken]


@dataclass(frozen=True)
class Listed:
    rows: Sequence[object]
    # Where the rest are. Empty if there are no more.
    rest: str


# It gives at least so many rows, if there are as many.
_Source: TypeAlias = Callable[[UserRequest, int], Iterable[object]]


def mine(user_request: UserRequest) -> Response:
    """With `only`, one of its lists at length."""
    user_request.require_beds_feature()
    sources = _OWN | (_FOR_ADMINS if user_request.is_admin else {})
    only, number = user_request["only"], 1
    if only:
        if only not in sources:
            raise NotFound(f"Your page has no list called {only!r}.")
        sources, number = {only: sources[only]}, whole_number(user_request["page"] or "1", "the page's number")
        if number > _LAST_PAGE:
            raise InvalidArgument(f"A page's number is at most {_LAST_PAGE:,}.")
    problems: dict[str, str] = {}
    closure = read_part(problems, "closure", user_request.lab.leases.closure)
    lists = {
        name: read_part(problems, name, partial(_listed, user_request, name, source, number))
        for name, source in sources.items()
    }
    filled = {name for name, listed in lists.items() if listed is None or listed.rows}
    shown = {
        "lists": lists,
        "problems": problems,
        "closure": closure,
        "only": only,
        "previous": number > 1 and link("/", only=only, page=str(number - 1)),
        "is_newcomer": not (only or filled & _OWN.keys() - {"notices"}),
        "needs_admin": bool(filled & _FOR_ADMINS.keys() or closure or "closure" in problems),
    }
    return page("mine", user_request, shown)


def _listed(user_request: UserRequest, name: str, source: _Source, number: int) -> Listed:
    size = _ROWS_WHEN_ALONE if user_request["only"] else _ROWS
    wanted = number * size + 1
    found = list(islice(source(user_request, min(wanted, MAX_PAGE_SIZE)), wanted - size - 1, wanted))
    rows: Sequence[object] = found[:size]
    if name == "bookings":
        rows = _with_standing(user_request, [each for each in rows if isinstance(each, Lease)])
    elsewhere = {
        "jobs": link("/jobs", owner=user_request.me.name),
        "unknown": link("/jobs", unknown="yes"),
        "frozen": link("/beds", state="frozen"),
        "unhealthy": link("/beds", health="unhealthy"),
    }
    rest = link("/", only=name, page=str(number + 1)) if user_request["only"] else link("/", only=name)
    return Listed(rows, elsewhere.get(name, rest) if len(found) > size else "")


def _with_standing(user_request: UserRequest, leases: Sequence[Lease]) -> list[Booking]:
    held = sorted({key for lease in leases for key in lease.keys})
    states: dict[str, KeyState] = {}
    for start in range(0, len(held), keys.MAX_KEYS):
        states |= {each.key: each for each in user_request.lab.leases.key_states(*held[start : start + keys.MAX_KEYS])}

    def booking(lease: Lease) -> Booking:
        me, own = user_request.me, [states[key] for key in lease.keys if key in states]
        works = actions_on(lease, own, me)
        warnings = list(warnings_of(lease, own, me, user_request.zone))
        return Booking(lease, warnings, [name for name in ("yield", "extend", "release") if name in works])

    return [booking(lease) for lease in leases]


def _bookings(user_request: UserRequest, most: int) -> Iterable[Lease]:
    return user_request.lab.leases.live(mine=True, with_shared=True, page_size=most)


def _reservations(user_request: UserRequest, _: int) -> Iterable[Reservation]:
    """With those that were lately missed, or cancelled by someone else, which would otherwise just vanish."""
    me, since = user_request.me.name, datetime.now(UTC) - _RECENT
    found = list(user_request.lab.reservations.all(holder=me, include_closed=True, ends_after=since))
    yield from (each for each in found if not each.HasField("closed_at"))
    for each in reversed(found):
        is_lost = each.state == RESERVATION_STATE_MISSED or each.cancelled_by not in ("", me)
        if is_lost and each.closed_at.ToDatetime(UTC) > since:
            yield each


def _jobs(user_request: UserRequest, most: int) -> Iterable[Job]:
    """Those that have not ended, and then the last few that have."""
    jobs, me = user_request.lab.jobs, user_request.me.name
    try:
        unended = jobs.page(most, owner=me, only_open=True).jobs
    except InvalidArgument:  # This lab runs no jobs.
        return ()
    ended = [each for each in jobs.page(len(unended) + _ENDED_JOBS, owner=me).jobs if each.state == JOB_STATE_ENDED]
    return {each.job_id: each for each in (*unended, *ended[:_ENDED_JOBS])}.values()


def _unknown_jobs(user_request: UserRequest, most: int) -> Iterable[Job]:
    try:
        return list(islice(user_request.lab.jobs.all(only_unknown=True), most))
    except InvalidArgument:  # This lab runs no jobs.
        return ()


def _frozen(user_request: UserRequest, most: int) -> Iterable[tuple[str, Freeze | None]]:
    """Each bed with its first freeze, unless that is only on a device that it shares."""
    lab = user_request.lab
    # A closed lab shows as a freeze on every bed, and is said once.
    if lab.leases.closure():
        return ()
    beds = [match.bed for match in lab.page_of_beds(most, state="frozen").beds]
    states = lab.leases.key_states(*map(keys.bed_prefix, beds)) if beds else ()
    freezes = {keys.bed_of(state.key): state.freezes[0] for state in states if state.freezes}
    return [(bed, freezes.get(keys.fold(bed))) for bed in beds]


_OWN: dict[str, _Source] = {
    "bookings": _bookings,
    "waits": lambda asked, _: asked.lab.waits.all(owner=asked.me.name, needs_attention=True),
    "reservations": _reservations,
    "jobs": _jobs,
    "notices": lambda asked, _: asked.lab.notices.all(current_within=None if asked["only"] else _RECENT),
}
_FOR_ADMINS: dict[str, _Source] = {
    "unknown": _unknown_jobs,
    "frozen": _frozen,
    "unhealthy": lambda asked, most: asked.lab.page_of_beds(most, health="unhealthy").beds,
    "agents": lambda asked, _: asked.lab.agents.all(only_absent=True),
}
PAGES: dict[str, Page] = {"/": mine}
ACTIONS: tuple[Action, ...] = ()
