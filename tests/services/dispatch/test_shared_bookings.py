"""A colleague runs jobs under a shared booking, in their own name."""

import json

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_RUNNING
from tests.support.gateway import PASSING, zipped
from tests.support.jobs import outcome

ENDLESS = {"test_it.py": "import time\ndef test_it():\n    time.sleep(600)\n"}


def test_a_colleague_runs_and_reads_jobs_until_the_share_ends(rig):
    alice, booking = rig.alice, rig.alice.book("rig")
    own = rig.run(run=booking)
    with rig.lab.bob.client() as bob:
        with pytest.raises(errors.NotAvailableToYou):
            bob.jobs.submit(zipped(PASSING), run=booking)
        assert "shared with bob" in rig.lab.alice("lease", "share", "rig", "--with", "bob").stdout
        assert bob.jobs.get(own).succeeded
        for change in (bob.jobs.cancel, bob.jobs.retry):
            with pytest.raises(errors.NotAvailableToYou):
                change(own)
        with pytest.raises(errors.NotAvailableToYou, match="only shared with you"):
            bob.release("rig")

        job = bob.jobs.submit(zipped(ENDLESS), run="rig")
        rig.until(job, lambda latest: latest.state == JOB_STATE_RUNNING)
        assert (alice.jobs.get(job).owner, job.lease_id) == ("bob", booking.lease_id)
        listed = json.loads(rig.lab.bob("job", "list", "--lease", "rig", "--json").stdout)["jobs"]
        assert [each["owner"] for each in listed] == ["bob", "alice"]

        assert rig.lab.alice("lease", "unshare", "rig", "--with", "bob").returncode == 0
        ended = rig.ended(job)
        assert (outcome(ended), ended.cancelled_by, rig.bed_is()) == ("cancelled", "alice", "held")
        assert [each.owner for each in bob.jobs.all(lease_id=booking.lease_id)] == ["bob"]
        for call in (lambda: bob.jobs.get(own), lambda: bob.jobs.submit(zipped(PASSING), run=booking, rerun=True)):
            with pytest.raises(errors.NotAvailableToYou):
                call()
        assert "unshared with bob" in rig.lab.alice("lease", "history", "rig").stdout

        alice.leases.transfer(booking, "bob")
        with pytest.raises(errors.NotAvailableToYou):
            bob.jobs.get(own)
