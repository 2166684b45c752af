"""Spans as a real OTLP collector receives them."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.lab import Shell, running_lab


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        for batch in request.resource_spans:
            [service] = [each.value.string_value for each in batch.resource.attributes if each.key == "service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def collector():
    with ThreadPoolExecutor(2) as threads:
        server, collector = grpc.server(threads), Collector()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
        collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield collector
        server.stop(None).wait()


def test_one_booking_is_one_trace_from_the_client_to_sql(database_url, collector):
    traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "no_grpc_proxy": "127.0.0.1"}
    with running_lab("--database-url", database_url, env=traced) as lab:
        shell = Shell(lab.admin.env | traced)
        trace_id = shell.json("book", "--build", "Edge_10_6_2", "--note", "confidential")["trace_id"]
        assert shell("book", "confidential").returncode == 1
        logs = {name: lab.log(name) for name in ("orchestrator", "inventory", "leases")}

    trace = [(service, span) for service, span in collector.spans if span.trace_id.hex() == trace_id]
    by_id = {span.span_id: service for service, span in trace}
    assert [service for service, span in trace if span.parent_span_id not in by_id] == ["bedkeeper-cli"]
    hops = {(by_id.get(span.parent_span_id), service) for service, span in trace}
    assert hops >= {
        ("bedkeeper-cli", "bedkeeper-orchestrator"),
        ("bedkeeper-orchestrator", "bedkeeper-inventory"),
        ("bedkeeper-orchestrator", "bedkeeper-leases"),
    }
    statements = [(s, a.value.string_value) for s, span in trace for a in span.attributes if a.key == "db.statement"]
    assert {service for service, _ in statements} == {f"bedkeeper-{name}" for name in logs}
    # The grant and its confirmation, each one round trip.
    assert [sql for service, sql in statements if service == "bedkeeper-leases"] == ["SELECT leases.change($1)"] * 2
    assert all(trace_id in log for log in logs.values())
    everything = str(collector.spans) + str(logs)
    assert "confidential" not in everything
    assert lab.admin.env["BEDKEEPER_TOKEN"] not in everything
