"""Signing in and out: with a pasted token, or through the lab's provider, which only the identity service speaks to."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

import grpc
from google.protobuf.message import Message
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from bedkeeper.api.identity.v1 import sign_in_service_pb2 as api
from bedkeeper.api.identity.v1.sign_in_service_pb2_grpc import SignInServiceStub
from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.errors import BedkeeperError, OutcomeUnknown, Unauthenticated, Unavailable
from bedkeeper_web import auth
from bedkeeper_web.auth import Connect, Credentials
from bedkeeper_web.rendering import page

_CALL_TIMEOUT_S = 20
_ATTEMPT_LASTS_S = 3600
_LONGEST_NEXT = 2000


class SignIns:
    def __init__(self, connect: Connect, channel: grpc.Channel) -> None:
        self._connect, self._stub = connect, SignInServiceStub(channel)

    def page(self, problem: str, wanted: str) -> Response:
        board_url = ""
        with suppress(BedkeeperError):
            board_url = self._call(api.GetSignInOptionsRequest()).board_url
        # The provider sends the browser back to that address, so the attempt's cookie must be set there.
        start = board_url and f"{board_url.rstrip('/')}/start-sign-in"
        return page("sign-in", None, {"problem": problem, "next": wanted, "start": start}, 401)

    def with_token(self, request: Request, fields: Mapping[str, str]) -> Response:
        if not (token := fields.get("token", "").strip()):
            raise Unauthenticated("Paste your token.")
        with self._connect(token) as lab:
            lab.users.me()
        auth.remember(request, Credentials(token))
        return RedirectResponse(auth.local_page(fields.get("next", "")), 303)

    def start(self, request: Request, fields: Mapping[str, str]) -> Response:
        started = self._call(api.StartBrowserSignInRequest())
        wanted = quote(fields.get("next", ""), safe="")
        attempt = f"{started.attempt}:{wanted if len(wanted) <= _LONGEST_NEXT else ''}"
        response = RedirectResponse(started.authorization_url, 303)
        auth.set_cookie(request, response, "attempt", attempt, _ATTEMPT_LASTS_S)
        return response

    def finish(self, request: Request, _: Mapping[str, str]) -> Response:
        attempt, _colon, wanted = auth.cookie(request, "attempt").partition(":")
        try:
            if not attempt:
                raise Unauthenticated("This browser has not begun a sign-in. Sign in again.")
            finish = api.FinishBrowserSignInRequest(attempt=attempt, query=request.url.query)
            auth.remember(request, _credentials_of(self._call(finish).sign_in))
        except Unauthenticated as refusal:
            return self.page(refusal.message, unquote(wanted))
        response = RedirectResponse(auth.local_page(unquote(wanted)), 303)
        auth.set_cookie(request, response, "attempt", "")
        return response

    def fresh(self, request: Request, credentials: Credentials) -> Credentials:
        """With a new token if one is due. While identity is down, the old one serves for the rest of its life."""
        if not credentials.secret or time.time() < credentials.refresh_at:
            return credentials
        try:
            credentials = _credentials_of(self._call(api.RefreshSignInRequest(secret=credentials.secret)).sign_in)
        except (Unavailable, OutcomeUnknown):
            credentials = replace(credentials, refresh_at=int(time.time()) + _CALL_TIMEOUT_S)
        auth.remember(request, credentials)
        return credentials

    def sign_out(self, request: Request, fields: Mapping[str, str]) -> Response:
        auth.require_csrf_token(credentials := auth.credentials_in(request), fields)
        auth.remember(request, Credentials(""))  # Even if the hub is down, since others may use this browser.
        if credentials.secret:
            self._call(api.EndSignInRequest(secret=credentials.secret))
        return RedirectResponse("/", 303)

    def _call(self, request: Message) -> Any:
        method = getattr(self._stub, request.DESCRIPTOR.name.removesuffix("Request"))
        try:
            return method(request, timeout=_CALL_TIMEOUT_S)
        except grpc.RpcError as failure:
            raise from_rpc_error(failure, peer="the lab", changes=False) from failure


def _credentials_of(sign_in: api.SignIn) -> Credentials:
    return Credentials(sign_in.token, sign_in.secret, int(time.time() + sign_in.token_lifetime.ToSeconds() / 2))
