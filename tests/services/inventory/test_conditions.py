"""What `--where` takes. A search, a plan and a test that holds the bed must agree."""

from itertools import pairwise

import pytest
import yaml

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.bed_fit import BedRequest, shortfalls
from bedkeeper.bookings import Booking
from bedkeeper.contract.condition_parser import parse_conditions
from bedkeeper.contract.versions import version_in
from bedkeeper_inventory import facts, matching, ranking
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.needs import requirement_of
from bedkeeper_inventory.planning import Planner
from tests.support.booking import booking_need, need_of, plan_of
from tests.support.conditions import BEDS, ROWS

LAB = read_manifest(BEDS, Report())


def held(name):
    keys = [key for device in LAB.bed(name).devices for key in device.keys]
    return Booking(Run(result={"booking": Planner(LAB, booking_need(name)).describe(name, keys)}), Lease())


@pytest.mark.parametrize(
    ("where", "beds"),
    [
        *ROWS.items(),
        (" REV == V2 ", "a"),
        ("rev not in (v2, 'v3')", "cd"),
        ("rev NOTIN(v2)", "bcd"),
        ("rev!=v2, rev!=v3, memory_gb", "cd"),
        ("tags!=5g", "bcd"),
        ("tags in (5g,lte)", "ab"),
        ("tags", "abc"),
        ("tags='ble,5g'", ""),
        ("wifi=true", "a"),
        ("wifi=yes", ""),
        ("memory_gb=16", ""),
        ("memory_gb=16.0", "b"),
        ("memory_gb>-1.5", "abc"),
        ("speeds>25", "a"),
        ("Asset Tag=North Lab 1", "a"),
        ("'os.version'=3", "a"),
        ('"build"=nightly', "b"),
        ("build!=17.9", "ac"),
        ("build in (17.10.0, Edge_18_0)", "ac"),
        ("build=SecureEdge_18_0", "c"),
        ("build>=Edge_17", "c"),
        ("build>17.9, build<=17.10", "a"),
        ("build<15.2(4)M7", ""),
        ("!build", "d"),
        ("board.build>=17.10", "ac"),
        ("board.chip!=x1", "abd"),
        ("!board.chip", "d"),
        ("!psu.volts", ""),
        ("board.chip=x2, board.ram>=8", "b"),
        ("board.chip=x1, board.ram>=8", "a"),
        ("Board.Product=Dev Kit", "a"),
        ("board.name=b2", "ab"),
    ],
)
def test_which_beds_a_condition_takes(where, beds):
    assert "".join(n for n in "abcd" if not shortfalls(held(n), BedRequest(None, {"where": where}), None)) == beds
    booking = booking_need(where=[where])
    if not beds:
        with pytest.raises(errors.NoMatchingBed, match="Nearest"):
            plan_of(LAB, booking)
        return
    assert "".join(each.label for each in plan_of(LAB, booking).alternatives) == beds
    found = ranking.ranked([matching.match(each, requirement_of(booking.need, LAB)) for each in LAB.beds.values()], {})
    assert "".join(each.candidate.bed.name for each in found) == beds


def offered(**wanted):
    return {
        each.label: [(group.count, [option.keys[0].split("/")[2] for option in group.options]) for group in each.groups]
        for each in plan_of(LAB, booking_need(**wanted)).alternatives
    }


def test_only_the_devices_that_match_are_offered():
    x2 = ["board.chip=x2"]
    assert offered(need={"board": 1}, where=x2) == {"a": [(1, ["b2"])], "b": [(1, ["b1", "b2"])]}
    assert offered(need={"board": 2}, where=x2) == {"b": [(2, ["b1", "b2"])]}
    assert offered(need={"board": 1}, where=[*x2, "board.ram>=8"]) == {"b": [(1, ["b2"])]}
    assert offered(need={"psu": 1}, where=x2) == {"a": [(1, ["psu"]), (1, ["b2"])]}
    assert offered(where=[*x2, "rev=v2"]) == {"a": [(2, ["b2", "b1"]), (1, ["psu"])]}
    with pytest.raises(errors.NoMatchingBed, match="do not meet the need"):
        Planner(LAB, booking_need(need={"board": 1}, where=x2)).describe("a", ["bed/a/b1"])
    with pytest.raises(errors.NoMatchingBed, match=r"a has 1 board with board\.chip=x2, not 2"):
        offered(name="a", need={"board": 2}, where=x2)


