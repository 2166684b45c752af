"""A failed job's lease becomes its owner's booking."""

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import TERM_BOOKING
from tests.support.gateway import WAITING
from tests.support.jobs import dropped, outcome

FAILING = {"test_it.py": "def test_fails(): assert False"}
# It passes only if the wide fixture gives the job's bed.
FLASHED = {
    "test_it.py": """
import pytest
@pytest.fixture(scope="module")
def flashed(module_bed): return module_bed.bed
@pytest.mark.bed(need="client")
def test_one(flashed): assert flashed == "rig"
def test_two(flashed, bed): assert flashed == bed.bed
"""
}


def test_the_owner_goes_on_with_the_booking_while_a_waiter_stays_behind(rig):
    in_the_way = rig.admin.book("rig")
    job = rig.submit(FAILING, keep_on_failure="1h", wait="1h", detach=True)
    wait = rig.admin.waits.book("rig", wait="1h")
    rig.admin.release(in_the_way)
    failed = rig.ended(job)
    lease = rig.alice.leases.get("rig")
    assert (lease.lease_id, lease.term, lease.expires_at) == (failed.lease_id, TERM_BOOKING, failed.kept_until)
    assert "was kept as a booking of alice" in rig.lab.alice("job", "status", job.job_id).stdout

    again = rig.run(FLASHED, run=job.run_id)
    assert (again.succeeded, again.lease_id) == (True, lease.lease_id)
    assert rig.alice.extend("rig", "1h").expires_at.seconds == lease.expires_at.seconds + 3600
    with pytest.raises(errors.InvalidArgument, match="A booking stays"):
        rig.submit(run="rig", keep_on_failure="1h")
    assert not rig.admin.waits.get(wait).lease_id
    rig.alice.release("rig")
    granted = rig.admin.waits.booking(wait)
    assert granted.bed == "rig"
    with pytest.raises(errors.NotFound, match="holds no device 'lamp'"):  # It is no job's, so it may switch power.
        granted.power("lamp", "status")
    intervals = rig.admin.leases.usage("1h", bed="rig").intervals
    assert [each.holder for each in intervals if each.lease_id == lease.lease_id] == ["alice"]


def test_a_job_that_passes_or_never_runs_keeps_nothing_and_the_terms_are_checked_first(rig):
    with pytest.raises(errors.LeaseTermExceeded):
        rig.submit(keep_on_failure="300d")
    assert rig.heard == []
    passed = rig.run(keep_on_failure="1h", wait="1h", detach=True)
    assert (passed.succeeded, passed.HasField("kept_until"), rig.bed_is()) == (True, False, "free")
    rig.faults["lease_acquire"] = dropped
    assert (outcome(rig.run(keep_on_failure="1h")), rig.bed_is()) == ("not_sent", "free")


def test_an_unknown_job_says_that_its_bed_was_not_kept(rig):
    job = rig.submit(WAITING, keep_on_failure="1h")
    rig.admin.leases.force_release(rig.until(job, lambda job: job.state == api.JOB_STATE_RUNNING).lease_id, "needed")
    unknown = rig.until(job, lambda job: job.frozen)
    assert ("unknown" in unknown.not_kept_reason, list(rig.admin.leases.live())) == (True, [])
