"""The list of jobs: a user's own, or for an admin everyone's."""

from starlette.responses import Response

from bedkeeper.errors import NotAvailableToYou
from bedkeeper_web.numbered_pages import numbered_page
from bedkeeper_web.rendering import link, page
from bedkeeper_web.user_request import UserRequest

_PAGE_SIZE = 50
_VIEWS = {"": "All", "open": "Not ended", "unknown": "Unknown"}


def jobs(user_request: UserRequest) -> Response:
    lab, me, bed = user_request.lab, user_request.me.name, user_request["bed"]
    owner = user_request["owner"].lower() or ("" if user_request.is_admin else me)
    user_request.require_beds_feature()
    # The hub would answer with an empty list, which would read as "there are none".
    if owner != me and not user_request.is_admin:
        raise NotAvailableToYou("Only an admin lists another user's jobs.")
    view = "unknown" if user_request["unknown"] else "open" if user_request["open"] else ""

    def address(view: str = view, owner: str = user_request["owner"], **more: str) -> str:
        query = {"bed": bed, "owner": owner, view: view and "yes", **more}
        return link("/jobs", **{name: value for name, value in query.items() if value})

    if view == "unknown":
        unknown = list(lab.jobs.all(owner=owner, bed=bed, only_unknown=True))
        part = numbered_page(unknown, user_request["page"], _PAGE_SIZE)
        listed, older = part.rows, part.number < part.last and address(page=str(part.number + 1))
    else:
        found = lab.jobs.page(_PAGE_SIZE, user_request["after"], owner=owner, bed=bed, only_open=bool(view))
        listed, older = found.jobs, found.next_page_token and address(after=found.next_page_token)
    shown = {
        "whose": "Your" if owner == me else f"{owner}'s" if owner else "Everyone's",
        "owner": owner,
        "bed": bed,
        "view": view,
        "views": [(label, address(name), name == view) for name, label in _VIEWS.items()],
        "owners": [("Everyone's", address(owner=""), not owner), ("Mine", address(owner=me), owner == me)],
        "listed": listed,
        "older": older,
        "newest": (user_request["after"] or user_request["page"]) and address(),
    }
    return page("jobs", user_request, shown)
