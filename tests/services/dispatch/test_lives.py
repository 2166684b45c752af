"""Jobs through crashes, cancellations and the ends of their leases."""

import json
import threading
import zipfile
from io import BytesIO

import pytest
import yaml

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PutBundleRequest, PutBundleResponse
from tests.support.booking import bed, device
from tests.support.gateway import PASSING, WAITING, zipped
from tests.support.jobs import dropped, edited, outcome, verdicts
from tests.support.lab import paused
from tests.support.scripted import http_server
from tests.support.waiting import wait_until

STEPS = ["lease_acquire", "probe_show", "case_request", "case_submit", "case_status", "case_results", "lease_release"]


def running(rig, **options):
    job = rig.submit(WAITING, **options)
    rig.gateway.waiting_task()
    return rig.until(job, lambda job: job.state == api.JOB_STATE_RUNNING)


@pytest.mark.parametrize("victim", ["dispatch", "gateway-adapter"])
def test_killed_at_every_step_it_reaches_its_true_outcome_with_one_submit(rig, victim):
    for step in STEPS:
        rig.once(step, lambda request, forward: (forward(request), rig.lab.kill(victim))[0])
    job = rig.ended(rig.submit())
    assert (rig.faults, job.succeeded, rig.counts, rig.bed_is()) == ({}, True, (1, 1), "free")


@pytest.mark.parametrize("victim", ["dispatch", "gateway-adapter"])
def test_killed_between_the_commit_and_the_gateway_it_is_proven_not_executed(rig, victim):
    rig.once("case_submit", lambda *_: (rig.lab.kill(victim), rig.pass_gateway_time())[1])
    assert (outcome(rig.ended(rig.submit())), rig.counts, rig.bed_is()) == ("proven_not_executed", (0, 0), "free")


def test_a_replica_that_was_paused_before_its_commit_never_sends(rig):
    first, is_paused = rig.lab.service("dispatch"), threading.Event()
    rig.once("case_request", lambda request, forward: (first.suspend(), is_paused.set(), forward(request))[2])
    job = rig.submit(WAITING)
    is_paused.wait()
    try:
        with rig.lab.replica("dispatch"):
            rig.gateway.waiting_task()
            first.resume()
            rig.gateway.let_go()
            job = rig.ended(job)
    finally:
        first.resume()
    assert (job.succeeded, len(job.attempts), rig.counts, rig.heard.count("probe_show")) == (True, 1, (1, 1), 8)


def test_dispatch_being_down_past_every_ttl_freezes_nothing_and_nobody_else_gets_the_bed(rig):
    job = running(rig)
    with paused(rig.lab.service("dispatch")), rig.lab.bob.client() as bob:
        rig.expire(job.lease_id)
        rig.pass_gateway_time(600)
        with pytest.raises(errors.LeaseUnavailable, match="pinned"):
            bob.book("rig")
    reads = rig.heard.count("case_status")
    wait_until(lambda: rig.heard.count("case_status") > reads + 2)
    rig.gateway.let_go()
    job = rig.ended(job)
    assert (job.succeeded, rig.bed_is()) == (True, "free")
    assert not [step for step in job.steps if "Froze" in step.summary]


def test_only_the_lineage_dispatches_and_the_same_bytes_need_a_rerun(rig):
    booking = rig.alice.book("rig")
    with rig.lab.bob.client() as bob:
        for outsider in (bob, rig.admin):
            with pytest.raises(errors.NotAvailableToYou):
                outsider.jobs.submit(zipped(PASSING), run=booking)
        first = running(rig, run=booking, request_id="first")
        with pytest.raises(errors.NotAvailableToYou):
            bob.jobs.get(first)
        assert list(bob.jobs.all()) == []
    assert rig.submit(WAITING, run=booking, request_id="first").job_id == first.job_id
    with pytest.raises(errors.JobConflict, match="still open"):
        rig.submit(WAITING, run=booking, rerun=True)
    rig.alice.extend(booking, "10m")
    rig.gateway.let_go()
    assert rig.ended(first).succeeded
    assert rig.alice.run(first.run_id).job.job_id == first.job_id

    with pytest.raises(errors.JobConflict, match=f"{first.job_id}.*--rerun"):
        rig.submit(WAITING, run=first.run_id)
    with pytest.raises(errors.LeaseTermExceeded, match="must outlast"):
        rig.submit(run=booking, time_limit="3h")
    rig.admin.leases.force_release(booking, "smoke")
    with pytest.raises(errors.FencingStale):
        rig.submit(WAITING, run=booking, rerun=True)
    assert rig.counts == (1, 1)


def test_a_lease_that_is_forced_out_just_before_the_submit_sends_nothing(rig):
    booking = rig.alice.book("rig")
    rig.once(
        "case_request", lambda request, forward: (rig.admin.leases.force_release(booking, "x"), forward(request))[1]
    )
    job = rig.run(run=booking)
    assert (outcome(job), "forced out" in job.reason, rig.counts, rig.bed_is()) == ("not_sent", True, (0, 0), "free")


