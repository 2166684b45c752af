"""What is the user's own."""

from datetime import timedelta
from itertools import islice

from starlette.responses import Response

from bedkeeper_web.auth import UserRequest
from bedkeeper_web.forms import Action
from bedkeeper_web.live import unless_unchanged
from bedkeeper_web.rendering import Page, page

_MAX_NOTICES, _NOTICES_SHOWN_FOR = 5, timedelta(hours=1)


@unless_unchanged
def mine(user_request: UserRequest) -> Response:
    notices = islice(user_request.lab.notices.all(current_within=_NOTICES_SHOWN_FOR), _MAX_NOTICES)
    return page("mine", user_request, {"notices": list(notices)})


PAGES: dict[str, Page] = {"/": mine}
ACTIONS: tuple[Action, ...] = ()
