"""Spares the lab the drawing of a page that has not changed. An open page asks every two seconds."""

import hashlib
import time
from functools import wraps

from starlette.responses import Response

from bedkeeper_web.rendering import Page
from bedkeeper_web.user_request import UserRequest

# A manifest, a check, a job's step, a reservation and a notice are no lease events, so this is how late they may show.
_DRAW_EVERY_S = 5


def unless_unchanged(draw: Page) -> Page:
    """For a page that is dear to draw. In a quiet lab, asking costs three small reads, however many beds it has."""

    @wraps(draw)
    def answer(user_request: UserRequest) -> Response:
        lab = user_request.lab
        newest = next(lab.leases.history(), None)
        queue = [(waiter.label, waiter.user, waiter.position) for waiter in lab.leases.queue()]
        waits = [(wait.wait_id, wait.state) for wait in user_request.waits]
        state = (newest and newest.sequence, queue, waits, user_request.me.name, time.time() // _DRAW_EVERY_S)
        tag = f'"{hashlib.sha256(repr(state).encode()).hexdigest()[:32]}"'
        is_known = user_request.request.headers.get("if-none-match") == tag
        response = Response(None, 304) if is_known else draw(user_request)
        response.headers["ETag"] = tag
        return response

    return answer
