"""The list of beds, searching it, and booking."""

from collections import Counter
from collections.abc import Sequence

from starlette.responses import Response

from bedkeeper.api.inventory.v1.bed_pb2 import BedMatch
from bedkeeper.errors import InvalidArgument, NoMatchingBed
from bedkeeper_web.auth import UserRequest
from bedkeeper_web.bed_table import Row, rows_of
from bedkeeper_web.booking import BOOK, WITHDRAW
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.needs import need_in
from bedkeeper_web.rendering import Page, page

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


def _rows(user_request: UserRequest, beds: Sequence[BedMatch]) -> list[Row]:
    leases = user_request.lab.leases
    return rows_of(beds, leases.live(beds=[match.bed for match in beds]), leases.queue()) if beds else []


PAGES: dict[str, Page] = {"/beds": beds, "/search": search}
ACTIONS = (BOOK, WITHDRAW)
