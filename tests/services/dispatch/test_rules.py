"""What answers prove, and what a definition may say."""

import json
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.contract.enums import word_for
from bedkeeper_definitions.files import TEMPLATES, content_of, read_definition, template, tree_of
from bedkeeper_dispatch.rules import lifecycle, outcomes, verdicts
from bedkeeper_dispatch.rules.replies import read_reply

TREE = tree_of(template("bedkeeper"))
EFFECTS = [{"name": "flash", "marker": "FLASH"}, {"name": "erase", "marker": "ERASE"}, {"name": "heat"}]
DEFINITION = read_definition(content_of(TREE | {"side_effects": EFFECTS}))
ALL = [api.PREMISE_REQUESTS_RECORDED, api.PREMISE_DEADLINES_ENFORCED, api.PREMISE_RESULTS_BELONG]
ATTEMPT = api.Attempt(
    request_id="j:1",
    payload_digest="d",
    not_after={"seconds": 1000},
    journal_id="J",
    subject="S",
    task_id="t",
    probed=True,
)
QUERY = {"ok": True, "gateway_time": 1005.001, "gc_before": 999, "journal_id": "J", "subject": "S"}
RECORD = QUERY | {"found": True, "request_id": "j:1", "bundle_sha256": "d", "reached_device": False, "stage": "lease"}
CASE = {"case_id": "a", "result": "PASS", "log": "end case: a\n", "log_stale": False, "sessions": {"lb0.txt": "FLASH"}}
RESULTS = {"ok": True, "channel": "ready", "request_id": "j:1", "task_id": "t", "bundle_sha256": "d"}
RESULTS |= {"ownership": "staging_directory", "cases": [CASE, CASE | {"result": "fail"}]}


def reply(answer):
    return read_reply(json.dumps({"result": {"structuredContent": answer}}).encode(), DEFINITION, evidence="e")


def word(conclusion):
    return word_for(api.Outcome, conclusion.outcome) if conclusion else "ask again"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"ok": True, "request_id": "j:1", "sha256": "D", "task_id": "t"}, "accepted"),
        ({"ok": True, "request_id": "j:2", "sha256": "d", "task_id": "t"}, "unknown"),
        ({"ok": True, "request_id": "j:1", "sha256": "d"}, "unknown"),
        ({"ok": "true", "request_id": "j:1", "sha256": "d", "task_id": "t"}, "unknown"),
        ({"ok": False, "stage": "lease", "reached_device": False}, "target_rejected"),
        *(
            ({"ok": False, "stage": "lease", "reached_device": flag}, "unknown")
            for flag in (None, 0, "false", True, [])
        ),
        ({"ok": False, "stage": "new", "reached_device": False}, "unknown"),
        ({"ok": False, "stage": "lease", "reached_device": False, "request_id": "j:2"}, "unknown"),
        ({"ok": False, "error": "internal"}, "unknown"),
    ],
    ids=str,
)
def test_the_answer_to_a_submit(answer, expected):
    assert word(outcomes.after_submit(reply(answer), ATTEMPT, DEFINITION, ALL)) == expected


@pytest.mark.parametrize(
    ("answer", "certified", "expected"),
    [
        (RECORD | {"state": "started", "task_id": "t"}, [], "accepted"),
        (RECORD | {"state": "started", "task_id": "t", "bundle_sha256": "other"}, ALL, "unknown"),
        (RECORD | {"state": "received"}, ALL, "ask again"),
        (RECORD | {"state": "rejected"}, ALL[:1], "target_rejected"),
        (RECORD | {"state": "rejected", "reached_device": None}, ALL, "unknown"),
        (RECORD | {"state": "not_started"}, ALL[:1], "proven_not_executed"),
        (RECORD | {"state": "not_started", "journal_id": "restored"}, ALL, "unknown"),
        (RECORD | {"state": "collected"}, ALL, "unknown"),
        (QUERY | {"found": False}, ALL, "proven_not_executed"),
        (QUERY | {"found": False}, ALL[:1], "unknown"),
        (QUERY | {"found": False}, ALL[1:], "unknown"),
        (QUERY | {"found": False, "gateway_time": 1005}, ALL, "ask again"),
        (QUERY | {"found": False, "gc_before": 1000}, ALL, "unknown"),
        (QUERY | {"found": False, "gateway_time": float("inf")}, ALL, "unknown"),
        (QUERY | {"found": 0}, ALL, "unknown"),
    ],
)
def test_the_answer_to_a_query(answer, certified, expected):
    assert word(outcomes.after_query(reply(answer), ATTEMPT, DEFINITION, certified)) == expected


