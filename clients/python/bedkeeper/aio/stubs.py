"""The generated asyncio stubs, with credentials set up."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2_grpc as dispatch
from bedkeeper.api.identity.v1 import identity_service_pb2_grpc as identity
from bedkeeper.api.inventory.v1 import document_service_pb2_grpc as documents
from bedkeeper.api.leases.v1 import lease_service_pb2_grpc as leases
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2_grpc as orchestrator
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetEndpointsRequest
from bedkeeper.contract.statuses import from_rpc_error
from bedkeeper.errors import BedkeeperError
from bedkeeper.transport.bearers import Bearer
from bedkeeper.transport.connection import CALL_TIMEOUT
from bedkeeper.transport.forks import refuse_in_forked_child
from bedkeeper.transport.target import Target, find_target


@dataclass(frozen=True)
class Stubs:
    orchestrator: orchestrator.OrchestratorServiceAsyncStub
    leases: leases.LeaseServiceAsyncStub
    documents: documents.DocumentServiceAsyncStub
    identity: identity.IdentityServiceAsyncStub
    dispatch: dispatch.DispatchServiceAsyncStub


@asynccontextmanager
async def connect(
    address: str | None = None,
    token: str | None = None,
    *,
    ca: str | Path | None = None,
    insecure: bool | None = None,
    act_for: str | None = None,
) -> AsyncIterator[Stubs]:
    """Takes the same settings as `Client`. The stubs do not retry, and raise gRPC's errors: see `error_of`."""
    target = find_target(address, token, ca, insecure, act_for)
    async with AsyncExitStack() as stack:
        stack.callback((bearer := target.new_bearer()).close)
        signers = [_SignUnary(target, bearer), _SignStream(target, bearer)]
        channel = await stack.enter_async_context(target.transport.aio_channel(target.address, signers))
        stubs = Stubs(
            orchestrator.OrchestratorServiceStub(channel),
            leases.LeaseServiceStub(channel),
            documents.DocumentServiceStub(channel),
            identity.IdentityServiceStub(channel),
            dispatch.DispatchServiceStub(channel),
        )
        try:  # So that a wrong address or token fails here.
            await stubs.orchestrator.GetEndpoints(GetEndpointsRequest(), timeout=CALL_TIMEOUT.total_seconds())
        except grpc.RpcError as failure:
            raise from_rpc_error(failure, peer=f"the lab at {target.address}", changes=False) from failure
        yield stubs


def error_of(failure: grpc.RpcError) -> BedkeeperError:
    """The typed error for a failed call. A lost answer is `OutcomeUnknown`."""
    return from_rpc_error(failure, peer="the lab", changes=True)


@dataclass(frozen=True)
class _Signer:
    target: Target
    bearer: Bearer

    async def sign(self, continuation: Callable[..., Any], details: Any, request: object) -> Any:
        refuse_in_forked_child()
        token = await asyncio.to_thread(self.bearer.token) if self.bearer.is_refreshed else self.bearer.token()
        own = ("authorization", f"Bearer {token}"), *self.target.acting.items()
        metadata = grpc.aio.Metadata(*(details.metadata or ()), *own)
        return await continuation(details._replace(metadata=metadata), request)


# A channel files each interceptor under one kind of call, so one class cannot serve both.
class _SignUnary(_Signer, grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await self.sign(continuation, client_call_details, request)


class _SignStream(_Signer, grpc.aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await self.sign(continuation, client_call_details, request)
