"""The token that a client sends: a fixed one, or the short ones of a sign-in, which it keeps fresh."""

from __future__ import annotations

import base64
import json
import math
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message

from bedkeeper.api.identity.v1.sign_in_service_pb2 import RefreshSignInRequest, SignIn
from bedkeeper.api.identity.v1.sign_in_service_pb2_grpc import SignInServiceStub
from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.errors import BedkeeperError, Unauthenticated, Unavailable
from bedkeeper.transport.cancellation import call_unary
from bedkeeper.transport.channels import Transport
from bedkeeper.transport.remembered_labs import RememberedLab, ShortToken, save_token, saved_token

# The hub may have to wait for the provider.
_SIGN_IN_TIMEOUT = timedelta(seconds=30)
# Also the longest that a suspend, which stops a timer, can delay a refresh.
_LONGEST_PAUSE = timedelta(seconds=10)
_SHORTEST_PAUSE = timedelta(milliseconds=200)
# A token must last until its call arrives, and the hub rounds its end down to a second.
_MARGIN = timedelta(seconds=1)


def call_sign_in(transport: Transport, address: str, request: Message) -> Any:
    """One try of an RPC of SignInService, which takes no token."""
    with transport.channel(address) as channel:
        method = getattr(SignInServiceStub(channel), request.DESCRIPTOR.name.removesuffix("Request"))
        try:
            return call_unary(method, request, timeout=_SIGN_IN_TIMEOUT.total_seconds())
        except grpc.RpcError as failure:
            raise from_rpc_error(failure, peer=f"the lab at {address}", changes=False) from failure


def short_token(sign_in: SignIn) -> ShortToken:
    now, lifetime, info = time.time(), sign_in.token_lifetime.ToTimedelta(), sign_in.token_info
    refresh_at, expires_at = now + lifetime.total_seconds() / 2, now + (lifetime - _MARGIN).total_seconds()
    return ShortToken(info.token_id, sign_in.token, refresh_at, expires_at, info.expires_at.ToSeconds())


class Bearer:
    """A fixed token."""

    is_refreshed = False

    def __init__(self, token: str) -> None:
        self._token = token

    def token(self) -> str:
        return self._token

    def ends_at(self) -> float:
        """When the user will need another token or sign-in, in seconds since 1970. The hub alone checks it."""
        with suppress(ValueError, LookupError, TypeError):
            return float(json.loads(base64.urlsafe_b64decode(self._token.split(".")[1] + "=="))["exp"])
        return math.inf

    def replace(self, _refused: str, /) -> None:
        """For a token that the hub has refused. It raises `Unauthenticated` if there will be no other."""

    def close(self) -> None:
        pass


class SignedIn(Bearer):
    """Safe across threads. From its first use until `close`, a thread refreshes the token at half its life.

    So no heartbeat waits for the provider. A token that could not be refreshed is sent even after its end, since
    the hub takes it for as long as the identity service is down.
    """

    is_refreshed = True

    def __init__(self, lab: RememberedLab, transport: Transport) -> None:
        self._lab, self._transport = lab, transport
        self._held = saved_token(lab) or ShortToken(lab.token_id, "", 0, 0, math.inf)
        self._refresher = threading.Thread(target=self._keep_fresh, name="bedkeeper-refresh", daemon=True)
        self._is_started = False
        self._is_failing = False
        self._starting = threading.Lock()
        self._closed = threading.Event()

    def token(self) -> str:
        held, now = self._held, time.time()
        # A short command would end in the middle of the thread's refresh. Later calls leave an outage to the thread.
        is_overdue = now >= held.expires_at and not self._is_failing
        if is_overdue or (now >= held.refresh_at and not self._is_started):
            try:
                self._refresh()
            except Unavailable:
                if not self._held.token:
                    raise
        with self._starting:
            if not self._is_started:
                self._is_started = True
                self._refresher.start()
        return self._held.token

    def ends_at(self) -> float:
        return self._held.sign_in_ends_at

    def replace(self, refused: str, /) -> None:
        if self._held.token == refused:
            self._refresh()

    def close(self) -> None:
        self._closed.set()

    def _refresh(self) -> None:
        try:
            answer = call_sign_in(self._transport, self._lab.address, RefreshSignInRequest(secret=self._lab.secret))
        except Unauthenticated as ended:
            advice = "" if "bedkeeper login" in ended.message else f" Run `bedkeeper login {self._lab.address}`."
            raise Unauthenticated(ended.message + advice) from ended
        except BedkeeperError as error:
            self._is_failing = True
            # Whatever went wrong, the caller's own request has not been sent, nor refused.
            raise Unavailable(f"The token could not be refreshed. {error.message}") from error
        self._held = held = short_token(answer.sign_in)
        self._is_failing = False
        save_token(self._lab, held)

    def _keep_fresh(self) -> None:
        while not self._closed.wait(self._pause()):
            if time.time() >= self._held.refresh_at:
                # A refresh that begins in time and outlasts the token has met a hub that hangs.
                self._is_failing |= time.time() < self._held.expires_at
                try:
                    self._refresh()
                except Unavailable:
                    continue
                except Unauthenticated:
                    return  # The next call is refused, asks for itself, and raises the reason.

    def _pause(self) -> float:
        held, now = self._held, time.time()
        pause = held.refresh_at - now if now < held.refresh_at else abs(held.expires_at - now) / 4
        return min(max(pause, _SHORTEST_PAUSE.total_seconds()), _LONGEST_PAUSE.total_seconds())
