"""Today's hub, with an earlier release's command, Python client, pytest plugin and gateway."""

import json
import os
import subprocess
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest
import yaml

from bedkeeper import errors
from tests.support.gateway import PASSING, zipped
from tests.support.lab import Shell, ended, read_until
from tests.support.releases import TODAY
from tests.support.waiting import wait_until
from tests.support.whole_site import empty_site

pytestmark = pytest.mark.timeout(600)

PLUGIN_TESTS = """
import pytest, sys, bedkeeper.pytest_plugin

@pytest.mark.bed("bed-c", need="load-balancer", build="R1", addresses=1)
def test_it(bed):
    bed.fence()
    assert bed.addresses[0].startswith("198.51.100.")
    open("plugin", "w").write(bedkeeper.pytest_plugin.__file__)
"""


@pytest.fixture(scope="module")
def site(shared_release):
    with empty_site() as site:
        site.start_hub(TODAY)
        site.start_devices(shared_release)
        site.start_gateway(shared_release)
        site.start_broker(TODAY)
        site.admin = site.hub.admin
        tokens = site.call(shared_release, site.admin, "set_up", site.manifest().decode(), site.gateway_url)
        site.alice, site.bob = (Shell(site.admin.env | {"BEDKEEPER_TOKEN": tokens[name]}) for name in ("alice", "bob"))
        yield site


@pytest.fixture
def old(shared_release, site):
    """Runs the earlier release's command in someone's shell, checks its exit code, and gives its output."""

    def command(shell, *arguments, exits=0):
        done = shared_release.run("bedkeeper", *arguments, env=shell.env)
        assert done.returncode == exits, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    yield command
    site.hub.release_everything()


def test_the_command_books_waits_and_runs_a_program(site, old, shared_release):
    booked = old(site.alice, "book", "bed-c", "--for", "1h", "--addresses", "2", "--json")
    assert (booked["bed"], len(booked["addresses"])) == ("bed-c", 2)
    refusal = old(site.bob, "book", "bed-c", "--json", exits=3)["error"]
    assert (refusal["reason"], refusal["metadata"]["holder"]) == ("LEASE_UNAVAILABLE", "alice")
    assert "held by alice" in old(site.bob, "bed", "list")

    program = ("sh", "-c", 'echo "ran on $BEDKEEPER_BED"; exit 9')
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": site.bob.env}
    with ended(shared_release.start("bedkeeper", "exec", "bed-c", "--wait", "5m", "--", *program, **piped)) as waiting:
        read_until(waiting, "number 1")
        old(site.alice, "release", "bed-c")
        read_until(waiting, "ran on bed-c")
        assert waiting.wait() == 9
    assert site.admin.json("lease", "list")["leases"] == []
    assert "released" in old(site.alice, "lease", "history", "bed-c")


def test_the_python_client_books_waits_holds_yields_and_transfers(site, old, shared_release):
    done = site.call(shared_release, site.alice, "book_wait_and_hold", site.bob.env["BEDKEEPER_TOKEN"])
    assert len(done.pop("addresses")) == 2
    assert done == {"refused_for": "alice", "held": "bed-c", "moved_to": "bob"}
    assert site.admin.json("lease", "list")["leases"] == []


def test_the_plugin_holds_a_bed_for_a_test(site, old, shared_release, tmp_path):
    (tmp_path / "test_it.py").write_text(PLUGIN_TESTS)
    env = site.alice.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in shared_release.ok("python", "-m", "pytest", "-p", "bedkeeper", env=env, cwd=tmp_path)
    assert (tmp_path / "plugin").read_text().startswith(str(shared_release.bin.parents[1]))
    assert site.admin.json("lease", "list")["leases"] == []


def test_a_job_gets_its_verdicts(site, old, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_passes(bed): assert bed.bed == 'bed-a'\ndef test_fails(): assert 0")
    report = tmp_path / "junit.xml"
    submit = ("job", "submit", tmp_path / "test_it.py", "--build", "Edge_10_6_2", "--junit", report, "--json")
    job = old(site.alice, *submit, exits=7)
    assert [case["verdict"] for case in job["cases"]] == ["pass", "fail"]
    assert [case.find("failure") is None for case in ElementTree.parse(report).iter("testcase")] == [True, False]
    assert "assert 0" in old(site.alice, "job", "logs", job["job_id"])


def test_the_old_gateway_takes_a_large_bundle_and_is_said_to_give_no_files(site, old):
    with site.admin.client() as admin:
        definition = yaml.safe_load(admin.documents.get("bed-a-gateway").content)
        assert (definition["downloads"], definition["upload"]["tool"]) == (True, "bundle_upload")
        job = admin.jobs.wait(admin.jobs.submit(zipped(PASSING | {"image": os.urandom(2**21)}), "bed-a"))
        assert job.succeeded, job.reason
        with pytest.raises(errors.Incomplete, match="offers no downloads"):
            admin.jobs.files(job)


def test_an_instrument_call_is_refused_with_what_to_do_and_a_new_client_is_answered(site, old):
    site.bob.ok("book", "bed-b")
    refusal = old(site.bob, "instrument", "query", "bed-b/psu", "*OPC?", "--json", exits=2)["error"]
    assert "Upgrade Bedkeeper to 0.2.0" in refusal["message"]
    assert site.bob.ok("instrument", "query", "bed-b/psu", "*OPC?") == "1\n"
    site.bob.ok("release", "bed-b")


def test_an_admin_publishes_freezes_and_thaws(site, old, tmp_path):
    old(site.admin, "bed", "freeze", "bed-d", "--reason", "a fan has failed")
    manifest = tmp_path / "beds.yaml"
    manifest.write_text(site.admin.ok("doc", "get", "beds").replace("203.0.113.10/24", "203.0.113.11/24"))
    old(site.admin, "doc", "put", "beds", manifest)
    assert "203.0.113.11" in site.admin.ok("doc", "get", "beds")
    assert "a fan has failed" in site.alice("book", "bed-d").stderr
    old(site.admin, "bed", "thaw", "bed-d", "--reason", "it has a new fan")
    site.alice.ok("book", "bed-d")


def test_an_admin_adds_changes_and_revokes_a_user(site, old):
    carol = Shell(site.admin.env | {"BEDKEEPER_TOKEN": old(site.admin, "user", "add", "carol").strip()})
    old(site.admin, "user", "set", "carol", "--assign", "beds,upgrades")
    assert old(carol, "whoami", "--json")["features"] == ["beds", "upgrades"]
    old(site.admin, "user", "revoke", "carol")
    wait_until(lambda: "revoked" in carol("whoami").stderr)


def test_a_rolling_restart_lengthens_todays_leases_and_not_the_old_clients(site, old, shared_release):
    piped = {"env": site.alice.env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        ended(shared_release.start("bedkeeper", "exec", "bed-c", "--", "sh", "-c", "echo ready; cat", **piped)) as ran,
        site.admin.client() as lab,
        lab.leases.hold("licence", ttl="6s"),
        site.hub.replica("leases") as (_, replica),
    ):
        read_until(ran, "ready")
        replica.terminate()
        assert replica.wait() == 0
        soon = datetime.now(UTC) + timedelta(minutes=5)
        assert {each.holder: each.expires_at.ToDatetime(UTC) > soon for each in lab.leases.live()} == {
            "admin": True,
            "alice": False,
        }
        ran.communicate()
        assert ran.returncode == 0
