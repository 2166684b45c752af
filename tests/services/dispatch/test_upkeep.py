"""Pruning, and a restore from a backup."""

import pytest

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_launcher.postgres.programs import find_programs
from tests.support.jobs import outcome, verdicts
from tests.support.tools import output_of

DISCONNECT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()
"""
GRANTS = "SELECT token FROM leases.keys WHERE key = 'lock/later'"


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
    programs, url, dump = find_programs(), rig.lab.database_url, tmp_path / "lab.dump"
    rig.alice.release(rig.alice.leases.lock("later"))
    [(token,)] = rig.sql(GRANTS)

    def back_up(request, forward):
        """While the job is unsent."""
        output_of(programs / "pg_dump", "--format", "custom", "--file", dump, url)
        return forward(request)

    rig.once("case_request", back_up)
    job, later = rig.run(), rig.alice.leases.lock("later")
    assert (job.succeeded, rig.sql(GRANTS)[0][0]) == (True, token + 1)

    for name in ("dispatch", "leases"):
        rig.lab.service(name).suspend()
    try:
        rig.sql(DISCONNECT)
        output_of(programs / "pg_restore", "--clean", "--no-owner", "--single-transaction", "--dbname", url, dump)
    finally:
        for name in ("dispatch", "leases"):
            rig.lab.kill(name)
    rig.lab.await_recovery()
    assert rig.admin.reopen(reason="nobody is on a bed")

    again = rig.until(job, lambda job: job.state == api.JOB_STATE_STUCK and job.frozen)
    assert "has a record of this request already" in str(again.steps)
    assert (outcome(again), verdicts(again), rig.counts) == ("unknown", ["no_verdict"], (1, 1))
    assert ("restored from a backup" in again.reason, again.cases[0].raw_result) == (True, "PASS")
    with pytest.raises(errors.NotFound):
        rig.alice.leases.check_fence(later)
    assert (rig.sql(GRANTS)[0][0], rig.admin.leases.audit().ByteSize()) == (token, 0)
