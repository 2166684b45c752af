"""The cexg template, against a stand-in that answers as cexg and its devices do."""

import json
import re
import time
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import pytest
import yaml

from bedkeeper import errors
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_definitions.files import read_definition, template
from bedkeeper_dispatch.rules.actors import actor_of
from tests.support.booking import SAMPLES
from tests.support.cexg import Cexg
from tests.support.jobs import outcome, verdicts
from tests.support.scripted import http_server

BUILD, NEWER = "Vendor_Beta_X_1_10_5_0_585", "Vendor_Beta_X_1_10_6_0_7"
INSTALL = {"schema": "bed-install@1", "build": "Beta_X-1_10_6_0_7", "image": "Vendor-Beta_X-1_10_6_0_7.click"}
TEMPLATE = read_definition(template("cexg"))
OF_0_1_0 = (SAMPLES / "cexg-definition-0.1.0.yaml").read_bytes()
_numbers = count()


@contextmanager
def serving(rig, version="0.4.4"):
    cexg = Cexg(version)
    cexg.bed = f"cexg{next(_numbers)}"
    cexg.executor = f"{cexg.bed}-gateway"
    options = {"template": "cexg", "secret": "rig-gateway", "seats": {0: "APV0"}, "bundle": b"PK passes"}
    with http_server(cexg.respond) as cexg.url:
        cexg.connect = lambda **more: rig.admin.gateways.connect(cexg.bed, cexg.url, **options | more)
        cexg.run = lambda word, **more: rig.run(f"PK {word}".encode(), cexg.bed, **more)
        yield cexg
        rig.close_jobs()


def in_manifest(rig, name):
    return next(bed for bed in yaml.safe_load(rig.admin.documents.get("beds").content)["beds"] if bed["name"] == name)


@pytest.mark.parametrize("version", ["0.4.0", "0.4.4"])
def test_runs_get_their_true_outcomes(rig, version):
    with serving(rig, version) as cexg:
        is_new = cexg.has_sequences
        certified = cexg.connect().certified
        assert (api.PREMISE_DEADLINES_ENFORCED in certified, len(certified)) == (not is_new, 3 - is_new)
        job = cexg.run("fails", build=BUILD)
        assert verdicts(job) == ["pass", "fail"]
        assert [list(each.values) for each in job.readings] == [[BUILD], cexg.addresses]
        assert not rig.admin.bed(cexg.bed).facts.devices[0].observed_addresses.drift
        assert verdicts(cexg.run("lacks a row")) == ["no_verdict", "no_verdict"]
        job = cexg.run("hangs")
        assert (outcome(job), "the gateway's own" in job.reason, rig.bed_is(cexg.bed)) == ("timed_out", True, "free")
        assert "takes no arguments" in cexg.run("passes", arguments=["-x"]).reason
        assert "takes no time limit" in cexg.run("passes", time_limit="10m").reason

        cexg.loses_submits = True
        job = cexg.run("passes")
        assert (outcome(job), "accepts late ones" in job.reason) == (
            ("unknown", True) if is_new else ("proven_not_executed", False)
        )
        assert "certif" not in job.reason + job.doubt.next_action
    assert [task["payload"] for task in cexg.tasks.values()] == [
        b"PK passes",
        b"PK fails",
        b"PK lacks a row",
        b"PK hangs",
    ]
    assert ("env_prepare" in cexg.heard, "build_install" in cexg.heard) == (cexg.files_by_device, False)


def test_runs_are_filed_under_the_devices_build_and_under_one_holder_and_a_killed_one_freezes_the_bed(rig):
    with serving(rig) as cexg:
        cexg.connect()
        holder = cexg.run("passes").attempts[0].subject
        cexg.is_reachable = False
        job = cexg.run("passes")
        assert (outcome(job), re.findall(r"\w+_reachable", job.reason)) == ("not_sent", ["device_1_reachable"])
        cexg.is_reachable = True

        left = cexg.lease_acquire(holder)
        job = cexg.run("is killed")
        assert (outcome(job), "died in mid-run" in job.reason, rig.bed_is(cexg.bed)) == ("unknown", True, "frozen")
        assert cexg.lease["token"] > left["token"], "a lease that an earlier job left is not used again"
    assert [task["filed_under"] for task in cexg.tasks.values()] == [BUILD] * 3
    assert (holder, len(cexg.records)) == (f"hub/bed/{cexg.bed}", 4)
    cexg.journal_gc(holder, cexg.executor, through=int(time.time() + 60) * 1000)
    assert cexg.records == {}


