"""Calls from one service to another: credentials, deadlines, and separate errors for refusals and lost answers."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import timedelta
from typing import Protocol, Self, TypeVar

import grpc
from pydantic import SecretStr

from bedkeeper.contract.statuses import AFTER_LOST_ANSWER, from_rpc_error
from bedkeeper.errors import BedkeeperError, Unauthenticated, Unavailable
from bedkeeper.transport.channels import Transport
from bedkeeper_common import telemetry
from bedkeeper_common.auth import ServiceTokenRefused
from bedkeeper_common.callers import ON_BEHALF_OF, Caller, Service

CALL_TIMEOUT = timedelta(seconds=20)
_CONNECT_TIMEOUT = timedelta(seconds=1)

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_NEW_SERVICE_TOKEN = "An admin must issue a new one with `bedkeeperd service-token`, and restart it."


class Credentials(Protocol):
    """A service's settings, or what an agent got by joining. The token is read at each call, as it may be renewed."""

    @property
    def service_token(self) -> SecretStr: ...

    @property
    def transport(self) -> Transport: ...


class Peer:
    """A connection to another service. Make stubs from `channel`, and call their methods through this class."""

    def __init__(
        self, service: Service, address: str, credentials: Credentials, *, if_refused: str = _NEW_SERVICE_TOKEN
    ) -> None:
        self._name = f"the {service} service"
        self._credentials = credentials
        self._if_refused = if_refused
        self.channel = credentials.transport.aio_channel(address)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.channel.close(None)

    async def read(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        caller: Caller | None = None,
        *,
        timeout: timedelta = CALL_TIMEOUT,
    ) -> _Response:
        """Make a call that changes nothing, for `caller` if one is given. No answer is `Unavailable`."""
        return await self._call(method, request, caller, timeout, changes=False)

    async def change(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        caller: Caller | None,
        *,
        timeout: timedelta = CALL_TIMEOUT,
    ) -> _Response:
        """Make a call that changes something. No answer is `OutcomeUnknown`, unless it was never sent."""
        return await self._call(method, request, caller, timeout, changes=True)

    async def follow(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[_Request, _Response]",
        request: _Request,
        caller: Caller | None,
        *,
        lasting: timedelta,
    ) -> AsyncGenerator[_Response, None]:
        """`change` for a stream. Closing it cancels the call."""
        await self.require_connection()
        call = method(request, metadata=self._metadata(caller), timeout=(lasting + CALL_TIMEOUT).total_seconds())
        try:
            async for response in call:
                yield response
        except grpc.RpcError as failure:
            raise self._error(failure, changes=True) from failure
        finally:
            call.cancel()

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        caller: Caller | None,
        timeout: timedelta,
        *,
        changes: bool,
    ) -> _Response:
        await self.require_connection()
        try:
            return await method(request, metadata=self._metadata(caller), timeout=timeout.total_seconds())
        except grpc.RpcError as failure:
            raise self._error(failure, changes=changes) from failure

    async def require_connection(self) -> None:
        """Raises `Unavailable`, which is certain only because nothing has been sent yet."""
        if self.channel.get_state() is grpc.ChannelConnectivity.READY:
            return
        try:
            await asyncio.wait_for(self.channel.channel_ready(), _CONNECT_TIMEOUT.total_seconds())
        except TimeoutError as error:
            raise Unavailable(f"Cannot reach {self._name}. Try again, or ask an admin to check it.") from error

    def _metadata(self, caller: Caller | None) -> tuple[tuple[str, str | bytes], ...]:
        on_behalf = [(ON_BEHALF_OF, caller.user.SerializeToString())] if caller else []
        after_loss = [(AFTER_LOST_ANSWER, "true")] if caller and caller.has_lost_an_answer else []
        authorization = ("authorization", f"Bearer {self._credentials.service_token.get_secret_value()}")
        return (authorization, *on_behalf, *after_loss, *telemetry.outgoing_metadata())

    def _error(self, failure: grpc.RpcError, *, changes: bool) -> BedkeeperError:
        error = from_rpc_error(failure, peer=self._name, changes=changes)
        if isinstance(error, Unauthenticated):
            # Passed on as it is, it would tell a user that their own token is bad.
            return ServiceTokenRefused(f"This service's token was refused by {self._name}. {self._if_refused}")
        return error