def judged(answer=RESULTS, attempt=ATTEMPT, certified=ALL, is_complete=True):
    return verdicts.cases_of(reply(answer), attempt, DEFINITION.results, certified, is_complete=is_complete)


def with_case(**changes):
    return {"answer": RESULTS | {"cases": [CASE | changes]}}


def test_with_every_condition_there_is_a_pass_and_a_fail():
    assert [(case.verdict, case.qualifiers) for case in judged()] == [
        (verdict, [api.QUALIFIER_LOCAL_OPS_NOT_EXCLUDED]) for verdict in (api.VERDICT_PASS, api.VERDICT_FAIL)
    ]
    assert judged(**with_case(result="SKIP"), certified=[])[0].verdict == api.VERDICT_SKIPPED
    assert [verdicts.is_success(judged()[:count], code) for count, code in ((1, 0), (1, 2), (2, 0), (0, 0))] == [
        True
    ] + [False] * 3


@pytest.mark.parametrize(
    ("missing", "change"),
    [
        ("run_completed", {"is_complete": False}),
        ("run_completed", {"answer": RESULTS | {"channel": "not_completed"}}),
        ("results_certified", {"certified": ALL[:2]}),
        ("request_id_matches", {"answer": RESULTS | {"request_id": "j:2"}}),
        ("task_id_matches", {"answer": RESULTS | {"task_id": None}}),
        ("digest_matches", {"answer": RESULTS | {"bundle_sha256": "other"}}),
        ("own_directory", {"answer": RESULTS | {"ownership": "none"}}),
        ("probes_passed", {"attempt": api.Attempt(request_id="j:1", payload_digest="d", task_id="t")}),
        ("log_fresh", with_case(log_stale=True)),
        ("log_fresh", with_case(log_stale=None)),
        ("end_marker", with_case(log="end case: ab\n")),
        ("known_result", with_case(result="MAYBE")),
    ],
)
def test_each_missing_condition_gives_no_verdict_and_is_named(missing, change):
    case = judged(**change)[0]
    assert (case.verdict, word_for(api.Condition, case.missing)) == (api.VERDICT_NO_VERDICT, missing)
    assert (api.QUALIFIER_INTEGRITY_UNPROVEN in case.qualifiers, bool(case.next_action), bool(case.raw_result)) == (
        True,
    ) * 3


