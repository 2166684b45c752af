"""Each run is reported as what it is, and only from its own folder."""

import io
import json
import os
import signal
import tarfile

import psutil
import pytest

from bedkeeper_simulation.devices import Device
from tests.support.gateway import WAITING, processes_of, running_gateway, words
from tests.support.lab import is_gone
from tests.support.waiting import wait_until

EVERY_KIND = """
import pytest

@pytest.fixture
def broken(): raise OSError("no link")

@pytest.fixture
def untidy():
    yield
    raise OSError("left dirty")

def test_passes(): print("said while passing")
def test_fails(): assert 1 == 2
def test_is_skipped(): pytest.skip("no cable")
def test_errors(broken): pass
def test_passes_and_then_errors(untidy): pass
def test_fails_and_then_errors(untidy): assert False
@pytest.mark.xfail
def test_is_expected_to_fail(): assert False
@pytest.mark.parametrize("text", ["a/b <ü>"])
def test_with(text): pass
"""


def test_every_kind_of_case_is_reported_as_what_it_is(caller):
    results = caller.run({"suite/test_it.py": EVERY_KIND})
    assert words(results) == {
        "test_passes": "PASS",
        "test_fails": "FAIL",
        "test_is_skipped": "SKIP",
        "test_errors": "ERROR",
        "test_passes_and_then_errors": "ERROR",
        "test_fails_and_then_errors": "FAIL",
        "test_is_expected_to_fail": "SKIP",
        "test_with[a/b <\\xfc>]": "PASS",
    }
    assert [results[name] for name in ("channel", "summary", "ownership")] == ["ready", "failed", "staging_directory"]
    for case in results["cases"]:
        assert case["log"].endswith(f"end case: {case['case_id']}\n")
        assert (case["log_stale"], case["log"].count("said while passing")) == (False, case == results["cases"][0])


@pytest.mark.parametrize(
    ("source", "channel", "summary", "cases"),
    [
        ("import no_such_module", "ready", "error", {"test_it": "ERROR"}),
        ("", "ready", "no_cases", {}),
        ("import pytest\ndef test_a(): pytest.skip()", "ready", "skipped", {"test_a": "SKIP"}),
        (
            "def test_a(): pass\ndef test_b(): raise KeyboardInterrupt",
            "ready",
            "error",
            {"test_a": "PASS", "test_b": None},
        ),
        ("import os\ndef test_a(): os._exit(0)", "missing_after_done", None, {"test_a": None}),
        ("import os\ndef test_a(): os.kill(os.getpid(), 9)", "runner_lost", None, {"test_a": None}),
    ],
    ids=["collection error", "no tests", "all skipped", "interrupted", "no report", "killed"],
)
def test_a_run_that_goes_wrong_is_no_pass(caller, source, channel, summary, cases):
    results = caller.run({"test_it.py": source})
    assert (results["channel"], results.get("summary"), words(results)) == (channel, summary, cases)


@pytest.mark.parametrize(
    ("stop", "args", "expected"),
    [
        ("pytest.exit('gone', returncode=0)", [], ["PASS", None, None]),
        ("request.addfinalizer(lambda: pytest.exit('gone', returncode=0))", [], ["PASS", None, None]),
        ("assert False", ["-x"], ["PASS", "FAIL", None]),
        ("os._exit(0)", [], [None, None, None]),
        ("os._exit(0)", ["-p", "xdist", "-n1", "--max-worker-restart=0"], ["PASS", "ERROR", None]),
        ("pass", ["--setup-only"], [None, None, None]),
    ],
    ids=["exit", "exit in a teardown", "first failure", "sudden end", "crashed worker", "no test is called"],
)
def test_the_cases_that_did_not_finish_are_listed_and_it_is_no_success(caller, stop, args, expected):
    source = (
        f"import os, pytest\ndef test_a(): pass\ndef test_b(request): {stop}\ndef test_c(): pass\ndef test_d(): 1 / 0"
    )
    results = caller.run({"suite/test_it.py": source}, args=[*args, "-k", "not test_d"])
    ids = [f"suite/test_it.py::test_{letter}" for letter in "abc"]
    assert [(case["case_id"], case["result"]) for case in results["cases"]] == list(zip(ids, expected, strict=True))
    assert results.get("summary") != "passed"
    assert "end case" not in results["cases"][2]["log"]


def test_a_cancelled_run_has_no_results_and_frees_the_bed(gateway, caller):
    receipt = caller.submit(WAITING)
    gateway.waiting_task()
    assert caller("case_results", task_id=receipt["task_id"])["channel"] == "not_completed"
    caller("case_cancel", task_id=receipt["task_id"])
    results = caller.results(receipt)
    assert (results["state"], results["channel"], words(results)) == (
        "cancelled",
        "not_completed",
        {"test_waits": None},
    )
    assert not caller("lease_status")["bed_busy"]


