"""Spans as a real OTLP collector receives them."""

from types import SimpleNamespace

import pytest

from bedkeeper import errors
from tests.support.lab import Shell
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def traced(shared_compose, tmp_path_factory):
    """A job and a booking, by a command that sends its spans too."""
    lab = shared_compose
    exporting = {name: value for name, value in lab.processes["leases"][0].env.items() if "otel" in name.lower()}
    shell = Shell(lab.alice.env | exporting | {"no_grpc_proxy": "127.0.0.1"})
    (suite := tmp_path_factory.mktemp("suite") / "test_it.py").write_text("def test_it(): print('confidential')")
    job = shell.json("job", "submit", suite, "--build", "Edge_10_6_2", "--param", "a=confidential")
    booking = shell.json("book", "--build", "Edge_10_6_2", "--note", "confidential")
    shell.ok("release", booking["bed"])
    assert shell("book", "confidential").returncode == 1
    return SimpleNamespace(job=job, booking=booking)


def facts_of(span):
    return {a.key.split(".")[1]: a.value.string_value for a in span.attributes if a.key.startswith("bedkeeper.")}


def whole_trace(lab, trace_id, is_complete):
    """Once each span's parent has come too."""

    def arrived():
        trace = [(service, span) for service, span in lab.collector.spans if span.trace_id.hex() == trace_id]
        ids = {span.span_id for _, span in trace}
        roots = [service for service, span in trace if span.parent_span_id not in ids]
        return roots == ["bedkeeper-cli"] and is_complete(trace) and trace

    return wait_until(arrived, "the trace", interval=0.2)


def test_one_job_is_one_trace_down_to_the_gateway_call(traced, compose):
    def submits(trace):
        return [service for service, span in trace if span.name == "tools/call case_submit"]

    assert submits(whole_trace(compose, traced.job["trace_id"], submits)).count("bedkeeper-gateway-adapter") == 1
    assert traced.job["trace_id"] in compose.gateway.log
    assert [case["verdict"] for case in traced.job["cases"]] == ["pass"]


def test_one_booking_is_one_trace_from_the_client_to_sql(traced, compose):
    def statements(trace):
        return [(s, a.value.string_value) for s, span in trace for a in span.attributes if a.key == "db.statement"]

    def of_leases(trace):
        return [sql for service, sql in statements(trace) if service == "bedkeeper-leases"]

    names, trace_id = ("orchestrator", "inventory", "leases"), traced.booking["trace_id"]
    services = {f"bedkeeper-{name}" for name in names}
    trace = whole_trace(compose, trace_id, lambda t: dict(statements(t)).keys() == services and of_leases(t)[1:])
    by_id = {span.span_id: service for service, span in trace}
    assert {(by_id.get(span.parent_span_id), service) for service, span in trace} >= {
        ("bedkeeper-cli", "bedkeeper-orchestrator"),
        ("bedkeeper-orchestrator", "bedkeeper-inventory"),
        ("bedkeeper-orchestrator", "bedkeeper-leases"),
    }
    # The grant and its confirmation, each one round trip.
    assert ["leases.change" in sql for sql in of_leases(trace)] == [True, True]
    assert all(trace_id in compose.processes[name][0].log for name in names)


def test_spans_say_whose_job_it_is_and_polls_begin_no_trace(traced, compose):
    trace = whole_trace(compose, traced.job["trace_id"], lambda trace: "job" in (span.name for _, span in trace))
    spans = {(service.removeprefix("bedkeeper-"), span.name): span for service, span in trace if facts_of(span)}
    [root] = [span for _, span in trace if not span.parent_span_id]
    assert (root.name, root.status.code) == ("bedkeeper job submit", 0)
    subjects = {"user": "alice"} | {name: traced.job[name] for name in ("bed", "lease_id", "job_id")}
    assert facts_of(spans["dispatch", "job"]) == subjects | {"outcome": "accepted"}
    assert facts_of(spans["dispatch", "CreateJob"]) == subjects | {"outcome": "OK", "run_id": traced.job["run_id"]}
    assert "tools/call case_status" not in {span.name for _, span in trace}

    everything = list(compose.collector.spans)
    roots = {span.name for _, span in everything if not span.parent_span_id}
    assert not roots & {"GetTrust", "Heartbeat", "CallTool", "SELECT", "initialize", "tools/call case_submit"}

    def failed_bookings():
        return [span for _, span in compose.collector.spans if span.name == "bedkeeper book" and span.status.code]

    assert [facts_of(span) for span in wait_until(failed_bookings)] == [{"outcome": "NOT_FOUND"}]


def test_no_span_or_log_holds_an_argument_or_a_secret(traced, compose):
    whole_trace(compose, traced.job["trace_id"], lambda trace: "job" in (span.name for _, span in trace))
    spans = b"".join(span.SerializeToString() for _, span in compose.collector.spans).decode(errors="replace")
    everything = spans + compose.gateway.log + "".join(log.read_text() for log in compose.folder.glob("*.log"))
    password = compose.containers["postgres"].env["POSTGRES_PASSWORD"]
    for secret in ("confidential", compose.alice.env["BEDKEEPER_TOKEN"], compose.gateway.key, password):
        assert secret not in everything


def test_an_error_names_the_trace_of_the_call_that_failed_in_each_service(compose):
    with compose.alice.client() as alice, pytest.raises(errors.NotFound) as refusal:
        alice.book("no-such-bed")
    trace_id = refusal.value.metadata["trace_id"]

    def failed_in():
        return {s for s, span in compose.collector.spans if span.trace_id.hex() == trace_id and span.status.code}

    wait_until(lambda: failed_in() >= {"bedkeeper-orchestrator"}, "the failed span", interval=0.2)
    assert all(trace_id in compose.processes[name][0].log for name in ("orchestrator", "inventory"))
    printed = compose.alice("book", "no-such-bed").stderr.partition("The trace id was ")[2].strip()
    assert len(printed) == len(trace_id)
    wait_until(lambda: f"trace {printed}" in compose.alice.ok("refusals"), "the refusal to be listed")