@pytest.mark.parametrize(
    ("results", "tail", "reference"),
    [
        (RESULTS, "", "lb0.txt of a"),
        (RESULTS | {"channel": "not_completed"}, "", "lb0.txt of a"),
        ({"ok": True, "channel": "runner_lost"}, "FLASH", "the runner's output"),
        (RESULTS | {"task_id": "another"}, "", ""),
    ],
)
def test_side_effects_are_sighted_only_in_this_runs_logs_complete_or_not(results, tail, reference):
    effects = verdicts.side_effects(reply({"ok": True, "log_tail": tail}), reply(results), ATTEMPT, DEFINITION)
    first = api.SIGHTING_MARKER_FOUND if reference else api.SIGHTING_MARKER_NOT_FOUND
    assert [each.sighting for each in effects] == [first, api.SIGHTING_MARKER_NOT_FOUND, api.SIGHTING_NOT_VISIBLE]
    assert effects[0].reference == reference


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters(max_codepoint=0xDFFF), max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(list(CASE)), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from([*RECORD, *RESULTS, "state", "error"]), JSON, max_size=4))
def test_no_answer_breaks_the_readers_or_proves_anything_without_its_premises(noise):
    answer = reply(RECORD | RESULTS | {"state": "rejected"} | noise)
    for read in (outcomes.after_submit, outcomes.after_query):
        conclusion = read(answer, ATTEMPT, DEFINITION, [])
        assert word(conclusion) in ("unknown", "ask again")
        api.Job(reason=conclusion.reason if conclusion else "")
    assert {case.verdict for case in judged(answer.value, certified=[])} <= {api.VERDICT_NO_VERDICT}
    assert len(verdicts.side_effects(answer, answer, ATTEMPT, DEFINITION)) == 3


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_templates_are_valid_however_they_are_saved(name, encoding):
    saved = template(name).decode().replace("\n", "\r\n").encode(encoding)
    assert read_definition(saved) == read_definition(template(name))


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("credential", "hunter2", "never the key itself"),
        ("target", "https://me:hunter2@host/mcp", "no user or password"),
        ("receipt/stage", "stage", "starts with a slash"),
        ("probes/build/pattern", "(a)(b)", "one capture group"),
        ("probes/build/pattern", "(a{99999999999999})", "repeats or nests too much"),
        ("probes/build/pattern", "(" * 2000, "repeats or nests too much"),
        ("probes/build/expect", "${secret:x}", "expect is"),
        ("submit/bind", {"b": "bundle", "d": "digest", "u": "uploaded"}, "must bind request_id"),
        ("submit/bind", {"b": "bundle", "r": "request_id"}, "must bind uploaded and digest"),
        ("status/bind", {"t": "task_id", "b": "bundle"}, "cannot bind bundle"),
        ("request/tool", "case_submit", "repeated freely"),
        ("cancel/tool", "init_device", "refused_tools"),
        ("seats", [{"index": 0, "device": "a"}, {"index": 0, "device": "b"}], "same index"),
        ("retry_safety", "resend", "never_resend"),
    ],
)
def test_a_bad_definition_names_its_problem_and_no_secret(path, value, words):
    tree = part = deepcopy(TREE)
    *parents, last = path.split("/")
    for name in parents:
        part = part[name]
    part[last] = value
    with pytest.raises(errors.InvalidDocument) as raised:
        read_definition(content_of(tree))
    [problem] = raised.value.violations
    assert (problem.pointer.split("/")[1], words in problem.description) == (path.split("/")[0], True)
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize(
    "more",
    [
        *("seats: []", "x: &a [1]\ny: *a", "x: " + "[" * 99, "x: 'hunter2", "#" * 300_000, "? [a]\n: 1"),
        *("x: !!bool hunter2", "x: !!timestamp soon", 'x: "\\UFFFFFFFF"', 'changes: ["\\ud800"]', "x: 2026-13-45"),
    ],
    ids=lambda more: more[:20],
)
def test_yaml_that_is_ambiguous_or_past_a_limit_is_refused(more):
    with pytest.raises(errors.InvalidDocument) as raised:
        read_definition(template("bedkeeper") + more.encode())
    assert "hunter2" not in raised.value.message


def test_an_image_moves_with_its_job_and_goes_to_the_upgrade_that_the_job_allows():
    order = api.Order(kind=api.JOB_KIND_RUN, build="R2", image={"digest": "a" * 64, "size": 1, "name": "r2.bin"})
    job = api.Job(job_id="0" * 32, bed="a", outcome=api.OUTCOME_NOT_SENT, order=order)
    moved = lifecycle.successor(Record(job=job, placement={"owns_lease": True, "need": {"allow_upgrade": True}}))
    moved.job.bed, moved.job.outcome, moved.only_build_differs = "b", api.OUTCOME_NOT_SENT, True
    upgrade = lifecycle.successor(moved)
    assert (upgrade.job.order.kind, upgrade.job.order.image) == (api.JOB_KIND_UPGRADE, order.image)
    assert not upgrade.then.HasField("image")


def test_a_job_that_takes_anothers_place_is_as_old_as_that_one_when_a_restore_is_judged():
    job = api.Job(job_id="0" * 32, bed="a", outcome=api.OUTCOME_NOT_SENT, order={"kind": api.JOB_KIND_RUN})
    job.created_at.FromSeconds(100)
    moved = lifecycle.successor(Record(job=job, placement={"owns_lease": True}))
    moved.job.created_at.FromSeconds(200)
    assert lifecycle.requested_at(moved) == lifecycle.requested_at(Record(job=job))
