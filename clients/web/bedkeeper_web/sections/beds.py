"""The list of beds, searching it, and booking."""

from collections import Counter
from collections.abc import Sequence

from starlette.responses import Response

from bedkeeper import BookingOptions, NeedOptions
from bedkeeper.api.errors.v1.errors_pb2 import Reason
from bedkeeper.api.inventory.v1.bed_pb2 import BedMatch
from bedkeeper.contract.typed_values import pairs, whole_number
from bedkeeper.errors import InvalidArgument, NoMatchingBed, error_for
from bedkeeper_web.auth import UserRequest
from bedkeeper_web.bed_table import Row, rows_of
from bedkeeper_web.forms import Action, Field
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.rendering import Page, link, page

_MAX_SEARCH_ROWS, _BEDS_PER_PAGE = 1000, 200


@unless_unchanged
def beds(user_request: UserRequest) -> Response:
    listing = user_request.lab.page_of_beds(_BEDS_PER_PAGE, user_request["page"])
    rows = _rows(user_request, listing.beds)
    shown = {"rows": rows, "counts": Counter(row.state for row in rows), "unknowns": listing.unknowns}
    paging = {"is_first_page": not user_request["page"], "next_page": listing.next_page_token}
    return page("beds", user_request, {**shown, **paging})


def search(user_request: UserRequest) -> Response:
    """Not live, since each search is stored as a run."""
    lab = user_request.lab
    try:
        found = lab.search(limit=_MAX_SEARCH_ROWS, **need_in(user_request))
    except (NoMatchingBed, InvalidArgument) as refusal:
        return page("search", user_request, {"rows": [], "refusal": refusal.message})
    rows = _rows(user_request, found)
    return page("search", user_request, {"rows": rows, "refusal": "", "is_cut": len(rows) == _MAX_SEARCH_ROWS})


def book(user_request: UserRequest) -> str:
    need = need_in(user_request)
    options: BookingOptions = {
        "need": need["need"],
        "build": need["build"],
        "labels": need["labels"],
        "where": need["where"],
        "note": user_request["note"],
        "addresses": whole_number(user_request["addresses"], "the addresses")
        if user_request["addresses"].strip("0")
        else None,
        "maintenance": bool(user_request["maintenance"]),
    }
    duration, request_id = user_request["duration"] or None, user_request["request_id"]
    if user_request["wait"] or options["maintenance"]:
        options["wait"] = user_request["wait"] or None
        wait = user_request.lab.waits.book(user_request["bed"], duration=duration, request_id=request_id, **options)
        if wait.message:  # The form was sent again after its wait had ended.
            raise error_for(Reason.Name(wait.reason), wait.message)
        return link("/bed", name=user_request["bed"])
    booking = user_request.lab.book(user_request["bed"] or None, duration=duration, request_id=request_id, **options)
    return link("/bed", name=booking.bed)


def _rows(user_request: UserRequest, beds: Sequence[BedMatch]) -> list[Row]:
    leases = user_request.lab.leases
    return rows_of(beds, leases.live(beds=[match.bed for match in beds]), leases.queue()) if beds else []


def need_in(user_request: UserRequest) -> NeedOptions:
    counts: Counter[str] = Counter()
    for typed in _listed(user_request["devices"]):
        kind, has_count, count = typed.partition("=")
        counts[kind] += whole_number(count, "the devices") if has_count else 1
    return {
        "need": counts,
        "build": user_request["build"],
        "labels": pairs(_listed(user_request["labels"]), "The label", "site=north"),
        "where": user_request["where"].strip() or None,
    }


def _listed(typed: str) -> list[str]:
    return [each.strip() for each in typed.split(",") if each.strip()]


def withdraw(user_request: UserRequest) -> None:
    user_request.lab.waits.cancel(user_request["wait_id"])


_BOOKING = (
    Field("duration", "For", "2h", size=5),
    Field("addresses", "Addresses", "0", size=4),
    Field("wait", "Wait up to", "no wait", size=7, flag="--wait"),
    Field("note", "Note", size=20),
)
PAGES: dict[str, Page] = {"/beds": beds, "/search": search}
ACTIONS = (Action("book", "Book", book, _BOOKING, tone="main"), Action("withdraw", "Withdraw", withdraw))
