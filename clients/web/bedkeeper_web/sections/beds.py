"""The list of beds, which filters narrow and a need turns into a search."""

from starlette.responses import Response

from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_FREE_IN_RECORDS
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsResponse
from bedkeeper.contract.bed_filters import HEALTHS, STATES
from bedkeeper.errors import InvalidArgument, LimitExceeded, NoMatchingBed, Refused
from bedkeeper_web.bed_table import Row, rows_of
from bedkeeper_web.booking import BOOK, WITHDRAW
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.needs import need_in, typed_need
from bedkeeper_web.rendering import Page, page
from bedkeeper_web.user_request import UserRequest

_BEDS_PER_PAGE = 50
_FILTERS = ("name", "holder", "state", "health")


@unless_unchanged
def beds(user_request: UserRequest) -> Response:
    user_request.require_beds_feature()
    filters = {name: user_request[name] for name in _FILTERS if user_request[name]}
    listing, refusal = ListBedsResponse(), None
    try:
        listing = user_request.lab.page_of_beds(
            _BEDS_PER_PAGE,
            user_request["page"],
            unknowns_last=True,
            name=user_request["name"],
            holder=user_request["holder"],
            state=user_request["state"],
            health=user_request["health"],
            **need_in(user_request),
        )
    except (NoMatchingBed, InvalidArgument, LimitExceeded) as error:
        refusal = error
    shown = {
        "filters": filters,
        "need": typed_need(user_request),
        "choices": {"state": STATES, "health": HEALTHS},
        "listing": listing,
        "rows": _rows(user_request, listing),
        "refusal": refusal,
        "slip": refusal and _slip_in(user_request["where"], refusal),
    }
    return page("beds", user_request, shown)


def _rows(user_request: UserRequest, listing: ListBedsResponse) -> list[Row]:
    if not listing.beds:
        return []
    lab = user_request.lab
    taken = [match.bed for match in listing.beds if match.availability != AVAILABILITY_FREE_IN_RECORDS]
    return rows_of(
        listing,
        lab.leases.live(beds=taken) if taken else (),
        lab.leases.queue(),
        lab.reservations.soon(match.bed for match in listing.beds),
        user_request.me.name,
        user_request.waits,
    )


def _slip_in(where: str, refusal: Refused) -> tuple[str, str, str] | None:
    """The condition before the character at which it is malformed, that character, and the rest."""
    if "position" not in refusal.metadata:
        return None
    at = int(refusal.metadata["position"]) - 1
    return where[:at], where[at : at + 1] or " ", where[at + 1 :]


PAGES: dict[str, Page] = {"/beds": beds}
ACTIONS = (BOOK, WITHDRAW)
