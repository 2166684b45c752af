"""A request runs at most once, and the journal can always say whether it did."""

import hashlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import psutil
import pytest

from tests.support.gateway import PASSING, WAITING, in_seconds, request_for, running_gateway, zipped
from tests.support.waiting import wait_until


def test_a_submit_with_a_request_id_is_recorded_and_one_without_only_runs(caller, starts):
    receipt = caller.submit(request_id="job:1")
    digest = hashlib.sha256(zipped(PASSING)).hexdigest()
    assert (receipt["request_id"], receipt["sha256"], receipt["subject"]) == ("job:1", digest, "run:alice/job")
    record = caller("case_request", request_id="job:1")
    assert (record["state"], record["task_id"], record["xlsx_sha256"]) == ("started", receipt["task_id"], digest)
    assert (record["reached_device"], record["journal_id"]) == (True, receipt["journal_id"])
    assert caller.results(receipt)["request_id"] == "job:1"

    unrecorded = caller.submit(request_id=None, not_after=None)
    assert (unrecorded["request_record"], caller.results(unrecorded)["summary"], starts()) == ("none", "passed", 2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"request_id": None},
        {"not_after": None},
        {"not_after": "2099-01-01T00:00:00"},
        {"not_after": 4102444800},
        {"request_id": "a b"},
        {"request_id": "a\n"},
        {"request_id": "a" * 129},
        {"time_limit": 5},
        {"args": ["a\0"]},
    ],
    ids=str,
)
def test_malformed_arguments_are_refused_at_admission(caller, starts, arguments):
    answer = caller.submit(**arguments)
    assert (answer["stage"], answer["reached_device"], starts()) == ("admission", False, 0)


def test_simultaneous_submits_of_one_id_start_one_runner_and_get_one_answer(gateway, caller, starts):
    request = request_for()
    gateway.steer("slow")
    with ThreadPoolExecutor(4) as threads:
        # All four are inside the gateway before any can be admitted, and none is answered before the runner starts.
        with closing(sqlite3.connect(gateway.layout.journal, isolation_level=None)) as sql:
            sql.execute("BEGIN IMMEDIATE")
            answers = [threads.submit(caller.leased, "case_submit", **request) for _ in range(4)]
            opened = psutil.Process(gateway.process.pid).open_files
            wait_until(lambda: sum(file.path == str(gateway.layout.journal) for file in opened()) == 4)
        wait_until(lambda: caller("case_request", request_id=request["request_id"]).get("state") == "starting")
        assert not any(each.done() for each in answers)
        gateway.steer("slow", None)
    first, *others = [each.result() for each in answers]
    assert (others, caller.results(first)["summary"], starts()) == ([first] * 3, "passed", 1)


def test_a_repeat_gets_the_stored_receipt_or_refusal_even_after_the_lease_has_ended(caller, starts):
    requests = [request_for(), request_for({"test_it.py": "# reboot"})]
    answers = [caller.leased("case_submit", **each) for each in requests]
    caller.results(answers[0])
    caller.leased("lease_release")

    assert [caller("case_submit", **each) for each in requests] == answers
    assert (answers[1]["stage"], starts()) == ("precheck", 1)


def test_other_bytes_options_or_another_subject_are_refused_and_learn_nothing(gateway, caller, starts):
    request, other = request_for(), gateway.caller("bob")
    receipt = caller.leased("case_submit", **request)
    caller.results(receipt)
    refusals = [
        caller.submit(WAITING, request_id=request["request_id"]),
        caller.leased("case_submit", **request, args=["-x"]),
        other("case_submit", **request),
    ]
    assert refusals == [refusals[0]] * 3
    assert refusals[0].keys() == {"ok", "error", "stage", "reached_device"}
    assert (refusals[0]["stage"], caller.leased("case_submit", **request), starts()) == ("admission", receipt, 1)

    theirs, nobodys = (other("case_request", request_id=each) for each in (request["request_id"], "unused"))
    assert theirs | {"gateway_time": 0} == nobodys | {"gateway_time": 0}
    for tool in ("case_status", "case_results", "case_cancel"):
        assert other(tool, task_id=receipt["task_id"]) == other(tool, task_id="../..")


