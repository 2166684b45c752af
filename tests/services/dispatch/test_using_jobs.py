"""The job commands, and other kinds of gateway."""

import json
import re
import signal
from xml.etree import ElementTree

import pytest

from tests.support.gateway import WAITING
from tests.support.jobs import answer_in, answering, edited, outcome
from tests.support.lab import read_until

WORDS = ("state", "stage", "channel", "ownership", "result")
SUITE = """
import pytest
def test_passes(bed):
    print("flashed", bed.parameters["board"], bed.addresses[0], "\\x1b[31m")
def test_fails(): assert False
def test_is_skipped(): pytest.skip()
"""


def test_connect_does_the_first_day_and_a_repeat_does_not_certify_again(rig):
    told = rig.lab.connected.stderr + rig.lab.connected.stdout
    for words in (
        "lb1",
        "It shows requests_recorded and deadlines_enforced",
        "Observed lb0, lb1",
        "1 no verdict",
        "results_belong.",
    ):
        assert words in told
    before = rig.definition()
    rig.lab.admin.ok("gateway", "connect", "rig", rig.proxy.url)
    assert (rig.definition(), rig.counts) == (before, (0, 0))
    refused = rig.lab.admin("gateway", "connect", "other", rig.proxy.url)
    assert f"the file {rig.lab.state}/secrets/other-gateway" in refused.stderr


def test_a_gateway_is_neither_connected_nor_sent_a_job_for_a_bed_that_it_does_not_serve(rig):
    refused = rig.lab.admin("gateway", "connect", "other", rig.gateway.url, "--secret", "rig-gateway")
    assert (refused.returncode, "serves the bed 'rig', not other" in refused.stderr) == (1, True)
    assert "NOT_FOUND" in rig.lab.admin("doc", "get", "other-gateway").stderr
    rig.faults["lease_acquire"] = edited(bed="other")
    job = rig.run()
    assert (outcome(job), "serves the bed 'other', not rig" in job.reason) == ("not_sent", True)
    assert (rig.counts, "probe_show" in rig.heard, "lease_release" in rig.heard) == ((0, 0), False, True)


def test_a_job_names_the_test_file_that_git_ignores(rig, tmp_path):
    for name, text in {".gitignore": "*coverage*", "test_it.py": "def test_it(): pass", "test_coverage.py": ""}.items():
        (tmp_path / name).write_text(text)
    done = rig.lab.alice("job", "submit", tmp_path, "rig", "--json")
    job, words = json.loads(done.stdout), "not run: test_coverage.py (.gitignore ignores it)"
    assert (done.returncode, job["order"]["left_out"]) == (0, {"test_coverage.py": ".gitignore ignores it"})
    assert words in done.stderr
    assert words in rig.lab.alice.ok("job", "status", job["job_id"])


def test_submit_prints_verdicts_writes_junit_releases_the_bed_and_leaks_no_key(rig, tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    effects = [
        {"name": "flash", "marker": "flashed b7 198.51.100.129"},
        {"name": "erase", "marker": "erased"},
        {"name": "heat"},
    ]
    rig.define(side_effects=effects)
    command = ("job", "submit", tmp_path, "rig", "--build", "R1", "--addresses", 1, "--param", "board=b7")
    done = rig.lab.alice(*command, "--junit", junit := tmp_path.parent / "reports" / "junit.xml")
    assert (done.returncode, rig.bed_is()) == (7, "free")
    assert re.findall(r"(?m)^(pass|fail|skipped) +test_it.py::", done.stdout) == ["pass", "fail", "skipped"]
    for words in (
        "flash: marker found in the log of test_it.py::test_passes",
        "erase: marker not found",
        "not visible",
    ):
        assert words in done.stdout
    assert "  | test_it.py::test_fails FAILED" in done.stderr
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]

    job = json.loads(rig.lab.alice.ok(*command, "--json", "--", "-k", "passes"))
    assert (job["outcome"], [(case["case_id"], case["verdict"]) for case in job["cases"]]) == (
        "accepted",
        [("test_it.py::test_passes", "pass")],
    )
    assert "flashed b7 198.51.100.129 \\x1b[31m" in rig.lab.alice.ok("job", "logs", job["job_id"])
    assert job["attempts"][0]["evidence"][:12] in rig.lab.alice.ok("job", "status", job["job_id"])
    assert job["job_id"] in rig.lab.alice.ok("job", "list", "rig")
    assert rig.alice.replay(job["run_id"]).identical
    assert rig.lab.alice(*command, "--", "-k", "skipped").returncode == 7, "nothing passed"

    for log in (rig.gateway.log, *map(rig.lab.log, ("orchestrator", "dispatch", "gateway-adapter"))):
        assert (job["trace_id"] in log, rig.gateway.key in log) == (True, False)
    assert not rig.sql(
        "SELECT FROM dispatch.evidence WHERE position($1::bytea IN content) > 0", rig.gateway.key.encode()
    )


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_cancels_the_job_but_the_clients_death_does_not(rig, tmp_path, sent):
    (tmp_path / "test_it.py").write_text(WAITING["test_it.py"])
    with rig.lab.alice.running("job", "submit", tmp_path / "test_it.py", "rig") as submit:
        read_until(submit, "started it as task")
        rig.gateway.waiting_task()
        submit.send_signal(sent)
        submit.communicate()
    rig.gateway.let_go()
    expected = ("accepted", -sent) if sent == signal.SIGKILL else ("cancelled", 128 + sent)
    assert (outcome(rig.ended(next(rig.alice.jobs.all()))), submit.returncode) == expected


def other(word):
    return word[::-1].upper()


def respelled(value, respell):
    if isinstance(value, dict):
        return {
            respell(name): respell(item) if name.lower() in WORDS and item else respelled(item, respell)
            for name, item in value.items()
        }
    return [respelled(item, respell) for item in value] if isinstance(value, list) else value


def translate(request, forward):
    if request["method"] == "tools/call":
        arguments = {name[::-1].lower(): value for name, value in request["params"]["arguments"].items()}
        request["params"] = {"name": request["params"]["name"][::-1].lower(), "arguments": arguments}
        response = answering(request, respelled(answer_in(forward(request)), other))
        del response["result"]["structuredContent"]
        return response
    response = forward(request)
    for tool in response.get("result", {}).get("tools", ()):
        tool["name"] = other(tool["name"])
    return response


def redefined(name, value):
    if name in ("bind", "states", "stages", "words"):
        return {other(word): meaning for word, meaning in value.items()}
    if isinstance(value, dict):
        return {key: redefined(key, item) for key, item in value.items()}
    if isinstance(value, str) and value.startswith("/"):
        return "/".join(map(other, value.split("/")))
    return other(value) if name in ("tool", "ready", "own_directory", "deadline_stage") else value


def test_a_gateway_with_other_words_needs_only_another_definition(rig):
    rig.define(**redefined("", rig.definition()))
    rig.proxy.meddle = translate
    assert len(rig.admin.jobs.wait(rig.admin.jobs.conformance("rig")).shows) == 2
    assert rig.run(build="R1").succeeded
