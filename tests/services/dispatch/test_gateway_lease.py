"""The gateway's own lease, when its release or its grant is lost."""

import pytest

from tests.support.jobs import dropped, outcome, unanswered


def holder(rig):
    return rig.gateway.caller()("lease_status")["holder"]


@pytest.mark.parametrize(
    "faults", [{"lease_release": dropped}, {"lease_acquire": unanswered}], ids=["lost release", "lost grant"]
)
def test_a_lease_that_an_ended_job_has_left_does_not_turn_the_next_job_away(rig, faults):
    rig.faults.update(faults)
    first = rig.run()
    assert first.job_id in holder(rig)
    rig.reset()
    second = rig.run()
    assert (second.succeeded, rig.counts, holder(rig)) == (True, (1, 1), None)
    assert any(first.job_id in step.summary for step in second.steps)


@pytest.mark.parametrize("actor", ["someone", "alice/00000000-0000-4000-8000-000000000000"])
def test_the_lease_of_anyone_else_is_left_alone(rig, actor):
    rig.gateway.caller(actor).take_lease()
    job = rig.run()
    assert (outcome(job), holder(rig)) == ("not_sent", f"run:{actor}")
    assert f"{actor} holds the gateway's lease" in job.reason
