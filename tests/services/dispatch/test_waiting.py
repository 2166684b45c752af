"""A job that is retried gets its new lease from the orchestrator."""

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
