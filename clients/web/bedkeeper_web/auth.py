"""Sign-in and CSRF checks. There is no session: the token is in a cookie, and the services check it at each call."""

import hmac
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from bedkeeper import Client
from bedkeeper.api.identity.v1.identity_service_pb2 import ROLE_ADMIN, Feature, User
from bedkeeper.errors import Unauthenticated

# Gives the lab as a token's bearer.
Connect: TypeAlias = Callable[[str], Client]

_COOKIE_LASTS_S = 30 * 24 * 3600


class CrossSite(Exception):
    """A form that none of the board's own pages sent."""


@dataclass
class UserRequest:
    request: Request
    token: str
    lab: Client
    # The form's, or else the query's.
    fields: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.fields.get(name, "").strip()

    @cached_property
    def me(self) -> User:
        return self.lab.users.me().user

    @property
    def is_admin(self) -> bool:
        return self.me.role == ROLE_ADMIN

    def may(self, feature: Feature.ValueType) -> bool:
        """Only to choose which forms to show."""
        return self.is_admin or feature in self.me.features


def token_in(request: Request) -> str:
    # Never empty: a client without a token would take the one in the board's own environment.
    if not (token := request.cookies.get(_cookie_name(request), "").strip()):
        raise Unauthenticated("")
    return token


def set_token_cookie(token: str, request: Request, response: Response) -> None:
    """An empty token signs out."""
    response.set_cookie(
        _cookie_name(request),
        token,
        max_age=_COOKIE_LASTS_S if token else 0,
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )


def csrf_token_of(token: str) -> str:
    """The "seal" field of each form. Another site can make a browser send the cookie, but cannot compute this."""
    return hmac.new(token.encode(), b"board form", "sha256").hexdigest()


def require_csrf_token(token: str, fields: Mapping[str, str]) -> None:
    if not hmac.compare_digest(fields.get("seal", "").encode(), csrf_token_of(token).encode()):
        raise CrossSite


def require_own_origin(request: Request) -> None:
    """Also guards the sign-in form, which has no CSRF token. Browsers send Sec-Fetch-Site only to secure origins."""
    if site := request.headers.get("sec-fetch-site"):
        is_own = site == "same-origin"
    else:
        is_own = request.headers.get("origin", "").partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise CrossSite


def local_page(typed: str) -> str:
    """Where to go after signing in. Never another site."""
    is_local = typed.startswith("/") and typed.isprintable() and typed[1:2] not in ("/", "\\")
    return typed if is_local and not urlsplit(typed).netloc else "/"


def _cookie_name(request: Request) -> str:
    # Browsers do not tell ports apart, and one host may run two labs.
    return f"bedkeeper-{request.url.port or ''}"
