"""The job commands, other kinds of gateway, observations and upgrades."""

import json
import re
import signal
from xml.etree import ElementTree

import pytest
import yaml

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from tests.support.gateway import WAITING
from tests.support.jobs import RIG, answer_in, answering, outcome, unanswered
from tests.support.lab import read_until
from tests.support.waiting import wait_until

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


@pytest.fixture
def declared(rig):
    """The manifest declares R1. Afterwards the bed is observed as that again, and was never told to reboot."""
    manifest = yaml.safe_load(rig.admin.documents.get("beds").content)
    for device in manifest["beds"][-1]["devices"][:2]:
        device["installed"] = {"build": "R1"}
    rig.admin.documents.put("beds", json.dumps(manifest).encode())
    before = len(rig.commands("lb0"))
    yield lambda: [each for each in rig.commands("lb0")[before:] if not each.startswith(("show", "(password)"))]
    assert {each.split()[0] for each in rig.commands("lb0") + rig.commands("lb1")} <= {"show", "install", "(password)"}
    rig.reset()
    for name in ("lb0", "lb1"):
        rig.device(name, install="works")
    rig.close_jobs()
    rig.lab.release_everything()
    for name, (_, build, addresses) in list(RIG.items())[:2]:
        rig.device(name, build=build, addresses=addresses)
    assert rig.alice.jobs.wait(rig.alice.jobs.observe("rig")).succeeded


def row_of(rig, build):
    return next(row for row in rig.lab.alice.json("search", "--build", build)["beds"] if row["bed"] == "rig")["build"]


@pytest.mark.usefixtures("declared")
def test_an_observation_shows_drift_and_outranks_the_declaration_but_not_in_a_replay(rig):
    rig.alice.search(build="R1")
    earlier = next(rig.alice.runs())
    rig.device("lb0", build="R2")
    rig.device("lb1", build="R2", addresses=["198.51.100.141/28"])
    shown = rig.lab.alice.ok("observe", "rig")
    assert re.findall(r"(?m)^(lb\d) +(\w+) +(\S+) +(\S+) .*DRIFT$", shown) == [
        ("lb0", "build", "R1", "R2"),
        ("lb1", "build", "R1", "R2"),
        ("lb1", "addresses", "198.51.100.131/28", "198.51.100.141/28"),
    ]
    assert row_of(rig, "R2") == {
        "verdict": "match",
        "source": "observed",
        "builds": ["R2"],
        "declared_builds": ["R1"],
        "drift": True,
    }
    with pytest.raises(errors.BuildMismatch, match=r"R2 \(observed; declared R1\)"):
        rig.alice.book("rig", build="R1")
    assert rig.alice.replay(earlier.run_id).identical


def test_an_upgrade_whose_reply_is_lost_installs_once_and_the_old_observation_is_stale_meanwhile(rig, declared):
    rig.device("lb0", install="waits")
    rig.faults["change_apply"] = unanswered
    job = rig.alice.jobs.upgrade("rig", build="R3")
    wait_until(declared)
    rig.alice.jobs.cancel(job)
    assert row_of(rig, "R1")["source"] == "declared"
    assert "stale" in rig.lab.alice.ok("bed", "show", "rig")
    rig.device("lb0", install="works")

    assert (rig.ended(job).succeeded, declared(), rig.heard.count("change_apply")) == (True, ["install R3"], 1)
    assert (row_of(rig, "R3")["verdict"], rig.bed_is()) == ("match", "free")


@pytest.mark.parametrize(
    ("install", "code", "words", "bed"),
    [
        ("lies", 7, "reported success, and lb1 carries R1, not R3", "free"),
        ("fails", 7, "reported a failure", "free"),
        ("hangs up", 5, "broke off", "frozen"),
    ],
)
@pytest.mark.usefixtures("declared")
def test_only_an_observation_of_the_new_build_makes_an_upgrade_a_success(rig, install, code, words, bed):
    rig.device("lb1", install=install)
    done = rig.lab.alice("upgrade", "rig", "--build", "R3")
    assert (done.returncode, words in done.stdout, rig.bed_is()) == (code, True, bed)


def test_an_unapproved_class_and_an_unassigned_user_change_nothing(rig, declared):
    assert "'wipe' is not approved" in rig.lab.alice("upgrade", "rig", "--build", "R3", "--change", "wipe").stdout
    rig.define(changes=[])
    assert "not approved" in rig.alice.jobs.wait(rig.alice.jobs.upgrade("rig", build="R3")).reason
    for command in (("upgrade", "rig"), ("job", "submit", __file__, "--allow-upgrade")):
        assert "NOT_AVAILABLE_TO_YOU" in rig.lab.bob(*command, "--build", "R3").stderr
    assert (rig.heard, declared()) == ([], [])


def test_a_lease_that_expires_in_mid_upgrade_freezes_the_bed(rig, declared):
    rig.device("lb0", install="waits")
    job = rig.alice.jobs.upgrade(None, run=(booking := rig.alice.book("rig")), build="R3")
    wait_until(declared)
    rig.expire(booking.lease_id)
    assert (outcome(rig.alice.jobs.wait(job)), rig.bed_is()) == ("unknown", "frozen")
    rig.device("lb0", install="works")
    assert not rig.until(job, lambda job: job.state == api.JOB_STATE_STUCK).succeeded


def test_a_job_that_allows_an_upgrade_does_it_first_under_the_same_lease(rig, declared):
    with pytest.raises(errors.BuildMismatch):
        rig.submit(build="R3")
    bundle = {"test_it.py": "def test_it(bed): assert bed.build.builds == ['R3']"}
    first = rig.submit(bundle, build="R3", allow_upgrade=True)
    last = rig.alice.jobs.wait(first)
    assert (last.succeeded, last.lease_id, declared()) == (True, first.lease_id, ["install R3"])
    assert (rig.counts, rig.bed_is()) == ((1, 2), "free")
