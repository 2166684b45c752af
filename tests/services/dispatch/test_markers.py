"""A job's tests are held to their `bed` markers, although they cannot ask the lab."""

import json

import yaml

from tests.support.jobs import outcome, verdicts


def verdicts_of(rig, *wishes, **options):
    source = f"""
import pytest

@pytest.mark.parametrize("_", [pytest.param(n, marks=pytest.mark.bed(**wish)) for n, wish in enumerate({wishes!r})])
def test_it(_): pass
"""
    job = rig.run({"test_it.py": source}, **options)
    return [verdict == "pass" for verdict in verdicts(job)], rig.lab.alice.ok("job", "logs", job.job_id)


def test_a_marker_that_the_bed_does_not_meet_is_an_error(rig):
    manifest = yaml.safe_load(rig.admin.documents.get("beds").content)
    next(bed for bed in manifest["beds"] if bed["name"] == "rig")["labels"] = {"site": "North"}
    alias = {"name": "lb0", "type": "load-balancer", "installed": {"build": "SecureR1", "base": "R1"}}
    manifest["beds"].append({"name": "secure", "devices": [alias]})
    rig.admin.documents.put("beds", json.dumps(manifest).encode())
    met = [{"need": {"Load Balancer": 2}, "build": "r1", "labels": {"Site": "north"}}, {"build": "SecureR1"}]
    unmet = {
        "has no traffic-generator": {"need": "traffic-generator"},
        "has 2 load-balancer, not 3": {"need": {"load-balancer": 3}},
        "carries R1, not R2": {"build": "R2"},
        "carries no build on record, not R1": {"need": "client", "build": "R1"},
        "has site=North, not south": {"labels": {"site": "south"}},
    }
    passed, logs = verdicts_of(rig, *met, *unmet.values())
    assert passed == [True] * len(met) + [False] * len(unmet)
    assert [words for words in unmet if words not in logs] == []


def test_a_marker_is_judged_by_the_build_that_the_job_has_read(rig):
    for name in ("lb0", "lb1"):
        rig.device(name, build="R2")
    try:
        assert verdicts_of(rig, {"build": "R1"}, {"build": "R2"})[0] == [False, True]
    finally:
        for name in ("lb0", "lb1"):
            rig.device(name, build="R1")
        rig.alice.jobs.wait(rig.alice.jobs.observe("rig"))


def test_a_job_is_placed_by_its_conditions_and_not_sent_if_a_probe_contradicts_them(rig):
    manifest = yaml.safe_load(rig.admin.documents.get("beds").content)
    bed = next(bed for bed in manifest["beds"] if bed["name"] == "rig")
    bed["labels"] = {"rev": "v2", "tags": ["ble", "5g"], "memory_gb": 16}
    bed["devices"][1]["labels"] = {"chip": "x2"}
    manifest["beds"].append({"name": "other", "labels": {"wifi": "yes"}, "devices": [{"name": "d", "type": "dut"}]})
    rig.admin.documents.put("beds", json.dumps(manifest).encode())
    met = ["rev=v2", "rev!=v3", "rev in (v2,v4)", "tags=5g", "tags", "!wifi", "memory_gb>=16", "build<2"]
    met += ["Load Balancer.chip=x2"]
    unmet = ["rev!=v2", "wifi", "memory_gb>16", "build>=2", "load-balancer.chip=x1", "rev=>3"]
    passed, logs = verdicts_of(rig, *({"where": each} for each in met + unmet), where=met)
    assert passed == [True] * len(met) + [False] * len(unmet)
    assert "has R1 on lb0, which fails build>=2" in logs
    assert "malformed at character 5" in logs

    rig.device("lb1", build="R2")
    try:
        job = rig.run(where="build<2")
        assert (outcome(job), job.reason) == ("not_sent", "rig has R2 on lb1, which fails build<2.")
    finally:
        rig.device("lb1", build="R1")
        rig.alice.jobs.wait(rig.alice.jobs.observe("rig"))