def test_connect_imports_what_is_on_the_bed_now_and_no_guess(rig):
    with serving(rig) as cexg:
        cexg.bed_topology("someone")
        cexg.addresses[0], pc = "198.51.100.151/28", "198.51.100.152/28"
        cexg.hosts = [{"name": "server7", "type": "服务器", "ipv4": ["198.51.100.146/24"], "_mask_assumed": True}]
        cexg.hosts.append({"name": "pc", "type": "client", "ipv4": [pc], "interfaces": {"eth1": {"ipv4": pc}}})
        cexg.neighbours = {"ens192": ["198.51.100.145"]}
        cexg.connect(tell=(told := []).append)
    bed = in_manifest(rig, cexg.bed)
    assert [device.get("ipv4") for device in bed["devices"]] == [None, [pc], ["198.51.100.151/28"]]
    assert any("could not probe server7" in line for line in told)
    assert rig.alice.book(cexg.bed, addresses=1).addresses == ["198.51.100.147"]


def test_an_upgrade_needs_approval_and_an_image_and_its_cases_must_pass(rig):
    with serving(rig) as cexg:
        cexg.connect()

        def upgrade():
            return rig.alice.jobs.wait(rig.alice.jobs.upgrade(cexg.bed, build=NEWER))

        assert "not approved" in upgrade().reason
        rig.define(cexg.executor, changes=["install-build"])
        assert "change.documents" in upgrade().reason
        assert "build_install" not in cexg.heard

        rig.define(cexg.executor, change=rig.definition(cexg.executor)["change"] | {"documents": {NEWER: INSTALL}})
        cexg.install_result = "FAIL"
        job = upgrade()
        assert (job.exit_code, verdicts(job), job.succeeded) == (0, ["fail"], False)
        cexg.install_result = "PASS"
        assert upgrade().succeeded
        assert cexg.run("passes", build=NEWER).succeeded
    *_, install, run = cexg.tasks.values()
    assert (json.loads(install["payload"]), run["filed_under"]) == (INSTALL, NEWER)


def test_a_definition_of_release_0_1_0_loads_and_is_renewed_with_what_the_lab_put_in(rig):
    with serving(rig) as cexg:
        own = {"credential": "${secret:rig-gateway}", "seats": [{"index": 0, "device": "APV0"}], "changes": ["wipe"]}
        rig.admin.documents.put(cexg.executor, json.dumps(yaml.safe_load(OF_0_1_0) | own).encode())
        with pytest.raises(errors.GatewayUnusable, match="matches the probe's pattern"):
            cexg.connect(seats={})
        own_probe = {"command": "show version", "pattern": r"Software Version : Vendor (\S+)", "expect": "${job.build}"}
        rig.define(cexg.executor, probes={"build": own_probe})
        cexg.connect(seats={})
        assert cexg.run("passes", build="Beta.X-1.10.5.0.585").succeeded
        assert "env_prepare" not in cexg.heard

        with pytest.raises(errors.InvalidArgument, match="--template"):
            cexg.connect(template="", renew=True)
        assert len(cexg.connect(seats={}, secret="", renew=True).certified) == 2
    renewed = rig.definition(cexg.executor)
    assert ({name: renewed[name] for name in own}, renewed["prepare"]["tool"]) == (own, "env_prepare")


@pytest.mark.parametrize(
    ("said", "spelled"),
    [("Vendor Beta.X-1.10.5.0.585", BUILD), ("Vendor (Rel) 2_1.", "Vendor_Rel_2_1"), ("10.5 - beta", "b_10_5_beta")],
)
def test_a_build_is_spelled_as_cexg_spells_it(said, spelled):
    assert TEMPLATE.probes["build"].respell(said) == spelled


def test_each_call_may_take_as_long_as_cexg_allows_itself():
    assert TEMPLATE.probe.timeout > timedelta(seconds=90)
    assert TEMPLATE.results.timeout > timedelta(seconds=120)
    assert TEMPLATE.topology.timeout > timedelta(seconds=240 + 8 * 90)


def test_beds_of_any_name_are_holders_that_cexg_accepts_and_tells_apart():
    actors = [actor_of(api.Job(bed=name), "bed") for name in ("Rack 1", "rack-1", "台架一", "台架二", "ü" * 128)]
    assert all(TEMPLATE.actor.pattern.fullmatch(actor) for actor in actors)
    assert len(set(actors)) == len(actors)
