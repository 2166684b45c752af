"""Routes, signing in, and what happens around every request."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from bedkeeper import errors
from bedkeeper_web import auth
from bedkeeper_web.actions import Actions
from bedkeeper_web.auth import Connect, UserRequest
from bedkeeper_web.pages import Pages
from bedkeeper_web.rendering import page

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


def create(connect: Connect) -> Starlette:
    pages, actions = Pages(), Actions()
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
        *(actions.force_release, actions.freeze, actions.thaw, actions.dispose, actions.sign_out),
    )
    routes = [
        *(Route(path, _endpoint(_signed_in(connect, handler))) for path, handler in page_handlers.items()),
        *(
            Route(f"/{handler.__name__.replace('_', '-')}", _endpoint(_signed_in(connect, handler)), methods=["POST"])
            for handler in form_handlers
        ),
        Route("/sign-in", _endpoint(lambda request, fields: _sign_in(connect, request, fields)), methods=["POST"]),
        Route("/healthz", lambda _: PlainTextResponse("ok")),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]
    return Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=1)])


def _endpoint(handle: _Handler) -> Callable[[Request], Awaitable[Response]]:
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
        except errors.BedkeeperError as error:
            response = _failure(error, request, fields)
        response.headers.update(_HEADERS)
        return response

    return endpoint


async def _form_in(request: Request) -> dict[str, str]:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _LARGEST_FORM:
        raise errors.LimitExceeded(f"A form is at most {_LARGEST_FORM // 1024} KiB, and states its length.")
    async with request.form(max_files=0) as form:
        return {name: value for name, value in form.items() if isinstance(value, str)}


def _signed_in(connect: Connect, handle: Callable[[UserRequest], Response]) -> _Handler:
    def run(request: Request, fields: Mapping[str, str]) -> Response:
        token = auth.token_in(request)
        if request.method == "POST":
            auth.require_csrf_token(token, fields)
        with connect(token) as lab:
            return handle(UserRequest(request, token, lab, fields))

    return run


def _sign_in(connect: Connect, request: Request, fields: Mapping[str, str]) -> Response:
    if not (token := fields.get("token", "").strip()):
        raise errors.Unauthenticated("Paste your token.")
    with connect(token) as lab:
        lab.users.me()
    auth.set_token_cookie(token, request, response := RedirectResponse(auth.local_page(fields.get("next", "")), 303))
    return response


def _failure(error: errors.BedkeeperError, request: Request, fields: Mapping[str, str]) -> Response:
    is_form = request.method == "POST"
    if isinstance(error, errors.Unauthenticated):
        wanted = fields.get("next", "/") if is_form else f"{request.url.path}?{request.url.query}".rstrip("?")
        return page("sign-in", None, {"problem": error.message, "next": wanted}, 401)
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
