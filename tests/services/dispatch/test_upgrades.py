"""Observations and upgrades."""

import json
import re

import pytest
import yaml

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import BuildSource
from bedkeeper.bed_fit import BedRequest, shortfalls
from bedkeeper.contract.enums import word_for
from tests.support.jobs import RIG, dropped, edited, outcome, unanswered, with_arguments
from tests.support.waiting import wait_until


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


@pytest.mark.usefixtures("declared")
def test_a_routers_version_does_not_fail_a_load_balancers_job(rig):
    manifest = yaml.safe_load(rig.admin.documents.get("beds").content)
    manifest["beds"][-1]["devices"][1]["type"] = "router"
    rig.admin.documents.put("beds", json.dumps(manifest).encode())
    rig.device("lb1", build="9.1")
    assert rig.run(build="R1").succeeded
    assert row_of(rig, "R1")["verdict"] == "match"
    rig.device("lb0", build="R2")
    assert rig.run(build="R1").reason == "lb0 carries R2, not R1."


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
    assert [row_of(rig, "R1")[name] for name in ("source", "verdict")] == ["unknown", "needs_upgrade"]
    shown = rig.lab.alice.ok("bed", "show", "rig")
    assert ("stale" in shown, "Unknown: lb0. Its build is unknown" in shown) == (True, True)
    rig.device("lb0", install="works")

    assert (rig.ended(job).succeeded, declared(), rig.heard.count("change_apply")) == (True, ["install R3"], 1)
    assert (row_of(rig, "R3")["verdict"], row_of(rig, "R3")["drift"], rig.bed_is()) == ("match", False, "free")
    assert "upgraded to R3; no drift" in rig.lab.alice.ok("bed", "show", "rig")


def build_of(rig):
    build = rig.alice.bed("rig").status.build
    return " ".join([*build.builds, word_for(BuildSource, build.source), *["drift"] * build.drift])


def upgrade(rig, build):
    return rig.alice.jobs.wait(rig.alice.jobs.upgrade("rig", build=build))


def test_an_upgrade_that_reached_nothing_changes_nothing_and_its_retry_may(rig, declared):
    assert upgrade(rig, "R2").succeeded
    rig.once("change_apply", with_arguments(change="none-such"))
    refused = upgrade(rig, "R3")
    assert (outcome(refused), build_of(rig)) == ("target_rejected", "R2 observed")
    with pytest.raises(errors.NoMatchingBed):
        rig.alice.book(build="R1")

    rig.device("lb1", install="hangs up")
    assert outcome(rig.alice.jobs.wait(rig.alice.jobs.retry(refused))) == "unknown"
    rig.admin.jobs.dispose(refused, "looked at it")
    rig.ended(refused)
    assert (build_of(rig), declared()) == ("unknown", ["install R2", "install R3"])
    for build in ("R1", "R2", "R3"):
        with pytest.raises(errors.BuildMismatch, match="unknown build on lb0, lb1"):
            rig.alice.book("rig", build=build, allow_no_record=True)
    booking = rig.alice.book("rig")
    for lab in (rig.alice, None):
        assert shortfalls(booking, BedRequest("rig", {"build": "R1"}), lab) == ["carries an unknown build, not R1"]


def test_dispatch_killed_before_and_after_an_install_leaves_the_true_build(rig, declared):
    def killing(request, forward):
        answer = forward(request)
        rig.lab.kill("dispatch")
        return answer

    def killing_then_at_the_next_probe(request, forward):
        rig.once("probe_show", killing)
        return killing(request, forward)

    rig.once("change_apply", killing_then_at_the_next_probe)
    job = rig.ended(rig.alice.jobs.upgrade("rig", build="R3"))
    assert (job.succeeded, build_of(rig), declared(), rig.faults) == (True, "R3 observed", ["install R3"], {})


@pytest.mark.usefixtures("declared")
def test_a_change_that_fails_is_no_success_even_on_the_build_asked_for(rig):
    rig.device("lb1", install="fails")
    done = rig.lab.alice("upgrade", "rig", "--build", "R1", "--json")
    job = json.loads(done.stdout)
    assert (done.returncode, job["exit_code"], job["succeeded"], build_of(rig)) == (7, 1, False, "R1 observed")