@pytest.mark.parametrize("ending", ["expired", "forced out"])
def test_a_booking_that_ends_in_mid_run_freezes_the_bed_and_the_evidence_is_still_collected(rig, ending):
    booking = rig.alice.book("rig", duration="10m")
    job = running(rig, run=booking)
    assert 500 < job.attempts[0].time_limit.seconds <= 540
    if ending == "expired":
        rig.expire(booking.lease_id)
    else:
        answer = rig.lab.admin.ok("lease", "release", "rig", "--force", "--reason", "smoke")
        still, _, next_step = answer.partition("This still holds it:")[2].partition("Next: ")
        assert (f"Job {job.job_id}" in still, "`bedkeeper job " in next_step) == (True, True), answer
    assert ending in rig.alice.jobs.wait(job).doubt.missing_fact
    with pytest.raises(errors.JobConflict, match="still running"):
        rig.admin.jobs.dispose(job, "too early")

    rig.gateway.let_go()
    job = rig.until(job, lambda job: job.state == api.JOB_STATE_STUCK)
    assert (outcome(job), verdicts(job), job.cases[0].raw_result) == ("unknown", ["no_verdict"], "PASS")
    with pytest.raises(errors.LeaseUnavailable, match="frozen"):
        rig.alice.book("rig")
    rig.ended(rig.admin.jobs.dispose(job, "nobody touched it"))
    assert rig.bed_is() == "free"


@pytest.mark.parametrize("how", ["cancelled", "timed_out", "withdrawn"])
def test_a_job_that_is_stopped_frees_its_bed_with_no_admin(rig, how):
    if how == "withdrawn":
        rig.once(
            "case_request",
            lambda request, forward: (rig.alice.jobs.cancel(next(rig.alice.jobs.all())), forward(request))[1],
        )
    job = running(rig) if how == "cancelled" else rig.submit(WAITING, time_limit="2s")
    job = rig.ended(rig.alice.jobs.cancel(job) if how == "cancelled" else job)
    assert (outcome(job), rig.bed_is()) == (how.replace("withdrawn", "cancelled"), "free")
    assert rig.counts == ((0, 0) if how == "withdrawn" else (1, 1))


def test_where_the_gateway_cannot_stop_a_run_a_cancelled_job_is_followed_to_its_end(rig):
    rig.define(cancel=None)
    job = rig.alice.jobs.cancel(running(rig))
    rig.until(job, lambda job: "followed to its end" in job.steps[-1].summary)
    rig.gateway.let_go()
    assert outcome(rig.ended(job)) == "accepted"


def test_a_silent_gateway_and_an_unconfirmed_stop_are_unknown_until_the_gateway_settles_them(rig):
    usual = rig.lab.service("dispatch")
    with rig.lab.replica("dispatch", BEDKEEPER_JOB_PATIENCE="1s") as (address, _):
        job = running(rig)
        with paused(usual), rig.lab.alice.client(endpoints={"dispatch": address}) as alice:
            rig.faults["case_status"] = edited(state="unknown")
            assert "whether the runner still runs" in alice.jobs.wait(job).reason
            del rig.faults["case_status"]
            wait_until(lambda: not alice.jobs.get(job).frozen)
            rig.faults["case_cancel"] = dropped
            assert "asked to stop, and has not" in alice.jobs.wait(alice.jobs.cancel(job)).reason
            del rig.faults["case_cancel"]
        assert (outcome(rig.ended(job)), rig.bed_is()) == ("cancelled", "free")


def test_a_bundle_of_32_mib_goes_through_and_a_larger_one_leases_nothing(rig):
    def bundle_of(size):
        with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
            archive.writestr("test_it.py", PASSING["test_it.py"])
            archive.writestr("ballast", bytes(size))
        return buffer.getvalue()

    largest = bundle_of(32 * 2**20 - len(bundle_of(0)))
    rig.define(target=rig.gateway.url)
    assert (len(largest), rig.run(largest).succeeded) == (32 * 2**20, True)
    latest = next(rig.admin.leases.history())
    with pytest.raises(errors.LimitExceeded):
        rig.submit(largest + b"x")
    with pytest.raises(errors.LimitExceeded):
        rig.alice._connection.call(PutBundleRequest(content=largest + b"x"), PutBundleResponse)
    assert next(rig.admin.leases.history()) == latest


def test_a_dead_gateway_slows_no_other_bed_and_a_job_that_chose_it_moves_on(rig):
    is_asked, may_fail = threading.Event(), threading.Event()

    def hang(*_):
        is_asked.set()
        may_fail.wait()
        return 503, {}, b""

    manifest = yaml.safe_load(rig.admin.documents.get("beds").content)
    manifest["beds"] = [
        *manifest["beds"][1:],
        bed("dead", device("lb0"), executor="dead"),
        bed("a-new", executor="new"),
    ]
    rig.admin.documents.put("beds", json.dumps(manifest).encode())
    with http_server(hang) as url:
        for name, premises in (("dead", rig.definition()["premises"]), ("new", {})):
            own = {"target": f"{url}/{name}", "seats": [], "premises": premises}
            rig.admin.documents.put(name, json.dumps(rig.definition() | own).encode())
        stuck = rig.submit(bed=None, need="load-balancer")
        is_asked.wait()
        assert (stuck.bed, rig.run().succeeded, rig.alice.jobs.get(stuck).state) == (
            "dead",
            True,
            api.JOB_STATE_PREPARING,
        )
        may_fail.set()
        moved = rig.alice.jobs.wait(stuck)
    assert (outcome(rig.alice.jobs.get(stuck)), moved.bed, moved.succeeded) == ("not_sent", "rig", True)
    assert (rig.bed_is("dead"), rig.bed_is(), rig.counts) == ("free", "free", (2, 2))


def test_a_jobs_own_lease_is_lengthened_when_a_lease_replica_stops(rig):
    job = running(rig)
    lasts = "SELECT expires_at > now() + interval '5 minutes' FROM leases.leases WHERE lease_id = $1::text::uuid"
    with rig.lab.replica("leases") as (_, replica):
        assert not rig.sql(lasts, job.lease_id)[0][0]
        replica.terminate()
        assert replica.wait() == 0
    assert rig.sql(lasts, job.lease_id)[0][0]
    rig.sql("UPDATE leases.planned_stop SET began_at = NULL")
    rig.gateway.let_go()
    assert rig.ended(job).succeeded
