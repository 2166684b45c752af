"""Traces inside a service. With no exporter set there are no spans, but a trace id still links the call logs."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar

import grpc
from opentelemetry import trace
from opentelemetry.instrumentation import grpc as grpc_instrumentation
from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor
from opentelemetry.instrumentation.grpc import filters
from opentelemetry.instrumentation.utils import suppress_instrumentation

from bedkeeper.tracing import start_tracing

_TRACEPARENT = "traceparent"
_TRACE_ID_DIGITS = 32
_trace_id: ContextVar[str] = ContextVar("trace_id", default="")


@contextmanager
def instrumented(service: str) -> Iterator[list[grpc.aio.ServerInterceptor]]:
    """Trace gRPC and SQL if the standard OTEL_* variables name an exporter. Gives the server's interceptors."""
    provider = start_tracing(f"bedkeeper-{service}")
    if provider is None:
        yield []
        return
    AsyncPGInstrumentor().instrument()  # type: ignore[no-untyped-call]
    grpc_instrumentation.GrpcAioInstrumentorClient().instrument()  # type: ignore[no-untyped-call]
    # Polls would bury the traces that people look for.
    polls = filters.any_of(filters.health_check(), filters.method_name("GetTrust"))
    try:
        yield [grpc_instrumentation.aio_server_interceptor(filter_=filters.negate(polls))]  # type: ignore[no-untyped-call]
    finally:
        provider.shutdown()


def untraced() -> AbstractContextManager[None]:
    return suppress_instrumentation()


def enter_trace(metadata: Mapping[str, str | bytes]) -> str:
    """Note the trace that the current call belongs to: its span's, its caller's, or a new one."""
    trace_id = trace.get_current_span().get_span_context().trace_id
    if not trace_id:
        with suppress(ValueError, IndexError):
            trace_id = int(str(metadata.get(_TRACEPARENT, "")).split("-")[1][:_TRACE_ID_DIGITS], 16)
    _trace_id.set(trace.format_trace_id(trace_id or secrets.randbits(128)))
    return _trace_id.get()


def current_trace_id() -> str:
    return _trace_id.get()


def outgoing_metadata() -> list[tuple[str, str]]:
    """Passes the trace id on when no instrumentation does."""
    if trace.get_current_span().get_span_context().is_valid or not _trace_id.get():
        return []
    return [(_TRACEPARENT, f"00-{_trace_id.get()}-{secrets.token_hex(8)}-01")]
