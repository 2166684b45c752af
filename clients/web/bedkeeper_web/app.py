"""Routes, and what happens around every request."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeAlias

import grpc
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from bedkeeper import errors
from bedkeeper_web import auth
from bedkeeper_web.actions import Actions
from bedkeeper_web.auth import Connect, UserRequest
from bedkeeper_web.pages import Pages
from bedkeeper_web.rendering import page
from bedkeeper_web.sign_in import SignIns

_Handler: TypeAlias = Callable[[Request, Mapping[str, str]], Response]

_LARGEST_FORM = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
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
    pages, actions, sign_ins = Pages(), Actions(), SignIns(connect, channel)
    endpoint, signed_in = partial(_endpoint, sign_ins), partial(_signed_in, connect, sign_ins)
    page_handlers: dict[str, Callable[[UserRequest], Response]] = {
        "/": pages.board,
        "/search": pages.search,
        "/bed": pages.bed,
        "/job": pages.job,
        "/logs": pages.logs,
        "/evidence": pages.evidence,
    }
    form_handlers = (
        *(actions.book, actions.withdraw, actions.extend, actions.transfer, actions.release),
        *(actions.force_release, actions.freeze, actions.thaw, actions.dispose),
    )
    routes = [
        *(Route(path, endpoint(signed_in(handler))) for path, handler in page_handlers.items()),
        *(
            Route(f"/{handler.__name__.replace('_', '-')}", endpoint(signed_in(handler)), methods=["POST"])
            for handler in form_handlers
        ),
        Route("/sign-in", endpoint(sign_ins.with_token), methods=["POST"]),
        Route("/start-sign-in", endpoint(sign_ins.start)),
        Route("/signed-in", endpoint(sign_ins.finish)),
        Route("/sign-out", endpoint(sign_ins.sign_out), methods=["POST"]),
        Route("/healthz", lambda _: PlainTextResponse("ok")),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]
    return Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=1)])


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
            response = _failure(refusal, request, {})
        except errors.Unauthenticated as error:
            here = f"{request.url.path}?{request.url.query}".rstrip("?")
            wanted = fields.get("next", "/") if request.method == "POST" else here
            response = await run_in_threadpool(sign_ins.page, error.message, wanted)
        except errors.BedkeeperError as error:
            response = _failure(error, request, fields)
        auth.send_remembered(request, response)
        response.headers.update(_HEADERS)
        return response

    return endpoint


async def _form_in(request: Request) -> dict[str, str]:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _LARGEST_FORM:
        raise errors.LimitExceeded(f"A form is at most {_LARGEST_FORM // 1024} KiB, and states its length.")
    async with request.form(max_files=0) as form:
        return {name: value for name, value in form.items() if isinstance(value, str)}


def _signed_in(connect: Connect, sign_ins: SignIns, handle: Callable[[UserRequest], Response]) -> _Handler:
    def run(request: Request, fields: Mapping[str, str]) -> Response:
        credentials = auth.credentials_in(request)
        if request.method == "POST":
            auth.require_csrf_token(credentials, fields)
        credentials = sign_ins.fresh(request, credentials)
        with connect(credentials.token) as lab:
            return handle(UserRequest(request, credentials, lab, fields))

    return run


def _failure(error: errors.BedkeeperError, request: Request, fields: Mapping[str, str]) -> Response:
    is_form = request.method == "POST"
    may_repeat = is_form and "seal" in fields and not isinstance(error, errors.Refused)
    shown = {
        "error": error,
        "is_unknown": is_form and isinstance(error, errors.OutcomeUnknown | errors.Internal),
        "is_form": is_form,
        "repeat": fields if may_repeat else None,
        "action": request.url.path,
        "bed": fields.get("bed", ""),
    }
    return page("failure", None, shown, next(code for kind, code in _STATUSES.items() if isinstance(error, kind)))
