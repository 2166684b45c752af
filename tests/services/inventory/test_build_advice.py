"""A refusal suggests only an option that would help, and a job's upgrade goes where it can be made."""

import re

import pytest

from bedkeeper import errors
from bedkeeper_definitions.files import template, tree_of
from bedkeeper_inventory.manifest.model import UPGRADE_CHANGE
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import bed, booking_need, device, manifest_of, plan_of


def served(name, build="R1", change="banner"):
    ssh = {"host": f"{name}.lab.example", "user": "admin", "secret": "key"}
    changes = {change: {"devices": ["lb0"], "commands": ["true"]}}
    return bed(name, device("lb0", build=build, ssh=ssh), agent="rack-1", changes=changes)


FIXED, BLANK, UPGRADABLE = served("fixed"), served("blank", None), served("upgradable", change=UPGRADE_CHANGE)
ALONE = bed("alone", device("lb0", build="R1"), executor="doc:gateway")
JOB = {"for_job": True}


def lab(*beds):
    return read_manifest(manifest_of(*beds), Report())


@pytest.mark.parametrize(
    ("beds", "wanted", "options"),
    [
        ([FIXED], JOB, []),
        ([FIXED, UPGRADABLE], JOB | {"name": "fixed"}, []),
        ([FIXED, UPGRADABLE], JOB, ["allow-upgrade"]),
        ([UPGRADABLE], JOB | {"name": "upgradable"}, ["allow-upgrade"]),
        ([ALONE], JOB, ["allow-upgrade"]),
        ([FIXED, BLANK], JOB, ["allow-no-record"]),
        ([FIXED], {}, ["allow-upgrade"]),
        ([BLANK], {}, ["allow-no-record"]),
        ([FIXED, BLANK], {}, ["allow-upgrade", "allow-no-record"]),
        ([UPGRADABLE, BLANK], {"addresses": 1}, []),
        ([UPGRADABLE], {"addresses": 1, "name": "upgradable"}, []),
    ],
)
def test_an_option_is_suggested_only_if_it_gets_a_bed(beds, wanted, options):
    with pytest.raises(errors.BuildMismatch if "name" in wanted else errors.NoMatchingBed) as refused:
        plan_of(lab(*beds), booking_need(build="R2", **wanted))
    assert re.findall(r"--([a-z-]+)", refused.value.message) == options
    for option in options:
        assert plan_of(lab(*beds), booking_need(build="R2", **wanted, **{option.replace("-", "_"): True})).alternatives


def test_a_job_is_told_what_an_upgrade_lacks():
    applied = tree_of(template("bedkeeper"))["change"]["upgrade"]
    with pytest.raises(errors.NoMatchingBed, match=f"a change named {applied}"):
        plan_of(lab(FIXED), booking_need(build="R2", **JOB))


@pytest.mark.parametrize(
    ("beds", "wanted", "listed"),
    [
        ([FIXED, UPGRADABLE], JOB, ["upgradable"]),
        ([FIXED, served("ready", "R2")], JOB, ["ready"]),
        ([FIXED], JOB, ["fixed"]),
        ([FIXED, UPGRADABLE], JOB | {"name": "fixed"}, ["fixed"]),
        ([FIXED, UPGRADABLE], {}, ["fixed", "upgradable"]),
    ],
)
def test_a_job_waits_for_a_bed_that_can_have_its_build_if_there_is_one(beds, wanted, listed):
    plan = plan_of(lab(*beds), booking_need(build="R2", allow_upgrade=True, **wanted))
    assert [each.label for each in plan.alternatives] == listed