@pytest.mark.parametrize(
    ("unread", "succeeded", "build"),
    [("show version", False, "R3 unknown drift"), ("show ip address", True, "R3 observed")],
)
def test_after_a_change_only_the_builds_that_are_read_are_known(rig, declared, unread, succeeded, build):
    def probe(request, forward):
        arguments = request["params"]["arguments"]
        is_unread = declared() and (arguments["command"], arguments["device_index"]) == (unread, 1)
        return edited(output="")(request, forward) if is_unread else forward(request)

    rig.faults["probe_show"] = probe
    assert (upgrade(rig, "R3").succeeded, build_of(rig)) == (succeeded, build)


@pytest.mark.usefixtures("declared")
def test_what_a_jobs_probes_read_goes_on_record(rig):
    for name in ("lb0", "lb1"):
        rig.device(name, build="R2")
    assert (outcome(rig.run(build="R1")), build_of(rig)) == ("not_sent", "R2 observed drift")


@pytest.mark.usefixtures("declared")
def test_an_address_that_was_left_on_a_device_is_shown_and_withheld_until_it_is_seen_gone(rig):
    left, own = "198.51.100.129", RIG["lb0"][2]
    rig.device("lb0", addresses=[*own, f"{left}/28"])
    assert f"lb0 has {left}/28" in rig.run(addresses=1).reason
    assert re.search(rf"{left} +lb0 +seen in use", rig.lab.alice.ok("facts", "rig"))
    rig.device("lb0", addresses=own)
    booking = rig.alice.book("rig", addresses=1)
    assert booking.addresses == ["198.51.100.133"]

    rig.device("lb0", addresses=[*own, "198.51.100.133/28"])
    assert re.search(r"198.51.100.133/28 .*DRIFT", rig.lab.alice.ok("observe", "rig"))
    rig.alice.release(booking)
    assert rig.alice.book("rig", addresses=2).addresses == [left, "198.51.100.134"]


@pytest.mark.usefixtures("declared")
def test_a_device_that_declares_no_address_gets_jobs_and_gives_back_an_address_that_was_left_on_it(rig):
    original = rig.admin.documents.get("beds").content
    manifest = yaml.safe_load(original)
    del manifest["beds"][-1]["devices"][1]["ipv4"]
    rig.admin.documents.put("beds", json.dumps(manifest).encode())

    def in_use():
        return [each.address for subnet in rig.alice.bed("rig").facts.subnets for each in subnet.in_use]

    try:
        assert (outcome(rig.run()), in_use()) == ("not_sent", ["198.51.100.131"])
        rig.device("lb1", addresses=[])
        assert (rig.run().succeeded, in_use()) == (True, [])
        assert not rig.alice.bed("rig").facts.devices[1].HasField("observed_addresses")
    finally:
        rig.admin.documents.put("beds", original)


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


def test_a_retry_sends_its_image_again_and_a_gateway_that_takes_none_is_sent_nothing(rig, declared, tmp_path):
    (image := tmp_path / "r3.bin").write_bytes(b"R3")
    rig.faults["image_upload"] = dropped
    job = rig.alice.jobs.wait(rig.alice.jobs.upgrade("rig", build="R3", image=image))
    assert (outcome(job), "could not be sent to the gateway" in job.reason) == ("not_sent", True)
    rig.reset()
    job = rig.alice.jobs.wait(rig.alice.jobs.retry(job))
    assert (rig.heard.count("image_upload"), "none of its commands has $image" in job.reason) == (1, True)
    rig.define(upload_image=None)
    job = rig.alice.jobs.wait(rig.alice.jobs.upgrade("rig", build="R3", image=image))
    assert "gateway takes no image" in job.reason
    next(rig.lab.state.rglob(f"images/*/{job.order.image.digest}")).unlink()
    with pytest.raises(errors.JobConflict, match="no longer has this job's image"):
        rig.alice.jobs.retry(job)
    assert (declared(), build_of(rig)) == ([], "R1 observed")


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
