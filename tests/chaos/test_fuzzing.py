"""Whatever a reader is given, it gives a result that can be used or a refusal that can be sent."""

import json
import re
from contextlib import suppress

import yaml
from hypothesis import given
from hypothesis import strategies as st

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.contract.job_retries import NEVER_RAN
from bedkeeper.contract.statuses import to_status
from bedkeeper.errors import InvalidDocument, LimitExceeded
from bedkeeper_common.probe_values import Unreadable
from bedkeeper_definitions.files import TEMPLATES, content_of, read_definition, template, tree_of
from bedkeeper_dispatch.rules import case_logs, lifecycle, outcomes, probes, verdicts
from bedkeeper_dispatch.rules.replies import is_worth_retrying, read_reply
from bedkeeper_inventory.assignments import assignments_of
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import AGENT_LAB, LAB, bed, device
from tests.support.fuzzing import fuzzing, garbled, spoiled

BENCH = bed(
    "bench",
    device("scope", "scope", connection={"broker": "r", "visa": "TCPIP::a::1::SOCKET"}, safe_state=["OFF"]),
    device(
        "dmm", "dmm", connection={"broker": "r", "serial": "/dev/x", "baud": 9600, "reads": ["A?"], "timeout": "2s"}
    ),
    device(
        "can",
        "can",
        channels=["a"],
        connection={"broker": "r", "can": "virtual", "channel": "c", "ids": {"a": "0x1-0x2"}},
    ),
)
MANIFEST = yaml.safe_load(LAB)
MANIFEST["beds"].append(json.loads(json.dumps(BENCH)))
DEFINITION = read_definition(template("bedkeeper"))
ATTEMPT = api.Attempt(
    request_id="j:1",
    payload_digest="d",
    not_after={"seconds": 9},
    journal_id="J",
    subject="S",
    task_id="t",
    probed=True,
)
CASE = {"case_id": "a", "result": "pass", "log": "end case: a\n", "log_stale": False, "sessions": {"lb0.txt": "x"}}
ECHO = {"ok": True, "request_id": "j:1", "sha256": "d", "bundle_sha256": "d", "task_id": "t"}
QUERY = {"ok": True, "gateway_time": 99, "gc_before": 1, "journal_id": "J", "subject": "S"}
ANSWERS = [
    {"ok": False, "stage": "lease", "reached_device": False, "error": "no lease"},
    QUERY | {"found": False},
    QUERY | ECHO | {"found": True, "state": "not_started", "reached_device": False},
    ECHO | {"channel": "ready", "ownership": "staging_directory", "cases": [CASE], "state": "done", "rc": 0},
    {"ok": True, "output": "Build: R1\nport0  192.0.2.1/24  up\n", "truncated": False},
]
RESPONSES = [{"result": {"structuredContent": answer}} for answer in ANSWERS]


def as_json(tree):
    return json.dumps(tree).encode()


def files_like(tree, content):
    return spoiled(tree).map(as_json) | garbled(content) | st.binary(max_size=20)


def require_sendable(refusal):
    assert to_status(refusal).details


def test_the_samples_that_are_spoiled_are_good():
    read_manifest(as_json(MANIFEST), report := Report())
    assert report.problems == []


@fuzzing
@given(files_like(MANIFEST, LAB))
def test_manifests(content):
    try:
        manifest = read_manifest(content, report := Report())
        if report.problems:
            raise report.refusal()
    except (InvalidDocument, LimitExceeded) as refusal:
        require_sendable(refusal)
    else:
        # Half a surrogate pair, which no answer could carry.
        assert not re.search(r"(?<!\\)\\ud[89a-f]", repr(manifest))
        assert all(each.name for one in manifest.beds.values() for each in one.devices)


@fuzzing
@given(files_like(yaml.load(AGENT_LAB, yaml.BaseLoader), AGENT_LAB))
def test_manifests_with_agents(content):
    try:
        manifest = read_manifest(content, report := Report())
        stored = read_manifest(content, Report(is_of_stored_file=True))
    except LimitExceeded as refusal:
        require_sendable(refusal)
        return
    assignments = assignments_of(stored)
    if report.problems:
        require_sendable(report.refusal())
    else:
        assert assignments == assignments_of(manifest)
    for each in (each for assignment in assignments.values() for one in assignment.beds for each in one.devices):
        assert not each.HasField("ssh") or all((each.ssh.host, each.ssh.port, each.ssh.user, each.ssh.secret))
        assert not each.HasField("power") or each.power.WhichOneof("method")
        assert re.fullmatch(r"|/dev/.+|(socket|telnet|rfc2217)://[^/?@]+:\d+", each.console.url)
        assert re.fullmatch(r"(\w[\w.-]*)?", each.power.program.name)


@fuzzing
@given(st.one_of(files_like(tree_of(template(name)), template(name)) for name in TEMPLATES))
def test_definitions(content):
    try:
        definition = read_definition(content)
    except InvalidDocument as refusal:
        require_sendable(refusal)
    else:
        # Certifying rewrites a definition in this way.
        assert read_definition(content_of(tree_of(content))) == definition
        for response in RESPONSES:
            read_every_way(read_reply(as_json(response), definition, evidence="e"), definition)


@fuzzing
@given(st.one_of(files_like(each, as_json(each)) for each in RESPONSES))
def test_gateway_replies(raw):
    reply = read_reply(raw, DEFINITION, evidence="e")
    submitted, queried, cases = read_every_way(reply, DEFINITION)
    answer = reply.value if isinstance(reply.value, dict) else {}
    echoes = answer.get("request_id") == "j:1" and answer.get("ok") is True
    for outcome in (submitted, queried):
        if outcome == api.OUTCOME_ACCEPTED:
            assert echoes
        if outcome in NEVER_RAN:
            is_absent = answer.get("found") is False and answer["journal_id"] == "J" and answer["gateway_time"] > 9
            assert is_absent or answer["reached_device"] is False
    if any(case.verdict == api.VERDICT_PASS for case in cases):
        assert (echoes, answer["task_id"], answer["channel"]) == (True, "t", "ready")


def read_every_way(reply, definition):
    certified = api.Premise.values()
    submitted = outcomes.after_submit(reply, ATTEMPT, definition, certified)
    queried = outcomes.after_query(reply, ATTEMPT, definition, certified) if reply.is_ok else None
    job = api.Job(
        reason=submitted.reason + (queried.reason if queried else ""),
        cases=verdicts.cases_of(reply, ATTEMPT, definition.results, certified, is_complete=True),
        side_effects=verdicts.side_effects(reply, reply, ATTEMPT, definition),
    )
    list(case_logs.logs_in(reply, definition.results, with_entries=True))
    lifecycle.run_state(reply, definition.status)
    is_worth_retrying(reply, definition)
    expected = probes.Expectation("R1", ["r1"], [])
    for probe in definition.probes.values():
        with suppress(Unreadable):
            values = probes.values_in(reply, probe, definition, Device())
            job.readings.add(values=values, mismatch=probes.mismatch(values, probe, Device(), expected))
    return submitted.outcome, queried and queried.outcome, job.cases
