"""Cookies and CSRF checks. There is no session: the token is in a cookie, and the services check it at each call."""

import hmac
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from bedkeeper import Client
from bedkeeper.errors import Unauthenticated

# Gives the lab as a token's bearer.
Connect: TypeAlias = Callable[[str], Client]

_COOKIE_LASTS_S = 30 * 24 * 3600


class CrossSite(Exception):
    """A form that none of the board's own pages sent."""


@dataclass(frozen=True, repr=False)
class Credentials:
    token: str
    # After a sign-in through the provider: what gives the next token, and when to ask for it, in Unix time.
    secret: str = ""
    refresh_at: int = 0


def credentials_in(request: Request) -> Credentials:
    # Never empty: a client without a token would take the one in the board's own environment.
    if not (token := cookie(request, "")):
        raise Unauthenticated("")
    refresh_at, _, secret = cookie(request, "sign-in").partition(":")
    return Credentials(token, secret, int(refresh_at[:12]) if refresh_at.isdecimal() else 0)


def remember(request: Request, credentials: Credentials) -> None:
    """Whatever the response to this request is, the browser keeps these. An empty token signs out."""
    request.state.credentials = credentials


def send_remembered(request: Request, response: Response) -> None:
    if (new := getattr(request.state, "credentials", None)) is not None:
        set_cookie(request, response, "", new.token)
        set_cookie(request, response, "sign-in", new.secret and f"{new.refresh_at}:{new.secret}")


def cookie(request: Request, kind: str) -> str:
    return request.cookies.get(_cookie_name(request, kind), "").strip()


def set_cookie(request: Request, response: Response, kind: str, value: str, lasts_s: int = _COOKIE_LASTS_S) -> None:
    """An empty value deletes it."""
    response.set_cookie(
        _cookie_name(request, kind),
        value,
        max_age=lasts_s if value else 0,
        secure=_came_by_https(request),
        httponly=True,
        samesite="lax",
    )


def csrf_token_of(credentials: Credentials) -> str:
    """The "seal" field of each form. Another site can make a browser send the cookie, but cannot compute this."""
    # By the secret where there is one, so that a form outlives the refresh of the token.
    return hmac.new((credentials.secret or credentials.token).encode(), b"board form", "sha256").hexdigest()


def require_csrf_token(credentials: Credentials, fields: Mapping[str, str]) -> None:
    if not hmac.compare_digest(fields.get("seal", "").encode(), csrf_token_of(credentials).encode()):
        raise CrossSite


def require_own_origin(request: Request) -> None:
    """Also guards the sign-in form, which has no CSRF token. Browsers send Sec-Fetch-Site only to secure origins."""
    if site := request.headers.get("sec-fetch-site"):
        is_own = site == "same-origin"
    else:
        is_own = request.headers.get("origin", "").partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise CrossSite


def address_of(request: Request) -> str:
    return f"{request.url.path}?{request.url.query}".rstrip("?")


def local_page(typed: str) -> str:
    """Where to go after signing in. Never another site."""
    is_local = typed.startswith("/") and typed.isprintable() and typed[1:2] not in ("/", "\\")
    return typed if is_local and not urlsplit(typed).netloc else "/"


def _came_by_https(request: Request) -> bool:
    """Also through a proxy on another host, or one that does not say. A false claim only costs its maker the cookie."""
    claims = (request.url.scheme, request.headers.get("x-forwarded-proto", ""), request.headers.get("origin", ""))
    return any(claim.startswith("https") for claim in claims)


def _cookie_name(request: Request, kind: str) -> str:
    # Browsers do not tell ports apart, and one host may run two labs.
    return f"bedkeeper-{request.url.port or ''}{kind and f'-{kind}'}"