def test_a_whole_bed_needs_the_build_on_every_judged_device():
    tree = yaml.safe_load(BEDS)
    tree["beds"][0]["devices"][0]["installed"] = {"build": "16.1"}
    lab = read_manifest(yaml.safe_dump(tree).encode(), Report())
    with pytest.raises(errors.NoMatchingBed, match=r"a has 16\.1 on b1, which fails build>17"):
        plan_of(lab, booking_need("a", where=["build>17"]))
    (only,) = plan_of(lab, booking_need("a", need={"board": 1}, where=["build>17"])).alternatives
    assert [option.keys for option in only.groups[0].options] == [["bed/a/b2"]]


def test_a_list_is_in_the_facts_and_label_takes_one_of_its_values():
    found = facts.declared_facts(LAB.bed("a"))
    assert (found.labels["tags"], found.label_lists["tags"].values) == ("BLE,5g", ["BLE", "5g"])
    assert set(found.label_lists) == {"tags", "speeds"}
    assert list(offered(labels={"Tags": "ble"})) == ["a"]


def test_versions_in_order():
    names = "9 15.2(4)M7 15.2(4)M10 17.9 17.9.4 17.9.4a 17.9.4b 17.10 18.0beta2 18.0-rc1 18rc2 18 21.4R3-S5 21.4R10"
    assert [(a, b) for a, b in pairwise(names.split()) if not version_in(a).order < version_in(b).order] == []
    same = "17.09.04 v17.9.4.0 IOS17.9.4 Edge_17_9_4 C9300_17.9.4 x86_64-17.9.4 cat9k_iosxe.17.09.04 17-9-4"
    assert {version_in(name).order for name in same.split()} == {version_in("17.9.4").order}
    assert version_in("nightly") is None


@pytest.mark.parametrize(
    ("where", "position", "words"),
    [
        ("", 1, "at its end: expected the name of a label"),
        ("=v2", 1, "expected the name of a label"),
        ("rev=", 5, "expected a value"),
        ("rev=>3", 5, "at character 5, '>3': expected a value"),
        ("rev<>3", 5, "expected a value"),
        ("rev in v2", 8, "a list in brackets"),
        ("rev in (v2", 11, "a closing bracket"),
        ("rev in ()", 9, "expected a value"),
        ("rev='v2", 5, "never closed"),
        ("!rev=v2", 5, "expected the end"),
        ("rev=v2,", 8, "expected the name"),
        ("rev=v2 and wifi", 8, "a comma and another condition"),
        ("wifi or rev", 6, "expected =, !="),
        ("rev!=v3 wifi", 9, "in quotes"),
        ("rev!=v*", 7, "in quotes"),
        ("rev!=v2|v3", 8, "in quotes"),
        ("memory_gb>=16GB", 12, "expected a number"),
        ("memory_gb>=nan", 12, "expected a number"),
        ("build>latest", 7, "expected a version"),
        ("board.=x2", 7, "the device's label"),
        ("rev=\x1b[2J", 5, "control character"),
    ],
)
def test_a_malformed_condition_points_at_the_place(where, position, words):
    with pytest.raises(errors.InvalidArgument) as caught:
        parse_conditions([where])
    assert words in caught.value.message
    assert caught.value.metadata["position"] == str(position)


@pytest.mark.parametrize("where", [["a" * 1001], ["a"] * 101, ["a," * 100 + "a"]])
def test_conditions_past_a_limit_are_refused(where):
    with pytest.raises(errors.LimitExceeded):
        requirement_of(need_of(where=where), LAB)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"where": ["!wfii"]}, "No bed has the label 'wfii'. Did you mean 'wifi'?"),
        ({"where": ["memory!=3"], "name": "a"}, "Did you mean 'memory_gb'?"),
        ({"labels": {"revs": "v2"}}, "Did you mean 'rev'?"),
        ({"where": ["chip=x2"]}, "Did you mean 'board.chip'?"),
        ({"where": ["board.chips!=x2"]}, "No board has the label 'chips'. Did you mean 'chip'?"),
        ({"where": ["bord.chip=x2"]}, "No bed has a device of the type 'bord'. Did you mean 'board'?"),
        ({"where": ["os.version=3"]}, 'write "os.version" in quotes'),
        ({"where": ["zzz"]}, "The lab has asset tag, build, memory_gb"),
    ],
)
def test_a_name_that_no_bed_has_is_refused_with_the_nearest(wanted, words):
    with pytest.raises(errors.NoMatchingBed) as caught:
        offered(**wanted)
    assert words in caught.value.message
