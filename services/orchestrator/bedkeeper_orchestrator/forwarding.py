"""Passes the other services' public calls on as bytes, so that the orchestrator's port serves the whole API.

The service authenticates, limits, traces and logs the call. Nothing here reads a message, adds a token or retries.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2
from bedkeeper.api.identity.v1 import agent_service_pb2, identity_service_pb2, sign_in_service_pb2
from bedkeeper.api.inventory.v1 import document_service_pb2, instrument_service_pb2
from bedkeeper.api.leases.v1 import lease_service_pb2
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.contract.statuses import ACT_FOR, to_status
from bedkeeper.errors import BedkeeperError, InvalidArgument, Unavailable
from bedkeeper_common import logs, telemetry
from bedkeeper_common.callers import Service, not_available
from bedkeeper_common.early_headers import headers_sent_if_slow
from bedkeeper_common.fairness import PerUser
from bedkeeper_common.peers import Peer
from bedkeeper_common.streams import Streams
from bedkeeper_common.tasks import cancel_and_wait

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

FORWARDED: Mapping[ServiceDescriptor, Service] = {
    api: service
    for service, files in (
        (Service.IDENTITY, (identity_service_pb2, agent_service_pb2, sign_in_service_pb2)),
        (Service.INVENTORY, (document_service_pb2, instrument_service_pb2)),
        (Service.LEASES, (lease_service_pb2,)),
        (Service.DISPATCH, (dispatch_service_pb2,)),
    )
    for file in files
    for api in file.DESCRIPTOR.services_by_name.values()
}
# No user or agent may make these calls. A test compares the list with each RPC's policy.
FOR_SERVICES_ONLY = {
    "IdentityService": {"RecordRefusals"},
    "AgentService": {"GetAbsentAgents"},
    "InstrumentService": {"AnnounceBroker"},
    "DispatchService": {"CheckOrder", "CreateJob"},
    "LeaseService": {
        *("PutAlternatives", "AbandonLease", "CoverNewKeys", "ReadKeys", "PrepareForStop"),
        *("CreateReservation", "ListDueReservations", "MarkReservationLate", "ReadSchedules"),
        *("PinKeys", "CheckPin", "UnpinKeys"),
        *("SetPolicy", "SetUnits", "ListUnitWork", "ClaimKeys", "EndClaim", "RequestCheck", "ReportKeys"),
    },
}
# The rest describe one hop, or were added by a proxy.
_FORWARDED_HEADERS = ("authorization", "bedkeeper-", "traceparent", "tracestate", "baggage")
# The lease service waits 5 s for the holders.
_WARNING_TIMEOUT = timedelta(seconds=6)
_ERROR_DETAILS = "grpc-status-details-bin"
# How many of one caller's calls of a method are being opened. A service takes in new calls in order of arrival.
STREAMS_AT_ONCE, UNARY_CALLS_AT_ONCE = 8, 64
_PAUSE_IN_A_CROWD, _MOST_PAUSES = timedelta(milliseconds=10), 10
# A stream's headers show that the service has taken it up. A unary call has none until it is slow.
_LONGEST_UNARY_TURN = timedelta(milliseconds=100)


class Forwarder(grpc.aio.ServerInterceptor):
    """It comes before the server's other interceptors, so a forwarded call has no span here."""

    def __init__(self, peers: Mapping[Service, Peer], streams: Streams) -> None:
        self._handlers = {
            _path(method): _handler(method, service, peers.get(service), streams)
            for api, service in FORWARDED.items()
            for method in api.methods
        }

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        return self._handlers.get(details.method) or await continuation(details)


async def warn_holders(leases: Peer) -> None:
    """Heartbeats stop with this replica. So it asks for a planned stop, and serves until the holders have heard."""
    if leases.channel.get_state() is not grpc.ChannelConnectivity.READY:
        return  # No holder's calls are getting through here.
    prepare = LeaseServiceStub(leases.channel).PrepareForStop
    try:
        await leases.change(prepare, lease_service_pb2.PrepareForStopRequest(), None, timeout=_WARNING_TIMEOUT)
    except BedkeeperError as error:
        logs.info("holders_not_warned", message=error.message)  # Usual when the lease service has done it and left.


