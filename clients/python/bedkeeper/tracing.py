"""Sets up OpenTelemetry for one of Bedkeeper's own programs. A program that imports the client sets up its own."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from bedkeeper.errors import InvalidArgument

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def start_tracing(service_name: str) -> "TracerProvider | None":
    """Install a tracer provider if the standard variables name an exporter or an OTLP endpoint."""
    has_endpoint = os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    exporter = os.getenv("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if has_endpoint else "none")
    disabled = os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    # The client alone comes without the SDK, and must work where these variables are meant for another program.
    if exporter == "none" or disabled or find_spec("opentelemetry.sdk") is None:
        return None

    from importlib.metadata import entry_points

    from opentelemetry import trace
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from bedkeeper.span_privacy import WithoutErrorText

    if exporter == "otlp":
        protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        exporter = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    installed = entry_points(group="opentelemetry_traces_exporter")
    if exporter not in installed.names:
        raise InvalidArgument(f"The trace exporter {exporter!r} is not installed. Check OTEL_TRACES_EXPORTER.")
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: os.getenv("OTEL_SERVICE_NAME") or service_name}))
    provider.add_span_processor(BatchSpanProcessor(WithoutErrorText(installed[exporter].load()())))
    trace.set_tracer_provider(provider)
    return provider
