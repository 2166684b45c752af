"""Routes, and what happens around every request."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeAlias

import grpc
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from bedkeeper import errors
from bedkeeper_web import auth
from bedkeeper_web.auth import Connect
from bedkeeper_web.forms import Action, OutOfDate, entries_of
from bedkeeper_web.rendering import Page, page
from bedkeeper_web.sections import bed, beds, calendar, jobs, mine, usage
from bedkeeper_web.sign_in import SignIns
from bedkeeper_web.user_request import UserRequest

_Handler: TypeAlias = Callable[[Request, Mapping[str, str]], Response]

_SECTIONS = (mine, beds, bed, calendar, jobs, usage)
_LARGEST_FORM = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "frame-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# The first that fits.
_STATUSES = {
    errors.NotAvailableToYou: 403,
    errors.NotFound: 404,
    errors.InvalidArgument: 400,
    errors.LimitExceeded: 400,
    errors.Refused: 409,
    errors.BedkeeperError: 503,
}


def create(connect: Connect, channel: grpc.Channel) -> Starlette:
    """`channel` leads to the lab, for the calls that take no token."""
    sign_ins = SignIns(connect, channel)
    endpoint, signed_in = partial(_endpoint, sign_ins), partial(_signed_in, connect, sign_ins)
    pages = {path: draw for section in _SECTIONS for path, draw in section.PAGES.items()}
    actions: dict[str, Action] = {action.name: action for section in _SECTIONS for action in section.ACTIONS}
    routes = [
        *(Route(path, endpoint(signed_in(draw))) for path, draw in pages.items()),
        *(Route(f"/{name}", endpoint(signed_in(action.ask))) for name, action in actions.items() if action.consequence),
        *(
            Route(f"/{name}", endpoint(signed_in(action.perform, action)), methods=["POST"])
            for name, action in actions.items()
        ),
        Route("/sign-in", endpoint(sign_ins.with_token), methods=["POST"]),
        Route("/start-sign-in", endpoint(sign_ins.start)),
        Route("/signed-in", endpoint(sign_ins.finish)),
        Route("/sign-out", endpoint(sign_ins.sign_out), methods=["POST"]),
        Route("/healthz", lambda _: PlainTextResponse("ok")),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]

    async def no_page(request: Request, _: Exception) -> Response:
        return await endpoint(_no_page)(request)

    board = Starlette(
        routes=routes,
        middleware=[Middleware(GZipMiddleware, compresslevel=1)],
        exception_handlers={404: no_page, 405: no_page},
    )
    board.state.actions, board.state.connect = actions, connect
    return board


def _endpoint(sign_ins: SignIns, handle: _Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        fields: Mapping[str, str] = request.query_params
        try:
            if request.method == "POST":
                auth.require_own_origin(request)
                fields = await _form_in(request)
            response = await run_in_threadpool(handle, request, fields)
        except auth.CrossSite:
            refusal = errors.NotAvailableToYou("This form did not come from the board. Load the board's page again.")
            response = _failure(refusal, request)
        except errors.Unauthenticated as error:
            here = auth.address_of(request)
            wanted = fields.get("next") or fields.get("back", "/") if request.method == "POST" else here
            response = await run_in_threadpool(sign_ins.page, error.message, wanted)
        except errors.BedkeeperError as error:
            response = _failure(error, request)
        auth.send_remembered(request, response)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return endpoint


def _no_page(request: Request, _fields: Mapping[str, str]) -> Response:
    lacking = "takes no form" if request.method == "POST" else "has no page"
    raise errors.NotFound(f"The board {lacking} at this address.")


async def _form_in(request: Request) -> dict[str, str]:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _LARGEST_FORM:
        raise errors.LimitExceeded(f"A form is at most {_LARGEST_FORM // 1024} KiB, and states its length.")
    try:
        async with request.form(max_files=0) as form:
            return {name: value for name, value in form.items() if isinstance(value, str)}
    except ClientDisconnect:
        raise errors.InvalidArgument("The connection was lost before the whole form had arrived.") from None


def _signed_in(connect: Connect, sign_ins: SignIns, handle: Page, action: Action | None = None) -> _Handler:
    def run(request: Request, fields: Mapping[str, str]) -> Response:
        credentials = auth.credentials_in(request)
        if request.method == "POST":
            auth.require_csrf_token(credentials, fields)
        credentials = sign_ins.fresh(request, credentials)
        with connect(credentials.token) as lab:
            user_request = UserRequest(request, credentials, lab, fields)
            try:
                return handle(user_request)
            except errors.Unauthenticated:
                raise
            except errors.BedkeeperError as error:
                return _failure(error, request, user_request, action)

    return run


def _failure(
    error: errors.BedkeeperError,
    request: Request,
    user_request: UserRequest | None = None,
    action: Action | None = None,
) -> Response:
    """A refused form comes back as it was filled in. One with no answer keeps its request id for the next try."""
    is_form = request.method == "POST"
    shown = {
        "error": error,
        "is_unknown": is_form and isinstance(error, errors.OutcomeUnknown | errors.Internal),
        "is_form": is_form,
        "is_refused": isinstance(error, errors.Refused),
        "action": None if isinstance(error, OutOfDate) else action,
        "labels": {field.flag: field.label for field in action.fields} if action else {},
        "entries": user_request and entries_of(user_request),
        # Asking for the name could fail too.
        "nameless": True,
    }
    status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    return page("failure", user_request, shown, status)
