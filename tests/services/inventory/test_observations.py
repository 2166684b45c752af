"""What readings, upgrades and publishes make of a device's build and addresses, as pure functions."""

from dataclasses import replace
from ipaddress import ip_address

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper_inventory import matching
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import Kind, ObservationRecord, device_id_of, latest_by_device, with_observations
from bedkeeper_inventory.observations_after_publish import after_publish
from tests.support.booking import bed, booking_need, device, manifest_of, plan_of

STRAY = "192.0.2.9"


def lb(name="lb", build="OLD", host=1):
    return device(name, build=build, ipv4=[f"192.0.2.{host}/24"] if host else [])


class Lab:
    def __init__(self, *beds):
        self.declared, self.log = read_manifest(manifest_of(*beds), Report()), []

    def add(self, *records):
        for record in records:
            self.log.append(replace(record, serial=len(self.log) + 1))

    def note(self, kind, *values, on=("a", "lb")):
        self.add(ObservationRecord(kind, *on, api.Observation(values=values)))

    def publish(self, *beds):
        before, self.declared = self.declared, read_manifest(manifest_of(*beds), Report())
        self.add(*after_publish(before, self.declared, latest_by_device(self.log)))

    @property
    def manifest(self):
        return with_observations(self.declared, latest_by_device(self.log))[0]

    def build(self, name="a"):
        build = matching.builds_of(self.manifest.bed(name).devices, api.BUILD_VERDICT_UNSPECIFIED)
        source = api.BuildSource.Name(build.source).removeprefix("BUILD_SOURCE_").lower()
        return " ".join([*build.builds, source, *["drift"] * build.drift])

    def withholds(self, address=STRAY):
        return ip_address(address) in self.manifest.in_use_on("")


@pytest.fixture
def lab():
    return Lab(bed("a", lb()))


def test_a_publish_ends_an_observation_only_if_it_changes_what_is_installed_and_going_back_does_not_revive_it(lab):
    lab.note(Kind.BUILD, "SEEN")
    lab.publish(bed("a", lb(build="old"), labels={"rack": "7"}), bed("b", lb(host=2)))
    assert (lab.build(), lab.build("b")) == ("SEEN observed drift", "OLD declared")
    lab.publish(bed("a", lb(build="NEW")))
    seen = lab.manifest.bed("a").devices[0].observed_build
    assert (lab.build(), seen.values, seen.stale) == ("NEW declared", ["SEEN"], True)
    lab.publish(bed("a", lb()))
    assert lab.build() == "OLD declared"


def test_drift_is_from_a_successful_upgrade_until_the_manifest_says_something_new(lab):
    lab.note(Kind.BUILD, "NEW")
    lab.note(Kind.UPGRADED, "NEW")
    assert lab.build() == "NEW observed"
    lab.note(Kind.BUILD, "OLD")
    assert lab.build() == "OLD observed drift"
    lab.publish(bed("a", lb(build="NEWER")))
    lab.note(Kind.BUILD, "NEW")
    assert lab.build() == "NEW observed drift"


@pytest.mark.parametrize("asked", [{}, {"allow_no_record": True}, {"name": "a"}])
@pytest.mark.parametrize("kind", ["load-balancer", "ecu"])
def test_an_unknown_build_matches_nothing(asked, kind):
    lab = Lab(bed("a", device("lb", kind, "OLD"), device("other", "gateway", "OLD")))
    lab.note(Kind.CHANGING)
    with pytest.raises((errors.NoMatchingBed, errors.BuildMismatch), match="unknown build on lb, until `bedkeeper obs"):
        plan_of(lab.manifest, booking_need(build="OLD", **asked))
    for allowed in (booking_need("a"), booking_need(build="OLD", allow_upgrade=True)):
        assert plan_of(lab.manifest, allowed).alternatives[0].label == "a"


def test_a_seat_that_never_had_a_build_does_not_spoil_an_upgrade():
    lab = Lab(bed("a", lb(), device("pc", "client")))
    lab.note(Kind.CHANGING, on=("a", "pc"))
    assert lab.build() == "OLD declared"