def _path(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


def _handler(method: MethodDescriptor, service: Service, peer: Peer | None, streams: Streams) -> _Handler:
    if method.name in FOR_SERVICES_ONLY.get(method.containing_service.name, ()):
        return grpc.unary_unary_rpc_method_handler(partial(_refuse, method, not_available))
    if peer is None:
        missing = partial(InvalidArgument, f"This lab has no {service} service. Ask an admin.")
        return grpc.unary_unary_rpc_method_handler(partial(_refuse, method, missing))
    route = _Route(method, service, peer, streams)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(route.stream)
    return grpc.unary_unary_rpc_method_handler(route.unary)


class _Route:
    def __init__(self, method: MethodDescriptor, service: Service, peer: Peer, streams: Streams) -> None:
        self._method, self._service, self._peer, self._streams = method, service, peer, streams
        make = peer.channel.unary_stream if method.server_streaming else peer.channel.unary_unary
        self._send: Callable[..., Any] = make(_path(method))
        # Each method has its own, so a caller's heartbeat never waits behind their own watches.
        self._opening = PerUser(STREAMS_AT_ONCE if method.server_streaming else UNARY_CALLS_AT_ONCE)
        self._closing = PerUser(STREAMS_AT_ONCE)
        self._arrivals = 0

    async def unary(self, request: bytes, context: _Context) -> bytes:
        await self._require_connection(context)
        try:
            async with headers_sent_if_slow(context):
                call = await self._open(request, context)
                try:
                    response: bytes = await call
                finally:
                    call.cancel()
        except grpc.aio.AioRpcError as failure:
            await self._fail(context, failure)
        return response

    async def stream(self, request: bytes, context: _Context) -> None:
        await self._require_connection(context)
        try:
            with self._streams.open():
                call = await self._open(request, context)
                # In a task of its own, since gRPC ends a call at once when the task that reads it is cancelled.
                relay = asyncio.create_task(_relay(call, context))
                try:
                    await asyncio.shield(relay)
                finally:
                    await self._close(call, relay, context)
        except grpc.aio.AioRpcError as failure:
            await self._fail(context, failure)
        except Unavailable:
            # With no ErrorInfo, since the service may have just granted what the caller waits for.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The orchestrator is stopping.")

    async def _require_connection(self, context: _Context) -> None:
        try:
            await self._peer.require_connection()
        except Unavailable as not_sent:
            await _abort(self._method, context, not_sent)

    async def _open(self, request: bytes, context: _Context) -> Any:
        """Starts the call in its caller's turn, which lasts until the service has taken it up."""
        headers = [pair for pair in context.invocation_metadata() or () if pair[0].startswith(_FORWARDED_HEADERS)]
        self._arrivals += 1
        async with (turns := self._opening(_caller(context))):
            if self._method.server_streaming and turns.locked():
                await self._let_arrivals_in()
            with telemetry.untraced():
                call = self._send(request, metadata=headers, timeout=context.time_remaining())
            try:
                if self._method.server_streaming:
                    await call.initial_metadata()
                else:
                    await _until_done(call, _LONGEST_UNARY_TURN)
            except asyncio.CancelledError:
                call.cancel()
                raise
        return call

    async def _let_arrivals_in(self) -> None:
        """gRPC takes in one call at a time, between other work, and another user's may be behind the whole crowd."""
        for _ in range(_MOST_PAUSES):
            arrivals = self._arrivals
            await asyncio.sleep(_PAUSE_IN_A_CROWD.total_seconds())
            if self._arrivals - arrivals < 2:
                return

    async def _close(self, call: Any, relay: asyncio.Task[None], context: _Context) -> None:
        """A caller that leaves drops all its streams at once, which costs the service as much as opening them."""
        try:
            if not (relay.done() or self._streams.stopping):
                async with self._closing(_caller(context)):
                    call.cancel()
                    await asyncio.sleep(_PAUSE_IN_A_CROWD.total_seconds())
        finally:
            call.cancel()
            await cancel_and_wait(relay)

    async def _fail(self, context: _Context, failure: grpc.aio.AioRpcError) -> NoReturn:
        """A failure of the transport gets no ErrorInfo, which is how callers know that it may have taken effect."""
        trailers = tuple(failure.trailing_metadata() or ())
        is_answer = any(name == _ERROR_DETAILS for name, _ in trailers)
        # gRPC's own text names addresses inside the hub.
        message = failure.details() if is_answer else f"The {self._service} service did not answer the orchestrator."
        await context.abort(failure.code(), message or "", trailers)


def _caller(context: _Context) -> str:
    """By the whole token. It is not checked here, so a name that was read from it could be anyone's."""
    return repr([value for name, value in context.invocation_metadata() or () if name in ("authorization", ACT_FOR)])


async def _relay(call: Any, context: _Context) -> None:
    await context.send_initial_metadata(())
    # One message at a time, so a slow reader slows the service and fills no memory here.
    while (response := await call.read()) is not grpc.aio.EOF:
        await context.write(response)


async def _until_done(call: Any, limit: timedelta) -> None:
    is_over = asyncio.Event()
    call.add_done_callback(lambda _: is_over.set())
    timer = asyncio.get_running_loop().call_later(limit.total_seconds(), is_over.set)
    try:
        await is_over.wait()
    finally:
        timer.cancel()


async def _refuse(method: MethodDescriptor, error: Callable[[], BedkeeperError], _: bytes, context: _Context) -> bytes:
    await _abort(method, context, error())


async def _abort(method: MethodDescriptor, context: _Context, error: BedkeeperError) -> NoReturn:
    """For a call that no service has heard of."""
    error.metadata["trace_id"] = trace_id = telemetry.enter_trace(dict(context.invocation_metadata() or ()))
    name = f"{method.containing_service.name}/{method.name}"
    logs.warning("call_not_forwarded", method=name, reason=error.reason, trace_id=trace_id)
    status = to_status(error)
    await context.abort(status.code, status.details or "", status.trailing_metadata)
