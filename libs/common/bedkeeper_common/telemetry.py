"""Traces inside a service. With no exporter set there are no spans, but a trace id still links the call logs."""

import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

import grpc
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bedkeeper.transport.tracing import start_tracing
from bedkeeper_common.callers import Caller

_TRACEPARENT = "traceparent"
_TRACE_ID_DIGITS = 32
_trace_id: ContextVar[str] = ContextVar("trace_id", default="")
_is_tracing = False
_polls: set[str] = set()


@contextmanager
def instrumented(service: str, *, has_database: bool = True) -> Iterator[list[grpc.aio.ServerInterceptor]]:
    """Trace gRPC and SQL if the standard OTEL_* variables name an exporter. Gives the server's interceptors."""
    provider = start_tracing(f"bedkeeper-{service}", _polls)
    if provider is None:
        yield []
        return
    global _is_tracing
    _is_tracing = True
    # Here, as they take a sixth of a service's start.
    from opentelemetry.instrumentation import grpc as grpc_instrumentation
    from opentelemetry.instrumentation.grpc import filters

    if has_database:
        from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor

        AsyncPGInstrumentor().instrument()  # type: ignore[no-untyped-call]
    grpc_instrumentation.GrpcAioInstrumentorClient().instrument()  # type: ignore[no-untyped-call]
    try:
        yield [grpc_instrumentation.aio_server_interceptor(filter_=filters.negate(filters.health_check()))]  # type: ignore[no-untyped-call]
    finally:
        provider.shutdown()


def add_poll(method_path: str) -> None:
    _polls.add(method_path)


def describe(**facts: str) -> None:
    """Put facts on the current span, under the names that they have in a log line."""
    if _is_tracing:
        trace.get_current_span().set_attributes({f"bedkeeper.{name}": value for name, value in facts.items() if value})


def describe_call(caller: Caller | None, outcome: str, subjects: Mapping[str, str]) -> None:
    if not _is_tracing:
        return
    if caller:
        describe(user=caller.name, acted_by=caller.user.acted_by)
    describe(outcome=outcome, **subjects)
    # The instrumentation marks only faults, and an operator looks for the span that explains a refusal.
    if outcome not in ("OK", "CANCELLED"):
        trace.get_current_span().set_status(trace.StatusCode.ERROR)


def untraced() -> AbstractContextManager[None]:
    if not _is_tracing:
        return nullcontext()
    from opentelemetry.instrumentation.utils import suppress_instrumentation

    return suppress_instrumentation()


def enter_trace(metadata: Mapping[str, str | bytes]) -> str:
    """Note the trace that the current call belongs to: its span's, its caller's, or a new one."""
    trace_id = trace.get_current_span().get_span_context().trace_id if _is_tracing else 0
    if not trace_id and _TRACEPARENT in metadata:
        with suppress(ValueError, IndexError):
            trace_id = int(str(metadata[_TRACEPARENT]).split("-")[1][:_TRACE_ID_DIGITS], 16)
    _trace_id.set(hex_id := f"{trace_id or random.getrandbits(128):032x}")
    return hex_id


def current_trace_id() -> str:
    return _trace_id.get()


def current_traceparent() -> str:
    carrier = dict(outgoing_metadata())
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get(_TRACEPARENT, "")


@contextmanager
def span(name: str, traceparent: str | None = None) -> Iterator[None]:
    """A span of the current trace, or of one that an earlier call began."""
    carrier = {_TRACEPARENT: traceparent or ""}
    parent = TraceContextTextMapPropagator().extract(carrier) if traceparent else None
    tracer = trace.get_tracer("bedkeeper")
    with tracer.start_as_current_span(name, parent, record_exception=False, set_status_on_exception=False):
        if traceparent:
            enter_trace(carrier)
        yield


def outgoing_metadata() -> list[tuple[str, str]]:
    """Passes the trace id on when no instrumentation does."""
    if not _is_tracing:
        return [_traceparent(_trace_id.get(), is_sampled=True)] if _trace_id.get() else []
    from opentelemetry.instrumentation.utils import is_instrumentation_enabled

    if is_instrumentation_enabled():
        return []
    # With no header, the other service would begin a trace of its own for each untraced call.
    return [_traceparent(_trace_id.get() or f"{random.getrandbits(128):032x}", is_sampled=False)]


def _traceparent(trace_id: str, *, is_sampled: bool) -> tuple[str, str]:
    return _TRACEPARENT, f"00-{trace_id}-{random.getrandbits(64) or 1:016x}-0{is_sampled:d}"


@contextmanager
def continuing(headers: Mapping[str, str]) -> Iterator[None]:
    """Spans that begin in the block belong to the trace of an HTTP request."""
    token = context.attach(TraceContextTextMapPropagator().extract({_TRACEPARENT: headers.get(_TRACEPARENT, "")}))
    try:
        yield
    finally:
        context.detach(token)
