"""What happens around every RPC: authenticate, authorise, run, report an error as data, and log one line.

A servicer is a plain class with one `async def Method(self, request, caller)` per RPC, each marked with `allow`.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from bedkeeper.errors import BedkeeperError, Internal, InvalidArgument
from bedkeeper.status import to_status
from bedkeeper_common import logs, metrics, telemetry
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, Policy, not_available
from bedkeeper_common.streams import Streams

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


def handlers(
    service: ServiceDescriptor, servicer: object, authenticator: Authenticator, streams: Streams
) -> grpc.GenericRpcHandler:
    """Serve each RPC in the proto. A servicer that lacks one, or its policy, fails here and not at the first call."""
    methods = {
        method.name: _Method(method, getattr(servicer, method.name), authenticator, streams).handler()
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, methods)


class _Method:
    def __init__(
        self, method: MethodDescriptor, run: Callable[..., Any], authenticator: Authenticator, streams: Streams
    ) -> None:
        self._name = f"{method.containing_service.name}/{method.name}"
        self._is_stream = method.server_streaming
        self._streams = streams
        self._request_type = GetMessageClass(method.input_type)
        self._run = run
        self._policy: Policy = vars(run)["policy"]
        self._authenticator = authenticator

    def handler(self) -> "grpc.RpcMethodHandler[bytes, bytes]":
        if self._is_stream:
            return grpc.unary_stream_rpc_method_handler(self._stream)
        return grpc.unary_unary_rpc_method_handler(self._unary)

    async def _unary(self, arguments: bytes, context: _Context) -> bytes:
        async with self._call(arguments, context) as caller:
            if not self._policy.admits(caller):
                if self._policy.empty_if_denied:
                    return b""
                raise not_available()
            response: Message = await self._run(self._parse(arguments), caller)
            return response.SerializeToString()

    async def _stream(self, arguments: bytes, context: _Context) -> AsyncIterator[bytes]:
        metadata = dict(context.invocation_metadata() or ())

        async def check() -> None:
            if not self._policy.admits(await self._authenticator.authenticate(metadata)):
                raise not_available()

        async with self._call(arguments, context) as caller:
            await check()
            with self._streams.open(check):
                async with aclosing(self._run(self._parse(arguments), caller)) as responses:
                    async for response in responses:
                        yield response.SerializeToString()

    def _parse(self, arguments: bytes) -> Message:
        try:
            return self._request_type.FromString(arguments)
        except DecodeError as error:
            raise InvalidArgument(f"The request is not a {self._request_type.DESCRIPTOR.full_name}.") from error

    @asynccontextmanager
    async def _call(self, arguments: bytes, context: _Context) -> AsyncIterator[Caller]:
        started = time.perf_counter()
        metadata = dict(context.invocation_metadata() or ())
        trace_id = telemetry.enter_trace(metadata)
        caller: Caller | None = None
        failure: BedkeeperError | None = None
        outcome = grpc.StatusCode.OK.name
        try:
            caller = await self._authenticator.authenticate(metadata)
            yield caller
        except BedkeeperError as error:
            failure = error
        except (asyncio.CancelledError, GeneratorExit):
            outcome = grpc.StatusCode.CANCELLED.name
            raise
        except Exception as error:  # noqa: BLE001 (the boundary: a fault is logged here, once)
            logs.fault("call_failed", error, method=self._name, trace_id=trace_id)
            failure = Internal(f"Bedkeeper hit a fault, and the call may have taken effect. Report trace {trace_id}.")
        finally:
            outcome, took = failure.reason if failure else outcome, time.perf_counter() - started
            metrics.CALLS.labels(self._name, outcome).inc()
            if not self._is_stream:
                metrics.LATENCY.labels(self._name).observe(took)
            logs.info(
                "call",
                caller=caller and caller.name,
                via=caller and caller.service,
                method=self._name,
                outcome=outcome,
                duration_ms=round(took * 1000, 2),
                trace_id=trace_id,
                arguments_digest=hashlib.sha256(arguments).hexdigest()[:16],
                arguments_size=len(arguments),
            )
        if failure:
            failure.metadata["trace_id"] = trace_id
            status = to_status(failure)
            # abort_with_status() would leave OK on the server span.
            await context.abort(status.code, status.details or "", status.trailing_metadata)