@pytest.mark.whole_lab
def test_a_hung_run_that_ignores_signals_is_killed_for_its_time():
    hang = "trap '' INT TERM; setsid sleep 600 & echo yes > ../waiting; wait"
    with running_gateway(f'[runner]\ntime_to_stop = "0.5s"\ncommand = ["sh", "-c", "{hang}"]') as gateway:
        caller = gateway.caller().take_lease()
        results = caller.run(time_limit_s=2)
        files = gateway.layout.task(results["task_id"])
        assert (results["state"], results["channel"], "cases" in results) == ("timed_out", "not_completed", False)
        assert (files.work / "waiting").exists()
        assert {"name": "sleep", "cwd": str(files.bundle)} not in [
            each.info for each in psutil.process_iter(["name", "cwd"])
        ]


@pytest.mark.whole_lab
def test_what_outlives_a_killed_runner_keeps_the_bed_busy():
    script = "(echo yes > ../waiting; until [ -e ../go ]; do sleep 0.05; done) & wait"
    with running_gateway(f'[runner]\ncommand = ["sh", "-c", "{script}"]\n[isolation]\nmethod = "none"') as gateway:
        caller = gateway.caller().take_lease()
        receipt, files = caller.submit(), gateway.waiting_task()
        command = processes_of(files)[0]
        try:
            os.kill(int(files.start_marker.read_text()), signal.SIGKILL)
            results = caller.results(receipt)
            assert (results["state"], results["channel"], caller.submit()["stage"]) == (
                "lost",
                "runner_lost",
                "bed_busy",
            )
            wait_until(lambda: is_gone(command))
        finally:
            gateway.let_go()
        wait_until(lambda: not caller("lease_status")["bed_busy"])


def test_two_runs_of_one_bundle_never_mix_and_a_planted_report_is_ignored(gateway, caller):
    source = """
def test_it(bed):
    print("run", bed.parameters["n"])
    assert bed.parameters["n"] == "1"
"""
    contexts = [{"schema": "bedkeeper-context@1", "bed": "bed-a", "parameters": {"n": n}} for n in "12"]
    first, second = (caller.run({"test_it.py": source}, context=each) for each in contexts)
    assert [(each["summary"], "run 1" in each["cases"][0]["log"]) for each in (first, second)] == [
        ("passed", True),
        ("failed", False),
    ]

    passed = gateway.layout.task(first["task_id"]).report
    for folder in (gateway.layout.work, gateway.layout.state):
        (folder / "report.xml").write_bytes(passed.read_bytes())
    for planting in (
        f"os.symlink({str(passed)!r}, '../out/report.xml')",
        f"os.link({str(passed)!r}, '../out/report.xml')",
    ):
        bundle = {
            "conftest.py": f"import os\ntry: {planting}\nfinally: os._exit(0)",
            "out/report.xml": passed.read_bytes(),
        }
        assert caller.run(bundle)["channel"] == "missing_after_done"
    for folder in (gateway.layout.work, gateway.layout.state):
        (folder / "report.xml").unlink()


def test_a_bundle_reads_its_context_and_logins_and_no_password_comes_back(gateway, caller):
    source = """
import json, os, pytest
def test_it(bed):
    with pytest.raises(Exception, match="no token"):
        bed.instrument("psu0")
    assert "A_SECRET_OF_THE_GATEWAY" not in os.environ
    assert json.load(open(os.environ["BEDKEEPER_CONTEXT"]))["bed"] == bed.bed == "bed-a"
    assert bed.devices[0].addresses[0] == "192.0.2.10/26"
    password = json.load(open(os.environ["BEDKEEPER_LOGINS"]))["lb0"]["password"]
    print((password + "\\n") * 100_000)
    assert not password
"""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("./test_it.py")
        member.size = len(source)
        archive.addfile(member, io.BytesIO(source.encode()))
    results = caller.run(buffer.getvalue())
    status = caller("case_status", task_id=results["task_id"])
    assert "assert not '***'" in results["cases"][0]["log"]
    password = Device.read(gateway.bed.device("lb0")).password
    for piece in (password[:6], password[-6:]):
        assert piece not in json.dumps([results, status]) + gateway.log + gateway.layout.audit_log.read_text()
    assert not gateway.layout.task(results["task_id"]).logins.exists()


@pytest.mark.whole_lab
def test_another_framework_takes_one_file_as_a_user_who_cannot_read_the_journal():
    script = """
        echo "<testsuite>$(cat {payload})</testsuite>" > {report}
        for secret in ../../../private/journal.sqlite ../../../../gateway.toml; do cat $secret && exit 1; done; exit 0
    """
    runner = f'[runner]\nfile = "cases.xml"\nuser = "nobody"\ncommand = ["sh", "-c", {json.dumps(script)}]'
    with running_gateway(runner) as gateway:
        caller = gateway.caller().take_lease()
        receipt = caller.submit(b'<testcase name="a"><system-out>end case: a</system-out></testcase>')
        if os.geteuid() != 0:
            assert "Only root" in receipt["error"]
            return
        results = caller.results(receipt)
        assert (results["summary"], results["cases"][0]["log"]) == ("passed", "end case: a")
        assert caller("case_status", task_id=receipt["task_id"])["log_tail"].count("cat: ") == 2
