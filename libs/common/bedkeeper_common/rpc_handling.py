"""What happens around every RPC: authenticate, authorise, take a turn, run, report an error as data, and log it.

A servicer is a plain class with one `async def Method(self, request, caller)` per RPC, each marked with `allow`.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, Self, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from bedkeeper.contract.statuses import ACT_FOR, to_status
from bedkeeper.errors import BedkeeperError, Internal, InvalidArgument, OutcomeUnknown, Refused, Unavailable
from bedkeeper_common import logs, metrics, telemetry
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.call_subjects import Subjects, subjects_of_error
from bedkeeper_common.callers import ANONYMOUS, Caller, Load, Policy, Users, not_available
from bedkeeper_common.early_headers import headers_sent_if_slow
from bedkeeper_common.refusal_log import RefusalLog
from bedkeeper_common.streams import Streams
from bedkeeper_common.user_limits import Admission, CallLimits

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_PRESENT_CALL: ContextVar[tuple[_Context, Admission]] = ContextVar("present_call")


def begin_waiting() -> timedelta | None:
    """For a unary call that finds it must wait. It gives up its user's turn, and learns the time until its deadline."""
    if (present := _PRESENT_CALL.get(None)) is None:
        return None
    context, admission = present
    admission.give_up_turn()
    seconds = context.time_remaining()
    return None if seconds is None else timedelta(seconds=seconds)


def handlers(
    service: ServiceDescriptor,
    servicer: object,
    authenticator: Authenticator,
    streams: Streams,
    limits: CallLimits,
    refusal_log: RefusalLog | None,
) -> grpc.GenericRpcHandler:
    """Serve each RPC in the proto. A servicer that lacks one, or its policy, fails here and not at the first call."""
    methods = {
        method.name: _Method(
            method, getattr(servicer, method.name), authenticator, streams, limits, refusal_log
        ).handler()
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, methods)


class _Method:
    def __init__(
        self,
        method: MethodDescriptor,
        run: Callable[..., Any],
        authenticator: Authenticator,
        streams: Streams,
        limits: CallLimits,
        refusal_log: RefusalLog | None,
    ) -> None:
        self._name = f"{method.containing_service.name}/{method.name}"
        self._is_stream = method.server_streaming
        self._streams = streams
        self._request_type = GetMessageClass(method.input_type)
        self._run = run
        self._policy: Policy = vars(run)["policy"]
        self._authenticator = authenticator
        self._limits = limits
        self._subjects = Subjects(method)
        self._call = partial(
            _Call, self._name, refusal_log, is_timed=not self._is_stream, is_routine=self._policy.is_routine
        )
        if self._policy.is_routine:
            telemetry.add_poll(f"/{method.containing_service.full_name}/{method.name}")
        self._load = self._policy.load or (Load.WAITING if self._is_stream or self._policy.may_wait else Load.ORDINARY)

    def handler(self) -> "grpc.RpcMethodHandler[bytes, bytes]":
        if self._is_stream:
            return grpc.unary_stream_rpc_method_handler(self._stream)
        return grpc.unary_unary_rpc_method_handler(self._unary)

    async def _unary(self, arguments: bytes, context: _Context) -> bytes:
        with self._call(arguments, context) as call:
            call.caller = caller = await self._authenticate(call)
            if not self._policy.admits(caller):
                if self._policy.empty_if_denied and not caller.agent:
                    return b""
                raise not_available()
            response: Message
            request = self._parse(arguments)
            call.subjects = self._subjects.of_request(request)
            _PRESENT_CALL.set((context, admission := self._admission(request, caller)))
            async with admission as has_waited:
                if has_waited:
                    await self._recheck(call, caller)
                if self._policy.may_wait:
                    with self._streams.open(partial(self._recheck_change, call, caller), ends_at_shutdown=False):
                        async with headers_sent_if_slow(context):
                            response = await self._run(request, caller)
                else:
                    response = await self._run(request, caller)
                call.subjects |= self._subjects.of_response(response)
                return bytes(response.SerializeToString())
        return await call.abort()

    async def _stream(self, arguments: bytes, context: _Context) -> AsyncIterator[bytes]:
        with self._call(arguments, context) as call:
            caller = await self._admit(call)
            request = self._parse(arguments)
            call.subjects = self._subjects.of_request(request)
            await context.send_initial_metadata(())  # See early_headers.py.
            with self._streams.open(partial(self._recheck, call, caller)):
                async with self._admission(request, caller), aclosing(self._run(request, caller)) as responses:
                    async for response in responses:
                        call.subjects |= self._subjects.of_response(response)
                        yield response.SerializeToString()
            return
        await call.abort()

    def _admission(self, request: Message, caller: Caller) -> Admission:
        return self._limits.admit(caller, self._load if isinstance(self._load, Load) else self._load(request))

    async def _authenticate(self, call: "_Call") -> Caller:
        if self._policy.users is Users.WITHOUT_TOKEN:
            return ANONYMOUS
        try:
            return await self._authenticator.authenticate(call.metadata)
        except Refused:
            # Only for the record: an expired token is a common cause of "my booking failed".
            call.caller = call.caller or self._authenticator.signed_for(call.metadata)
            raise

    async def _admit(self, call: "_Call") -> Caller:
        call.caller = await self._authenticate(call)
        if not self._policy.admits(call.caller):
            raise not_available()
        return call.caller

    async def _recheck(self, call: "_Call", original_caller: Caller) -> None:
        # The policy does not know all that the request needed, such as a priority. A repeat is judged afresh.
        if not (await self._admit(call)).has_all_rights_of(original_caller):
            raise Unavailable("Your rights have changed. Call again: nothing is lost.")

    async def _recheck_change(self, call: "_Call", original_caller: Caller) -> None:
        try:
            await self._recheck(call, original_caller)
        except BedkeeperError as error:
            # The request may have just been granted, so this is not a definite refusal.
            raise OutcomeUnknown(f"The call was stopped, and may have taken effect. {error.message}") from error

    def _parse(self, arguments: bytes) -> Message:
        try:
            return self._request_type.FromString(arguments)
        except DecodeError as error:
            raise InvalidArgument(f"The request is not a {self._request_type.DESCRIPTOR.full_name}.") from error


