"""A plan is the same however it is found, and costs no more in a large lab."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedkeeper import errors
from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.api.leases.v1.lease_pb2 import AlternativeList
from bedkeeper_inventory import matching
from bedkeeper_inventory.catalog import declared_snapshot, observed_snapshot
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import Kind, ObservationRecord
from bedkeeper_inventory.planning import Planner
from bedkeeper_inventory.plans import Plans
from tests.support.booking import LB, bed, booking_need, device, manifest_of, many_beds

KINDS, BUILDS = ("load-balancer", "client", "dut"), ("R1", "r2", "R1-fix")
_devices = st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from((None, *BUILDS))), min_size=1, max_size=3)
_beds = st.lists(st.tuples(_devices, st.sampled_from(("North", "south")), st.booleans()), min_size=1, max_size=6)
_needs = st.builds(
    booking_need,
    need=st.dictionaries(st.sampled_from(KINDS), st.integers(1, 2), max_size=2),
    build=st.sampled_from(("", *BUILDS)),
    labels=st.sampled_from(({}, {"Site": "north"})),
    where=st.lists(st.sampled_from(("site!=north", "build>=2", "build!=R1", "!build", "dut.build<2")), max_size=2),
    allow_upgrade=st.booleans(),
    allow_no_record=st.booleans(),
    for_job=st.booleans(),
)
_news = st.lists(
    st.tuples(st.sampled_from((Kind.BUILD, Kind.CHANGING, Kind.CERTIFIED)), st.integers(0, 5), st.sampled_from(BUILDS)),
    max_size=3,
)


def snapshot_of(content):
    return declared_snapshot(read_manifest(content, Report()), "digest")


def after(snapshot, kind, subject, name, value):
    serial = snapshot.version + 1
    record = ObservationRecord(kind, subject, name, Observation(values=[value]), serial=serial)
    return observed_snapshot(snapshot, [record], serial)


def by_looking_at_every_bed(manifest, booking):
    def place(each):
        if booking.for_job:
            return each.executor.removeprefix("doc:") not in manifest.certified, len(each.devices), each.name
        return len(each.devices) if booking.need.devices else 0, each.name

    planner = Planner(manifest, booking)
    ways = [(verdict, place(each), one) for each in manifest.beds.values() for verdict, one in planner.offers_of(each)]
    return [one.alternatives[0] for *_, one in sorted(ways, key=lambda way: way[:2])]


@settings(max_examples=200, deadline=None)
@given(_beds, _needs, _news, st.integers(0, 4))
def test_the_index_gives_the_order_that_looking_at_every_bed_gives(beds, booking, news, most):
    def one(number, devices, site, has_gateway):
        listed = [device(f"d{n}", kind, build) for n, (kind, build) in enumerate(devices)]
        for each in listed:
            if each.get("installed") == {"build": "R1-fix"}:
                each["installed"]["base"] = "R1"
        return bed(
            f"b{number}", *listed, labels={"site": site}, **{"executor": f"doc:g{number}"} if has_gateway else {}
        )

    snapshot = snapshot_of(manifest_of(*(one(number, *each) for number, each in enumerate(beds))))
    with suppress(errors.NoMatchingBed):  # So that the index is in use before the news.
        Planner(snapshot.manifest, booking).alternatives(snapshot.index)
    for kind, number, build in news:
        snapshot = after(
            snapshot, kind, *((f"g{number}", "") if kind == Kind.CERTIFIED else (f"b{number}", "d0")), build
        )
    planner = Planner(snapshot.manifest, booking)
    if expected := by_looking_at_every_bed(snapshot.manifest, booking):
        assert list(planner.alternatives(snapshot.index, most).alternatives) == expected[: most or None]
    else:
        with pytest.raises(errors.NoMatchingBed):
            planner.alternatives(snapshot.index, most)


@pytest.fixture(scope="module")
def large():
    content = json.loads(many_beds(500))
    content["beds"][-1]["labels"] = {"rack": "last"}
    content["beds"][-2]["devices"][0]["installed"]["build"] = "R2"
    return snapshot_of(json.dumps(content).encode())


@pytest.fixture
def matched(monkeypatch):
    """The names of the beds that matching has looked at."""
    names, match = [], matching.match
    monkeypatch.setattr(matching, "match", lambda each, need: names.append(each.name) or match(each, need))
    return names


@pytest.mark.parametrize(
    ("wanted", "count"),
    [
        ({"build": "R1"}, 10),
        ({"need": LB, "addresses": 1}, 10),
        ({"labels": {"rack": "last"}}, 1),
        ({"build": "R2"}, 1),
        ({"where": ["rack in (last,first)"]}, 1),
        ({"where": ["!rack", "build>1"]}, 1),
        ({"where": ["load-balancer.build!=R1"], "need": LB}, 1),
        ({"build": "R3", "allow_upgrade": True}, 10),
    ],
)
async def test_a_new_need_looks_only_at_the_beds_that_it_lists(large, matched, wanted, count):
    plan = await Plans().get(large, booking_need(**wanted), 10)
    assert len(AlternativeList.FromString(plan.alternatives).alternatives) == len(matched) == count


async def test_an_observation_drops_only_the_plans_that_it_changes(large, matched):
    plans, on_r1, any_build = Plans(), booking_need(build="R1"), booking_need()
    before = [await plans.get(large, need, 0) for need in (on_r1, any_build)]
    later = after(after(large, Kind.BUILD, "bed-00003", "lb0", "R2"), Kind.BUILD, "bed-00004", "lb0", "R2")
    matched.clear()
    assert await plans.get(later, any_build, 0) is before[1]
    assert set(matched) == {"bed-00003", "bed-00004"}
    listed = AlternativeList.FromString((await plans.get(later, on_r1, 0)).alternatives)
    assert [each.label for each in listed.alternatives][2:4] == ["bed-00002", "bed-00005"]
    assert await plans.get(large, on_r1, 0) == before[0]
