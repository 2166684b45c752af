"""Passes the other services' public calls on as bytes, so that the orchestrator's port serves the whole API.

The service authenticates, limits, traces and logs the call. Nothing here reads a message, adds a token or retries.
"""

from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2
from bedkeeper.api.identity.v1 import agent_service_pb2, identity_service_pb2
from bedkeeper.api.inventory.v1 import document_service_pb2, instrument_service_pb2
from bedkeeper.api.leases.v1 import lease_service_pb2
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.contract.statuses import to_status
from bedkeeper.errors import BedkeeperError, InvalidArgument, Unavailable
from bedkeeper_common import logs, telemetry
from bedkeeper_common.callers import Service, not_available
from bedkeeper_common.early_headers import headers_sent_if_slow
from bedkeeper_common.peers import Peer
from bedkeeper_common.streams import Streams

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

FORWARDED: Mapping[ServiceDescriptor, Service] = {
    api: service
    for service, files in (
        (Service.IDENTITY, (identity_service_pb2, agent_service_pb2)),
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
        *("PinKeys", "CheckPin", "UnpinKeys"),
        *("SetUnits", "ListUnitWork", "ClaimKeys", "EndClaim", "RequestCheck", "ReportKeys"),
    },
}
# The rest describe one hop, or were added by a proxy.
_FORWARDED_HEADERS = ("authorization", "bedkeeper-", "traceparent", "tracestate", "baggage")
# The lease service waits 5 s for the holders.
_WARNING_TIMEOUT = timedelta(seconds=6)
_ERROR_DETAILS = "grpc-status-details-bin"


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

    async def unary(self, request: bytes, context: _Context) -> bytes:
        call = await self._start(request, context)
        try:
            async with headers_sent_if_slow(context):
                response: bytes = await call
        except grpc.aio.AioRpcError as failure:
            await self._fail(context, failure)
        finally:
            call.cancel()
        return response

    async def stream(self, request: bytes, context: _Context) -> None:
        call = await self._start(request, context)
        try:
            with self._streams.open():
                await context.send_initial_metadata(())
                # One message at a time, so a slow reader slows the service and fills no memory here.
                while (response := await call.read()) is not grpc.aio.EOF:
                    await context.write(response)
        except grpc.aio.AioRpcError as failure:
            await self._fail(context, failure)
        except Unavailable:
            # With no ErrorInfo, since the service may have just granted what the caller waits for.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The orchestrator is stopping.")
        finally:
            call.cancel()

    async def _start(self, request: bytes, context: _Context) -> Any:
        try:
            await self._peer.require_connection()
        except Unavailable as not_sent:
            await _abort(self._method, context, not_sent)
        headers = [pair for pair in context.invocation_metadata() or () if pair[0].startswith(_FORWARDED_HEADERS)]
        with telemetry.untraced():
            return self._send(request, metadata=headers, timeout=context.time_remaining())

    async def _fail(self, context: _Context, failure: grpc.aio.AioRpcError) -> NoReturn:
        """A failure of the transport gets no ErrorInfo, which is how callers know that it may have taken effect."""
        trailers = tuple(failure.trailing_metadata() or ())
        is_answer = any(name == _ERROR_DETAILS for name, _ in trailers)
        # gRPC's own text names addresses inside the hub.
        message = failure.details() if is_answer else f"The {self._service} service did not answer the orchestrator."
        await context.abort(failure.code(), message or "", trailers)


async def _refuse(method: MethodDescriptor, error: Callable[[], BedkeeperError], _: bytes, context: _Context) -> bytes:
    await _abort(method, context, error())


async def _abort(method: MethodDescriptor, context: _Context, error: BedkeeperError) -> NoReturn:
    """For a call that no service has heard of."""
    error.metadata["trace_id"] = trace_id = telemetry.enter_trace(dict(context.invocation_metadata() or ()))
    name = f"{method.containing_service.name}/{method.name}"
    logs.warning("call_not_forwarded", method=name, reason=error.reason, trace_id=trace_id)
    status = to_status(error)
    await context.abort(status.code, status.details or "", status.trailing_metadata)
