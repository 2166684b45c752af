"""A job whose bed others may have touched, at any time, gives no verdict and no success, and says why."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.resources.junit import write_junit
from bedkeeper_leases.commands import THE_SERVICE
from tests.support.gateway import WAITING
from tests.support.jobs import outcome, verdicts
from tests.support.lab import paused
from tests.support.waiting import wait_until


def freeze_and_thaw(rig, _job=None):
    rig.admin.freeze("rig", "loose cable")
    rig.admin.thaw("rig", "plugged in")


def override(rig, job):
    rig.expire(job.lease_id)  # As when dispatch is down for long. The pin alone then keeps the bed.
    rig.admin.release(rig.admin.book("rig", maintenance=True, override="new fuse"))


def clear_pin(rig, _job):
    rig.admin.thaw("rig", "dispatch seems gone", force=True)


def force_release(rig, job):
    rig.admin.leases.force_release(job.lease_id, "smoke")


def close_lab(rig, _job):
    change = {"action": "close", "sender": asdict(THE_SERVICE), "arguments": {"reason": "a restore"}}
    rig.sql(f"SELECT leases.change('{json.dumps([change])}')")
    rig.admin.reopen(reason="checked")


def running(rig, **options):
    job = rig.submit(WAITING, **options)
    rig.gateway.waiting_task()
    return rig.until(job, lambda job: job.state == api.JOB_STATE_RUNNING)


def latest(rig):
    return next(rig.admin.jobs.all())


def before(rig, tool, disturb):
    rig.once(tool, lambda request, forward: (disturb(rig, latest(rig)), forward(request))[1])


@pytest.mark.parametrize(
    ("disturb", "cause"),
    [
        (freeze_and_thaw, "frozen during the job by admin (loose cable)"),
        (override, "taken with an override during the job by admin (new fuse)"),
        (clear_pin, "pin was cleared by admin (dispatch seems gone)"),
        (close_lab, "closed during the job (a restore)"),
    ],
)
def test_a_run_that_was_disturbed_while_dispatch_was_down_gives_no_verdict(rig, disturb, cause, tmp_path):
    job = running(rig)
    with paused(rig.lab.service("dispatch")):
        disturb(rig, job)
        rig.gateway.let_go()
        wait_until(lambda: not rig.gateway.caller()("lease_status")["bed_busy"])
    job = rig.until(job, lambda job: job.state == api.JOB_STATE_STUCK and job.frozen)
    assert (outcome(job), job.succeeded, cause in job.reason) == ("unknown", False, True)
    assert (verdicts(job), job.cases[0].raw_result, list(job.shows)) == (["no_verdict"], "PASS", [])
    write_junit(tmp_path / "junit.xml", job, [])
    assert cause in ElementTree.parse(tmp_path / "junit.xml").find(".//error").get("message")


def test_the_command_leaves_at_a_freeze_with_its_cause_and_a_red_report(rig, tmp_path):
    job = running(rig)
    rig.admin.freeze("rig", "burnt fuse")
    done = rig.lab.alice("job", "status", job.job_id, "--follow", "--junit", junit := tmp_path / "junit.xml")
    assert (done.returncode, "burnt fuse" in done.stdout) == (5, True)
    assert "burnt fuse" in ElementTree.parse(junit).find(".//error").get("message")
    assert "burnt fuse" in json.loads(rig.lab.alice("job", "status", job.job_id, "--json").stdout)["reason"]
    rig.gateway.let_go()
    rig.until(job, lambda job: job.state == api.JOB_STATE_STUCK)
    rig.ended(rig.admin.jobs.dispose(job, "looked"))
    assert rig.bed_is() == "frozen", "the admin's own freeze stays"


def test_a_forced_release_in_the_last_moment_of_a_run_is_not_missed(rig):
    def force_and_finish(request, forward):
        force_release(rig, latest(rig))
        wait_until(lambda: not rig.gateway.caller()("lease_status")["bed_busy"])
        return forward(request)

    rig.once("case_status", force_and_finish)
    job = rig.until(rig.submit(), lambda job: job.cases)
    assert (verdicts(job), "forced out by admin (smoke)" in job.reason) == (["no_verdict"], True)


@pytest.mark.parametrize(
    ("kind", "tool", "disturb", "cause"),
    [
        ("precheck", "probe_show", freeze_and_thaw, "loose cable"),
        ("observe", "probe_show", force_release, "smoke"),
        ("conformance", "case_submit", freeze_and_thaw, "loose cable"),
    ],
)
def test_a_check_that_was_disturbed_is_no_success_and_records_nothing(rig, kind, tool, disturb, cause):
    before(rig, tool, disturb)
    job = rig.ended(getattr(rig.admin.jobs, kind)("rig"))
    assert (outcome(job), job.succeeded, list(job.shows), cause in job.reason) == ("not_sent", False, [], True)
    assert job.job_id not in {device.observed_build.job_id for device in rig.admin.bed("rig").facts.devices}
    assert rig.bed_is() == "free"


def test_a_run_is_not_sent_on_probes_from_before_a_disturbance_but_can_be_tried_again(rig):
    before(rig, "case_request", freeze_and_thaw)
    job = rig.run()
    assert (outcome(job), "loose cable" in job.reason, rig.counts) == ("not_sent", True, (0, 0))
    assert rig.ended(rig.alice.jobs.retry(job)).succeeded


@pytest.mark.parametrize("when", ["installing", "observing"])
def test_an_upgrade_that_was_disturbed_is_no_success(rig, when):
    def disturb_later(request, forward):
        before(rig, "case_status" if when == "installing" else "probe_show", freeze_and_thaw)
        return forward(request)

    rig.once("change_apply", disturb_later)
    job = rig.alice.jobs.upgrade("rig", build="R1")
    job = rig.until(job, lambda job: job.state in (api.JOB_STATE_STUCK, api.JOB_STATE_ENDED))
    assert (job.succeeded, "loose cable" in job.reason) == (False, True)
    assert outcome(job) == ("unknown" if when == "installing" else "accepted")
    rig.close_jobs()
    assert rig.ended(rig.alice.jobs.observe("rig")).succeeded


def test_a_booking_cannot_be_transferred_under_its_job_and_other_beds_are_no_concern_of_it(rig):
    job = running(rig, run=(booking := rig.alice.book("rig")))
    with pytest.raises(errors.LeaseStateConflict, match="pinned"):
        rig.alice.leases.transfer(booking, "bob")
    rig.admin.leases.freeze(["lock/other"], "broken")
    rig.admin.leases.thaw(["lock/other"], "mended")
    rig.gateway.let_go()
    assert rig.ended(job).succeeded
    assert rig.alice.leases.transfer(booking, "bob").holder == "bob"


def test_an_admin_can_check_a_frozen_bed_under_their_own_override(rig):
    rig.admin.freeze("rig", "burnt fuse")
    booking = rig.admin.book("rig", maintenance=True, override="new fuse")
    assert rig.ended(rig.admin.jobs.observe(None, run=booking)).succeeded