def _headers(context: _Context) -> dict[str, Any]:
    pairs = context.invocation_metadata() or ()
    headers = dict(pairs)
    if ACT_FOR in headers:
        # Joined as HTTP joins them, so a call that names two people is refused, and is not made for the last.
        headers[ACT_FOR] = ",".join(dict.fromkeys(str(value) for name, value in pairs if name == ACT_FOR))
    return headers


class _Call:
    """Logs and counts the block. It swallows an error, which `abort` then reports."""

    def __init__(
        self,
        method: str,
        refusal_log: RefusalLog | None,
        arguments: bytes,
        context: _Context,
        *,
        is_timed: bool,
        is_routine: bool,
    ) -> None:
        self._refusal_log = refusal_log
        self._is_routine = is_routine
        self._started = time.perf_counter()
        self._method, self._arguments, self._context, self._is_timed = method, arguments, context, is_timed
        self.metadata = _headers(context)
        self.caller: Caller | None = None
        self.subjects: dict[str, str] = {}
        self._trace_id = telemetry.enter_trace(self.metadata)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception):
            self._failure = error if isinstance(error, BedkeeperError) else self._fault(error)
            outcome = self._failure.reason
            self.subjects |= subjects_of_error(self._failure)
        else:
            outcome = "CANCELLED" if error else "OK"
        telemetry.describe_call(self.caller, outcome, self.subjects)
        # Once the answer is on its way.
        asyncio.get_running_loop().call_soon(self._record, outcome, time.perf_counter() - self._started)
        return isinstance(error, Exception)

    def _record(self, outcome: str, took: float) -> None:
        caller = self.caller
        metrics.calls_of(self._method, outcome).inc()
        if self._is_timed:
            metrics.latency_of(self._method).observe(took)
        # What a service asks on nobody's behalf is a poll or a chore.
        if outcome == "OK" and (self._is_routine or (caller and not caller.user.name)):
            return
        logs.call(
            caller=caller and caller.name,
            acted_by=(caller and caller.user.acted_by) or None,
            via=caller and caller.service,
            method=self._method,
            outcome=outcome,
            **self.subjects,
            duration_ms=round(took * 1000, 2),
            trace_id=self._trace_id,
            arguments_digest=hashlib.sha256(self._arguments).hexdigest()[:16],
            arguments_size=len(self._arguments),
        )

    async def abort(self) -> NoReturn:
        caller = self.caller
        # What a service is refused for a user reaches that user, if at all, as the refusal of their own call.
        is_users_own = caller and caller is not ANONYMOUS and caller.user.name and not caller.service
        if self._refusal_log and caller and is_users_own and isinstance(self._failure, Refused):
            self._refusal_log.add(caller.user, self._method, self._failure, self.subjects, self._trace_id)
        self._failure.metadata["trace_id"] = self._trace_id
        status = to_status(self._failure)
        # abort_with_status() would leave OK on the server span.
        await self._context.abort(status.code, status.details or "", status.trailing_metadata)

    def _fault(self, error: Exception) -> Internal:
        logs.fault("call_failed", error, method=self._method, trace_id=self._trace_id)
        return Internal(f"Bedkeeper hit a fault, and the call may have taken effect. Report trace {self._trace_id}.")