def test_a_device_matches_if_each_build_that_it_shows_is_a_name_of_the_one_asked_for():
    lab = Lab(bed("a", device("lb", installed={"build": "R1-debug", "base": "R1"})))
    lab.note(Kind.BUILD, "R1-debug", "R1")
    assert plan_of(lab.manifest, booking_need(build="R1")).alternatives
    lab.note(Kind.BUILD, "R1", "R2")
    with pytest.raises(errors.NoMatchingBed, match="carries R1, R2"):
        plan_of(lab.manifest, booking_need(build="R1"))


@pytest.mark.parametrize(
    "publishes",
    [
        pytest.param([[bed("z", lb())]], id="the bed is renamed"),
        pytest.param([[bed("z", lb("dut", host=5))]], id="and the device too, with another address"),
        pytest.param([[bed("a", device("pc", "client")), bed("z", lb())]], id="moved"),
        pytest.param([[bed("a", lb(build="X", host=2)), bed("z", lb())]], id="moved, and another takes its name"),
        pytest.param([[], [bed("z", lb())]], id="dropped, and added under another name"),
        pytest.param([[bed("y", lb())], [bed("z", lb())]], id="renamed twice"),
    ],
)
def test_a_new_name_hides_neither_a_wrong_declaration_nor_an_address_in_use(lab, publishes):
    lab.note(Kind.BUILD, "NEW")
    lab.note(Kind.ADDRESSES, "192.0.2.1/24", f"{STRAY}/24")
    for beds in publishes:
        lab.publish(*beds)
    assert (lab.build("z"), lab.withholds()) == ("unknown", True)
    for each in lab.declared.devices:
        lab.note(Kind.BUILD, "OLD", on=device_id_of(each))
        lab.note(Kind.ADDRESSES, *(str(interface.address) for interface in each.interfaces), on=device_id_of(each))
    assert (lab.build("z"), lab.withholds()) == ("OLD observed", False)


@pytest.mark.parametrize(
    ("seen", "declared_anew", "build"),
    [("NEW", "OLD", "unknown"), ("NEW", "NEWER", "NEWER declared"), ("OLD", "OLD", "OLD declared")],
)
def test_a_device_that_is_added_again_is_not_credited_with_its_old_observation(lab, seen, declared_anew, build):
    lab.note(Kind.BUILD, seen)
    lab.publish()
    lab.publish(bed("a", lb(build=declared_anew, host=0)))
    assert lab.build() == build


def test_renaming_many_beds_puts_in_doubt_only_the_one_that_had_drifted():
    lab = Lab(bed("a", lb()), bed("b", lb(host=2)))
    lab.note(Kind.BUILD, "NEW")
    lab.publish(bed("y", lb()), bed("z", lb(host=2)), bed("new", lb(host=3)))
    assert [lab.build(name) for name in ("y", "z", "new")] == ["unknown", "OLD declared", "OLD declared"]


@pytest.mark.parametrize(
    "clue",
    [
        lambda number: {"ssh": {"host": f"lb{number}", "user": "admin", "secret": "key"}},
        lambda number: {"management": f"198.51.100.{number}"},
    ],
    ids=["ssh", "management"],
)
def test_an_observed_build_does_not_stay_with_a_name_that_two_beds_swap(clue):
    def beds(*names):
        return [bed(name, lb() | clue(number), agent="rack") for number, name in enumerate(names, 1)]

    lab = Lab(*beds("a", "b", "c"))
    lab.note(Kind.BUILD, "NEW")
    lab.note(Kind.BUILD, "NEW", on=("c", "lb"))
    lab.publish(*beds("b", "a", "c"))
    assert [lab.build(name) for name in "abc"] == ["unknown", "unknown", "NEW observed drift"]


def test_a_new_address_keeps_the_build_and_ends_the_drift_but_frees_nothing(lab):
    lab.note(Kind.BUILD, "NEW")
    lab.note(Kind.ADDRESSES, "192.0.2.1/24")
    lab.publish(bed("a", lb(host=2)))
    seen = lab.manifest.bed("a").devices[0].observed_addresses
    assert (lab.build(), seen.stale, seen.drift) == ("NEW observed drift", True, False)
    assert lab.withholds("192.0.2.1")


def test_a_stored_reading_of_no_addresses_has_read_nothing(lab):
    lab.note(Kind.ADDRESSES)
    assert lab.manifest.bed("a").devices[0].observed_addresses is None
