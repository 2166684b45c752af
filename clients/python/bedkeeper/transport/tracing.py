"""Sets up OpenTelemetry for one of Bedkeeper's own programs. A program that imports the client sets up its own.

The OTEL_* variables are often meant for another program, so none of them may stop this one.
"""

import logging
import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

_log = logging.getLogger(__name__)


def start_tracing(service_name: str, polls: Container[str] = ()) -> "TracerProvider | None":
    """Install a tracer provider if the standard variables name an exporter or an OTLP endpoint.

    `polls` has the paths of the RPCs that begin no trace.
    """
    has_endpoint = os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    named = os.getenv("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if has_endpoint else "")
    exporters = [name for name in map(str.strip, named.split(",")) if name not in ("", "none")]
    disabled = os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    # The client alone comes without the SDK.
    if not exporters or disabled or find_spec("opentelemetry.sdk") is None:
        return None
    try:
        provider = _provider(service_name, exporters, polls)
    except Exception as error:  # noqa: BLE001 (the SDK and each exporter raise what they like for a bad setting)
        _warn(str(error))
        return None
    trace.set_tracer_provider(provider)
    return provider


@cache
def tracer() -> trace.Tracer:
    """It follows a provider that the program installs later."""
    try:
        return trace.get_tracer("bedkeeper")
    except Exception:  # noqa: BLE001 (it loads whatever the variable names)
        _warn("the provider that OTEL_PYTHON_TRACER_PROVIDER names cannot be loaded")
        return trace.NoOpTracer()


@contextmanager
def noting_failure(span: trace.Span, exit_type: type[Any]) -> Iterator[None]:
    """Marks a command's span with the reason for its failure. An exit with code 0 is none."""
    try:
        yield
    except exit_type as ending:
        span.set_attribute("bedkeeper.exit_code", ending.exit_code)
        if ending.exit_code:
            span.set_status(trace.StatusCode.ERROR)
        raise
    except Exception as error:
        span.set_attribute("bedkeeper.outcome", getattr(error, "reason", None) or type(error).__name__)
        span.set_status(trace.StatusCode.ERROR)
        raise


def _provider(service_name: str, exporters: list[str], polls: Container[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from bedkeeper.transport.sampling import WithoutPolls
    from bedkeeper.transport.span_privacy import WithoutErrorText

    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: os.getenv("OTEL_SERVICE_NAME") or service_name}))
    provider.sampler = WithoutPolls(provider.sampler, polls)
    for exporter in [_exporter(name) for name in exporters]:
        provider.add_span_processor(BatchSpanProcessor(WithoutErrorText(exporter)))
    return provider


def _exporter(name: str) -> "SpanExporter":
    from importlib.metadata import distributions

    if name == "otlp":
        protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    points = (point for each in distributions() for point in each.entry_points)
    installed = {point.name: point for point in points if point.group == "opentelemetry_traces_exporter"}
    if name not in installed:
        raise LookupError(f"the exporter {name!r} is not installed")
    # Standard output is for the command's answer, which a script may be reading.
    exporter: SpanExporter = installed[name].load()(**{"out": sys.stderr} if name == "console" else {})
    return exporter


def _warn(cause: str) -> None:
    _log.warning("Bedkeeper sends no traces: %s. Check the OTEL_* variables.", cause.rstrip("."))
