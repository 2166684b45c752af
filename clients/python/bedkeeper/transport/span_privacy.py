"""Keeps arguments out of spans. The instrumentations copy error messages into them, and those quote arguments."""

from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import Status


class WithoutErrorText(SpanExporter):
    """Exports spans with their status code but without its description or their exception events."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([_scrubbed(span) for span in spans])

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _scrubbed(span: ReadableSpan) -> ReadableSpan:
    return ReadableSpan(
        # A viewer cuts a name short, and all full paths begin alike. The attribute rpc.service has the rest.
        name=span.name.rpartition("/")[2] if span.name.startswith("/bedkeeper.api.") else span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=span.attributes,
        events=[event for event in span.events if event.name != "exception"],
        links=span.links,
        kind=span.kind,
        status=Status(span.status.status_code),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
