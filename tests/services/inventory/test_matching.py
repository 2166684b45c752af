"""Ranking and planning, as pure functions."""

from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, KeyState
from bedkeeper_inventory import matching, ranking
from bedkeeper_inventory.addresses import AddressSet, address_at, address_number
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.needs import requirement_of
from bedkeeper_inventory.planning import Planner
from tests.support.booking import LB, bed, booking_need, device, manifest_of, need_of, plan_of


def lab(*beds):
    return read_manifest(manifest_of(*beds), Report())


def held(key, until=None, **fields):
    return KeyState(key=f"bed/{key}", lease_id="1", holder="bob", free_at=until and {"seconds": until}, **fields)


def rows(manifest, *states, **wanted):
    requirement = requirement_of(need_of(**wanted), manifest)
    view = {state.key: state for state in states}
    matched = [matching.match(bed, requirement) for bed in manifest.beds.values()]
    return [ranking.row(each, view) for each in ranking.ranked(matched, view)]


def on(name, build, *more):
    return bed(name, device("lb", build=build), *more)


def test_the_whole_order():
    manifest = lab(
        on("a-frozen", "R1"),
        on("b-maintained", "R1"),
        on("c-upgrade", "R0"),
        on("d-no-record", None),
        on("e-no-promise", "R1"),
        on("f-late", "R1"),
        on("g-soon", "R1"),
        on("h-spare", "R1", device("c", "client")),
        on("j-free", "R1"),
        on("I-free", "R1"),
    )
    states = [
        held("a-frozen/lb", freezes=[{"reason": "fan"}]),
        held("b-maintained/lb", 1, purpose=PURPOSE_MAINTENANCE),
        held("e-no-promise/lb"),
        held("f-late/lb", 200),
        held("g-soon/lb", 100),
    ]
    found = rows(manifest, *states, need=LB, build="R1")
    assert "".join(row.bed[0] for row in found) == "Ijhgfedcba"
    assert found[-1].reason == "match: R1 (declared); frozen: fan. Once that is settled, thaw it"


def test_among_devices_of_a_type_the_free_match_is_chosen():
    manifest = lab(bed("a", device("old", build="R0"), device("busy", build="R1"), device("free", build="R1")))
    assert rows(manifest, held("a/busy", 1), need=LB, build="R1")[0].devices == ["free"]
    assert rows(manifest, held("a/busy", 1), held("a/free", 2), need=LB, build="R1")[0].devices == ["busy"]


@pytest.mark.parametrize(
    ("devices", "verdict"),
    [
        ([device("lb", build="R1"), device("c", "client", "other")], api.BUILD_VERDICT_MATCH),
        ([device("lb"), device("c", "client", "R1")], api.BUILD_VERDICT_NO_RECORD),
        ([device("one", build="R1"), device("two")], api.BUILD_VERDICT_NO_RECORD),
        ([device("one", build="R0"), device("two")], api.BUILD_VERDICT_NEEDS_UPGRADE),
        ([device("dut", "ecu", "R1"), device("psu", "power-supply")], api.BUILD_VERDICT_MATCH),
        ([device("dut", "ecu", "R1"), device("gw", "gateway", "R0")], api.BUILD_VERDICT_NEEDS_UPGRADE),
        ([device("psu", "power-supply")], api.BUILD_VERDICT_NO_RECORD),
    ],
)
def test_which_devices_the_build_is_judged_on(devices, verdict):
    assert rows(lab(bed("a", *devices)), build="R1")[0].build.verdict == verdict


def test_builds_match_through_any_chain_of_bases_but_not_through_a_conflict():
    pairs = {"a": ("A", "B"), "b": ("B", "C"), "c": ("C", "A"), "x": ("X", "P"), "y": ("X", "Q")}
    manifest = lab(
        *(bed(name, device("lb", installed={"build": b, "base": base})) for name, (b, base) in pairs.items())
    )

    def matches(build):
        return [row.bed for row in rows(manifest, build=build) if row.build.verdict == api.BUILD_VERDICT_MATCH]

    assert (matches("c"), matches("P"), matches("X")) == (["a", "b", "c"], ["x"], ["x", "y"])


def test_any_free_match_is_offered_before_any_upgrade():
    manifest = lab(bed("a", device("new", build="R1"), device("old", build="R0")), on("b", "R1", device("c", "client")))
    listed = plan_of(manifest, booking_need(need=LB, build="R1", allow_upgrade=True))
    offered = [[option.keys[0] for option in each.groups[0].options] for each in listed.alternatives]
    assert offered == [["bed/a/new"], ["bed/b/lb"], ["bed/a/new", "bed/a/old"]]


def test_a_bed_too_large_for_one_lease_does_not_spoil_the_others():
    manifest = lab(bed("huge", device("matrix", channels=[f"c{n}" for n in range(1025)])), bed("small"))
    assert [each.label for each in plan_of(manifest, booking_need()).alternatives] == ["small"]


@pytest.mark.parametrize(
    "granted",
    [
        ["bed/a/lb"],
        ["bed/a/lb", "ip/192.0.2.0/192.0.2.1"],
        ["bed/a/old", "ip/192.0.2.0/192.0.2.2"],
        ["bed/a/lb", "bed/a/gone", "ip/192.0.2.0/192.0.2.2"],
    ],
)
def test_keys_that_the_plan_could_not_have_given_are_refused(granted):
    manifest = lab(bed("a", device("lb", build="R1", ipv4=["192.0.2.1/24"]), device("old", build="R0")))
    planner = Planner(manifest, booking_need(need=LB, build="R1", addresses={"192.0.2.0/24": 1}))
    assert planner.describe("a", ["bed/a/lb", "ip/192.0.2.0/192.0.2.2"]).addresses[0].address == "192.0.2.2"
    with pytest.raises(errors.NoMatchingBed):
        planner.describe("a", granted)


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(lambda ends: tuple(sorted(ends))))


@settings(derandomize=True, deadline=None)
@given(SPANS, SPANS)
def test_an_address_set_agrees_with_a_plain_set(some, others):
    def members(intervals):
        return {number for first, last in intervals for number in range(first, last + 1)}

    left, expected = AddressSet(some).without(AddressSet(others)), members(some) - members(others)
    assert (members(left.intervals), left.size) == (expected, len(expected))
    assert {number for number in range(42) if address_at(number) in left} == expected


def test_the_two_families_never_meet():
    ends = [address_number(ip_address(text)) for text in ("255.255.255.255", "::")]
    assert len(AddressSet((end, end) for end in ends).intervals) == 2
