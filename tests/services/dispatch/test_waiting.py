"""A job that is detached or retried gets its lease from the orchestrator."""

import json

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from tests.support.jobs import outcome
from tests.support.waiting import wait_until


def test_it_keeps_its_place_through_kills_and_gets_one_lease_that_is_no_booking(rig):
    job, in_the_way = rig.waiting_retry()
    [waiter] = rig.admin.leases.queue()
    for name in ("dispatch", "orchestrator"):
        rig.lab.kill(name)
        rig.lab.await_recovery()
    rig.alice.release(in_the_way)
    done = rig.ended(job)
    assert (done.succeeded, rig.counts, rig.bed_is()) == (True, (1, 1), "free")
    [run] = [run for run in rig.alice.runs() if run.parameters.bed_job.lease_for_job_id == job.job_id]
    assert (run.lease.lease_id, run.lease.queued_at) == (done.lease_id, waiter.queued_at)
    with pytest.raises(errors.InvalidArgument, match="no booked bed"):
        rig.submit(run=run.run_id)


def test_a_cancel_takes_it_out_of_the_queue(rig):
    job, _ = rig.waiting_retry()
    rig.alice.jobs.cancel(job)
    assert (outcome(rig.ended(job)), list(rig.admin.leases.queue()), rig.heard) == ("cancelled", [], [])


def test_one_that_release_0_1_0_stored_as_waiting_with_a_lease_carries_on(rig):
    job, in_the_way = rig.waiting_retry()
    [(stored,)] = rig.sql("SELECT record FROM dispatch.jobs WHERE job_id = $1::text::uuid", job.job_id)
    record = Record.FromString(stored)
    record.job.lease_id = in_the_way.lease.lease_id
    assert record.job.state == api.JOB_STATE_WAITING
    rig.sql(
        "UPDATE dispatch.jobs SET record = $2, claim = NULL, version = version + 1 WHERE job_id = $1::text::uuid",
        job.job_id,
        record.SerializeToString(),
    )
    assert (rig.ended(job).succeeded, rig.counts) == (True, (1, 1))
    wait_until(lambda: rig.bed_is() == "free")


def test_detached_jobs_and_bookings_keep_their_order_through_kills_with_no_client(rig, tmp_path):
    alice, in_the_way = rig.lab.alice, rig.admin.book("rig")
    (tmp_path / "test_it.py").write_text("def test_passes(): pass")
    submit = ("job", "submit", tmp_path, "rig", "--detach", "--wait", "8h", "--request-id", tmp_path.name)
    job = alice(*submit).stdout.strip()
    assert alice(*submit).stdout.strip() == job
    cancelled = rig.submit(wait="8h", detach=True)
    wait = rig.lab.bob("book", "rig", "--wait", "8h", "--detach").stdout.strip()
    assert "waiting, number 1 in line" in alice("job", "list", "rig", "--open").stdout
    assert "is held by admin" in alice("job", "status", job).stdout
    assert "waiting, number 3 in line" in rig.lab.bob("wait", "list").stdout
    rig.alice.jobs.cancel(cancelled)
    assert outcome(rig.ended(cancelled)) == "cancelled"
    places = [(each.user, each.queued_at, each.deadline) for each in rig.admin.leases.queue()]
    assert [user for user, *_ in places] == ["alice", "bob"]

    streams = [stream for (stream,) in rig.sql("SELECT stream FROM leases.waiters WHERE in_line")]
    for name in ("dispatch", "orchestrator"):
        rig.lab.kill(name)
    rig.lab.await_recovery()
    wait_until(lambda: len(rig.sql("SELECT FROM leases.waiters WHERE in_line AND stream <> ALL ($1)", streams)) == 2)
    assert [(each.user, each.queued_at, each.deadline) for each in rig.admin.leases.queue()] == places
    rig.admin.release(in_the_way)
    assert (rig.ended(job).succeeded, rig.counts) == (True, (1, 1))
    booked = rig.lab.bob.json("wait", "follow", wait)
    assert (booked["bed"], booked["holder"], booked["run_id"]) == ("rig", "bob", wait)
    assert "granted rig" in rig.lab.bob("wait", "show", wait).stdout
    assert rig.lab.bob("wait", "cancel", wait).returncode == 1
    rig.lab.bob("release", "rig")
    assert rig.lab.bob("wait", "follow", wait).returncode == 6


def test_a_detached_job_is_refused_at_once_or_times_out_unsent(rig):
    rig.admin.book("rig")
    with pytest.raises(errors.NoMatchingBed):
        rig.submit(bed=None, need={"load-balancer": 99}, wait="8h", detach=True)
    with pytest.raises(errors.NotAvailableToYou):
        rig.submit(priority=999, wait="8h", detach=True)
    assert not list(rig.admin.jobs.all(only_open=True))
    timed_out, overdue = (rig.submit(wait=wait, detach=True) for wait in ("2s", "8h"))
    with pytest.raises(errors.InvalidArgument, match="no booked bed"):
        rig.submit(run=overdue.run_id)
    [(stored,)] = rig.sql("SELECT record FROM dispatch.jobs WHERE job_id = $1::text::uuid", overdue.job_id)
    record = Record.FromString(stored)
    record.job.waiter.deadline.seconds -= 9 * 3600
    rig.sql(
        "UPDATE dispatch.jobs SET record = $2, claim = NULL, version = version + 1 WHERE job_id = $1::text::uuid",
        overdue.job_id,
        record.SerializeToString(),
    )
    for job, words in ((timed_out, "Gave up after waiting"), (overdue, "ran out while the hub was down")):
        assert (outcome(done := rig.ended(job)), done.HasField("waiter")) == ("not_sent", False)
        assert words in done.reason
    assert (list(rig.admin.leases.queue()), rig.heard) == ([], [])


def test_a_job_counts_against_its_owners_limit_and_waits_for_room(rig):
    def set_policy(**parts):
        rig.admin.documents.put("policy", json.dumps({"schema": "lab-policy@1", **parts}).encode())

    assert "qa" in rig.lab.admin("user", "set", "alice", "--team", "QA").stdout
    try:
        set_policy(limits=[{"user": "alice", "beds": 0}])
        with pytest.raises(errors.QuotaExceeded):
            rig.submit()
        in_the_way = rig.lab.admin.json("book", "rig", "--for", "3d", "--exceed-term", "a show")["lease_id"]
        assert rig.lab.admin("extend", "rig", "--for", "2d", "--exceed-term", "more").returncode == 0
        set_policy(limits=[{"user": "alice", "beds": 1}])
        job = rig.submit(wait="8h", detach=True)
        wait_until(lambda: list(rig.admin.leases.queue()))
        set_policy(limits=[{"team": "qa", "beds": 0}])
        wait_until(lambda: "The team qa may hold 0" in next(iter(rig.admin.leases.queue())).reason)
        rig.admin.release(in_the_way)
        assert "The team qa may hold 0 beds" in rig.lab.alice("lease", "queue").stdout
        assert rig.bed_is() == "free"
    finally:
        set_policy()
        rig.admin.users.update("alice", teams=[])
    assert (rig.ended(job).succeeded, rig.counts) == (True, (1, 1))
