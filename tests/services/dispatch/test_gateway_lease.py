"""The gateway's own lease, when its release or its grant is lost."""

import json

import pytest
import yaml

from tests.support.gateway import WAITING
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


def test_a_running_job_keeps_its_lease_from_another_bed_of_the_same_gateway(rig):
    manifest = yaml.safe_load(rig.admin.documents.get("beds").content)
    manifest["beds"].append(next(each for each in manifest["beds"] if each["name"] == "rig") | {"name": "twin"})
    rig.admin.documents.put("beds", json.dumps(manifest).encode())
    running = rig.until(rig.submit(WAITING), lambda job: outcome(job) == "accepted")
    job = rig.run(bed="twin")
    assert (outcome(job), holder(rig)) == ("not_sent", f"run:alice/{running.job_id}")
    assert running.job_id in job.reason
