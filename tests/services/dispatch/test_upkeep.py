"""Pruning, and a restore from a backup."""

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from tests.support.backups import back_up, restore_and_reopen
from tests.support.jobs import dropped, outcome, verdicts

GRANTS = "SELECT token FROM leases.keys WHERE key = 'lock/later'"


def back_up_before(rig, tool, dump):
    def fault(request, forward):
        back_up(rig.lab, dump)
        return forward(request)

    rig.once(tool, fault)


def test_pruning_deletes_old_evidence_and_keeps_the_jobs_and_what_certifies_the_gateway(rig):
    old, first = rig.run(request_id="old"), rig.counts
    rig.device("lb0", build="R0")
    unsent = rig.run({"test_other.py": "def test_it(): pass"}, build="R1")
    rig.device("lb0", build="R1")
    for table in ("evidence", "bundles"):
        rig.sql(f"UPDATE dispatch.{table} SET stored_at = stored_at - interval '31 days'")
    recent = rig.run()

    assert "at least 7 days" in rig.lab.admin("job", "prune", "--older-than", "6d").stderr
    assert "NOT_AVAILABLE_TO_YOU" in rig.lab.alice("job", "prune", "--older-than", "30d").stderr
    deleted = rig.lab.admin.json("job", "prune", "--older-than", "30d")
    assert min(int(deleted["replies_deleted"]), int(deleted["bundles_deleted"])) > 0
    with pytest.raises(errors.NotFound, match="pruned"):
        rig.alice.jobs.evidence(old, old.cases[0].evidence)
    assert rig.alice.jobs.evidence(recent, recent.cases[0].evidence)
    assert (rig.submit(request_id="old"), first, rig.counts) == (old, (1, 1), (2, 2))

    retried = rig.lab.alice("job", "retry", unsent.job_id)
    assert (retried.returncode, "Its bundle has been pruned" in retried.stdout) == (1, True)
    assert not rig.alice.jobs.get(unsent).uncertified


def test_a_restore_forgets_later_leases_and_never_sends_a_job_again(rig, tmp_path):
    dump = tmp_path / "lab.dump"
    rig.alice.release(rig.alice.leases.lock("later"))
    [(token,)] = rig.sql(GRANTS)

    back_up_before(rig, "case_request", dump)
    job, later = rig.run(), rig.alice.leases.lock("later")
    assert (job.succeeded, rig.sql(GRANTS)[0][0]) == (True, token + 1)

    restore_and_reopen(rig.lab, dump)
    again = rig.until(job, lambda job: job.state == api.JOB_STATE_STUCK and job.frozen)
    assert "has a record of this request already" in str(again.steps)
    assert (outcome(again), verdicts(again), rig.counts) == ("unknown", ["no_verdict"], (1, 1))
    assert ("restored from a backup" in again.reason, again.cases[0].raw_result) == (True, "PASS")
    with pytest.raises(errors.NotFound):
        rig.alice.leases.check_fence(later)
    assert (rig.sql(GRANTS)[0][0], rig.admin.leases.audit().ByteSize()) == (token, 0)


@pytest.mark.parametrize("obstacle", ["expired lease", "other build", "cancel", "silent gateway"])
def test_a_restored_job_that_can_no_longer_be_prepared_is_not_called_unsent(rig, tmp_path, obstacle):
    back_up_before(rig, "lease_acquire", dump := tmp_path / "lab.dump")
    job = rig.run(bed=None, need="load-balancer", build="R1") if obstacle == "expired lease" else rig.run(build="R1")
    assert (job.succeeded, job.bed) == (True, "rig")
    if obstacle == "other build":
        rig.device("lb0", build="R0")
    if obstacle == "silent gateway":
        rig.faults["case_request"] = dropped
    statements = {
        "expired lease": ["UPDATE leases.leases SET expires_at = clock_timestamp() WHERE ended_at IS NULL"],
        "cancel": ["UPDATE dispatch.jobs SET cancelled_by = 'alice' WHERE is_open"],
    }
    restore_and_reopen(rig.lab, dump, *statements.get(obstacle, ()))

    again = rig.until(job, lambda job: job.state in (api.JOB_STATE_STUCK, api.JOB_STATE_ENDED))
    assert (outcome(again), again.next_job_id, rig.counts) == ("unknown", "", (1, 1))
    assert [case.raw_result for case in again.cases] == ([] if obstacle == "silent gateway" else ["PASS"])
    rig.until(job, lambda job: job.frozen)


def test_a_restored_job_that_was_waiting_for_a_bed_takes_none(rig, tmp_path):
    job, in_the_way = rig.waiting_retry()
    back_up(rig.lab, dump := tmp_path / "lab.dump")
    rig.alice.release(in_the_way)
    assert rig.ended(job).succeeded
    rig.faults["lease_acquire"] = dropped
    restore_and_reopen(rig.lab, dump)
    rig.alice.release(in_the_way)

    again = rig.ended(job)
    assert (outcome(again), "restored from a backup" in again.reason, rig.counts) == ("unknown", True, (1, 1))
    assert (list(rig.admin.leases.queue()), rig.bed_is()) == ([], "free")
    with pytest.raises(errors.JobConflict):
        rig.alice.jobs.retry(job)
