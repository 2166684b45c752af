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


@pytest.fixture(scope="module")
def collector():
    with ThreadPoolExecutor(2) as threads:
        server, collector = grpc.server(threads), Collector()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
        collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield collector
        server.stop(None).wait()


@pytest.fixture(scope="module")
def traced(postgres, collector, tmp_path_factory):
    """A booking and a job in the demo lab, which has then stopped and so sent all its spans."""
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "no_grpc_proxy": "127.0.0.1"}
    with running_lab("--demo", "--database-url", postgres.new_database(), env=settings) as lab:
        shell = Shell(lab.admin.env | settings)
        (suite := tmp_path_factory.mktemp("suite") / "test_it.py").write_text("def test_it(): print('confidential')")
        lab.job = shell.json("job", "submit", suite, "--build", "Edge_10_6_2", "--param", "a=confidential")
        lab.booking = shell.json("book", "--build", "Edge_10_6_2", "--note", "confidential")
        assert shell("book", "confidential").returncode == 1
        lab.logs = {path.stem: path.read_text() for path in (lab.state / "logs").iterdir()}
        lab.key = (lab.state / "secrets" / "bed-a-gateway").read_text()
    return lab


def test_one_job_is_one_trace_down_to_the_gateway_call(traced, collector):
    trace = [(service, span) for service, span in collector.spans if span.trace_id.hex() == traced.job["trace_id"]]
    ids = {span.span_id for _, span in trace}
    assert [service for service, span in trace if span.parent_span_id not in ids] == ["bedkeeper-cli"]
    assert [service for service, span in trace if span.name == "tools/call case_submit"].count(
        "bedkeeper-gateway-adapter"
    ) == 1
    assert traced.job["trace_id"] in traced.logs["demo-gateway"]
    assert [case["verdict"] for case in traced.job["cases"]] == ["pass"]


def test_no_span_or_log_holds_an_argument_or_a_secret(traced, collector):
    everything = str(collector.spans) + str(traced.logs)
    for secret in ("confidential", traced.admin.env["BEDKEEPER_TOKEN"], traced.key):
        assert secret not in everything


def test_one_booking_is_one_trace_from_the_client_to_sql(traced, collector):
    trace_id = traced.booking["trace_id"]
    logs = {name: traced.logs[name] for name in ("orchestrator", "inventory", "leases")}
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