@pytest.mark.parametrize(
    ("stage", "arguments"),
    [
        ("admission", {"bundle_b64": "not base64!"}),
        ("admission", {"not_after": "2020-01-01T00:00:00Z"}),
        ("lease", {"token": "wrong"}),
        ("precheck", {"bundle": {"steps/one.txt": "show version\nreboot\n"}}),
        ("precheck", {"args": ["--then", "reboot"]}),
        ("precheck", {"time_limit_s": 10**9}),
        ("bed_busy", {}),
        ("staging", {"bundle_sha256": "0" * 64}),
        ("staging", {"bundle": {"a": "", "a/b": ""}}),
    ],
    ids=str,
)
def test_a_refusal_names_its_stage_is_recorded_and_starts_no_runner(gateway, caller, stage, arguments):
    if stage == "bed_busy":
        caller.submit(WAITING)
    before, answer = gateway.runner_starts(), caller.submit(**arguments)
    record = caller("case_request", request_id=answer["request_id"])
    line = next(each for each in reversed(gateway.audit_lines()) if each.get("request_id") == answer["request_id"])
    assert [(each["stage"], each["reached_device"]) for each in (answer, record, line)] == [(stage, False)] * 3
    assert (record["state"], gateway.runner_starts()) == ("rejected", before)


@pytest.mark.whole_lab
def test_a_runner_that_cannot_be_launched_is_refused_and_frees_the_bed():
    with running_gateway('[runner]\ncommand = ["no-such-program"]') as gateway:
        caller = gateway.caller().take_lease()
        answer = caller.submit()
        assert (answer["stage"], answer["reached_device"], gateway.runner_starts()) == ("launch", False, 0)
        assert "There is no program no-such-program" in answer["error"]
        assert caller("case_request", request_id=answer["request_id"])["state"] == "not_started"
        assert not caller("lease_status")["bed_busy"]
        assert not caller.leased("env_prepare")["ready"]


def test_not_found_after_the_deadline_is_never_followed_by_an_admission(caller):
    outcomes = []
    for round_ in range(24):
        request = request_for(not_after=in_seconds(0.004 * round_), bundle_sha256="0" * 64)
        both_ready = threading.Barrier(2)

        def write(request=request, both_ready=both_ready):
            both_ready.wait()
            return caller.leased("case_submit", **request)

        with ThreadPoolExecutor(1) as threads:
            writer, deadline = threads.submit(write), datetime.fromisoformat(request["not_after"]).timestamp()
            both_ready.wait()
            while (seen := caller("case_request", request_id=request["request_id"]))["gateway_time"] <= deadline:
                pass
        # The wrong digest stops a request that was admitted at staging, which keeps the bed free for the next round.
        outcomes.append((seen["found"], writer.result()["stage"]))
    assert (False, "staging") not in outcomes


@pytest.mark.whole_lab
def test_a_request_that_was_not_found_stays_refused_when_the_clock_steps_back_and_across_a_restart():
    with running_gateway() as gateway:
        caller, requests = gateway.caller(), [request_for(not_after=in_seconds(60)) for _ in range(2)]
        gateway.steer("clock", 120)
        seen = caller("case_request", request_id=requests[0]["request_id"])
        gateway.steer("clock", None)
        assert not seen["found"]
        assert caller.take_lease().leased("case_submit", **requests[0])["stage"] == "admission"
        gateway.kill()
        gateway.start()
        assert caller.leased("case_submit", **requests[1])["stage"] == "admission"
        assert caller("case_request", request_id="any")["gateway_time"] >= seen["gateway_time"]
        assert gateway.runner_starts() == 0
        assert "The clock has stepped back" in gateway.command("check").stdout

        # The clock is two minutes behind, and still a deadline passes and a lease runs down.
        left = caller("lease_status")["expires_in_s"]
        deadline = caller("case_request", request_id="any")["gateway_time"] + 0.5
        wait_until(lambda: caller("case_request", request_id="any")["gateway_time"] > deadline, timeout=30)
        wait_until(lambda: caller("lease_status")["expires_in_s"] < left, timeout=30)
