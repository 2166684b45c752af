"""One instrument is never two devices: a new manifest is refused, and in a stored one both are withheld."""

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper_inventory import facts, ranking
from bedkeeper_inventory.manifest import report
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.planning import Planner
from tests.support.booking import bed, booking_need, device, manifest_of, plan_of

# Each row is one instrument, and no two rows are.
SPELLINGS = [
    ["/dev/ttyUSB0", "ASRL/dev/ttyUSB0::INSTR", "asrl/dev/TTYUSB0", "//dev/./ttyUSB0", "spy:///dev/ttyUSB0?color"],
    ["/dev/ttyUSB1"],
    ["COM3", "ASRL3::INSTR", "ASRLCOM3::INSTR"],
    [
        *("TCPIP::192.0.2.4::4001::SOCKET", "tcpip0::192.0.2.4::04001::socket", "TCPIP1::0xC0000204::4001::SOCKET"),
        *("socket://192.0.2.4:4001?logging=debug", "rfc2217://192.0.2.4:4001", "ASRLsocket://192.0.2.4:4001::INSTR"),
    ],
    ["TCPIP::192.0.2.4::4002::SOCKET"],
    [
        *("TCPIP::dmm.example", "TCPIP0::DMM.example.::inst0::INSTR", "TCPIP::dmm.example::hislip0,4880::INSTR"),
        *("TCPIP::dmm.example::INSTR", "TCPIP::dmm.example::5025::SOCKET", "VICP::dmm.example"),
    ],
    ["TCPIP::dmm.example::inst1::INSTR", "TCPIP::dmm.example::hislip1"],
    ["TCPIP::dmm.example::gpib0,5::INSTR", "TCPIP::dmm.example::GPIB0,05"],
    ["TCPIP::dmm.example::gpib0,6::INSTR"],
    ["TCPIP::localhost::7::SOCKET", "TCPIP::127.1::7::SOCKET"],
    ["TCPIP::[2001:db8::1]::7::SOCKET", "socket://[2001:DB8:0::1]:7"],
    ["USB::0x0957::0x1796::MY1", "USB0::2391::6038::my1::0::INSTR", "usb1::0X957::0x1796::MY1::RAW"],
    ["USB::0x0957::0x1796::MY2"],
    ["GPIB::5", "gpib0::05::INSTR"],
    ["GPIB1::5"],
    ["GPIB::5::1"],
]


def wired(name, spelling, broker="rack", **fields):
    kind = "visa" if spelling.upper().startswith(("ASRL", "TCPIP", "VICP", "USB", "GPIB")) else "serial"
    return device(name, "supply", connection={"broker": broker, kind: spelling}, **fields)


def on_bus(name, ids=None, channel="can0"):
    return device(name, "ecu", connection={"broker": "rack", "can": "socketcan", "channel": channel, "ids": ids})


def read(*beds, **top):
    found = Report()
    return read_manifest(manifest_of(*beds, **top), found), found.problems


@pytest.mark.parametrize(("one", "other"), [(row[0], other) for row in SPELLINGS for other in row])
def test_two_spellings_of_one_resource_are_refused(one, other):
    manifest, problems = read(bed("a", wired("psu", one)), bed("b", wired("psu", other, broker="RACK")))
    assert [each.pointer for each in problems] == ["/beds/0/devices/0/connection", "/beds/1/devices/0/connection"]
    assert ("b/psu" in problems[0].message, "a/psu" in problems[1].message) == (True, True)
    assert len({each.resources for each in manifest.devices}) == 1


def test_distinct_resources_brokers_channels_and_frame_ids_are_accepted():
    devices = [wired(f"d{n}", row[0]) for n, row in enumerate(SPELLINGS)]
    devices += [wired("elsewhere", "/dev/ttyUSB0", broker="other"), on_bus("low", "0x0-0xFF")]
    devices += [on_bus("high", "0x100-0x1FF"), on_bus("apart", channel="can1")]
    shared = [wired("quad", "/dev/ttyS0", channels=["1", "2"])]
    manifest, problems = read(bed("a", *devices, uses=["quad/1"]), bed("b", uses=["quad/2"]), shared=shared)
    assert (problems, manifest.withheld) == ([], {})


@pytest.mark.parametrize(
    ("one", "other", "is_refused"),
    [
        ("TCPIP::192.0.2.4::4001::SOCKET", "socket://192.0.2.4:4001", True),
        ("TCPIP::dmm.example", "TCPIP::DMM.example::5025::SOCKET", True),
        *((f"socket://{host}:7",) * 2 + (False,) for host in ("localhost", "127.0.0.2", "[::1]", "169.254.0.9")),
        ("GPIB::5", "GPIB::5", False),
    ],
)
def test_a_network_instrument_is_the_same_from_every_broker(one, other, is_refused):
    manifest, problems = read(bed("a", wired("psu", one, "r1")), bed("b", wired("psu", other, "r2")))
    assert len(problems) == len(manifest.withheld) == 2 * is_refused
    assert len({each.resources for each in manifest.devices}) == 2 - is_refused


def test_devices_on_one_bus_whose_frame_ids_overlap_are_refused():
    ranges = {"wide": "0x0-0x2FF", "inner": "0x100-0x1FF", "edge": "0x2FF-0x3FF", "clear": "0x400-0x4FF"}
    manifest, _ = read(bed("a", *(on_bus(name, ids) for name, ids in ranges.items())))
    assert sorted(manifest.withheld) == ["bed/a/edge", "bed/a/inner", "bed/a/wide"]


@pytest.fixture
def stored():
    return read(
        bed("a", wired("psu", "/dev/ttyUSB0"), device("lb")),
        bed("b", wired("spare", "/dev/ttyUSB1"), uses=["twin"]),
        bed("c", device("lb"), device("x"), device("y")),
        shared=[wired("twin", "ASRL/dev/ttyUSB0::INSTR")],
    )[0]


def offered(manifest, *name, **wanted):
    listed = plan_of(manifest, booking_need(*name, **wanted)).alternatives
    return {key for each in listed for group in each.groups for option in group.options for key in option.keys}


def test_no_booking_takes_a_withheld_device_and_the_rest_can_be_booked(stored):
    assert offered(stored) == {"bed/c/lb", "bed/c/x", "bed/c/y"}
    assert offered(stored, need={"supply": 1}) == {"bed/b/spare"}
    assert offered(stored, "a", need={"load-balancer": 1}) == {"bed/a/lb"}
    for wanted in ({}, {"need": {"supply": 1}}, {"for_maintenance": True}):
        with pytest.raises(errors.NoMatchingBed, match=r"a has psu withheld.*same instrument as that of shared/twin"):
            offered(stored, "a", **wanted)
    with pytest.raises(errors.NoMatchingBed):
        Planner(stored, booking_need(need={"supply": 1})).describe("b", ["shared/twin"])


def test_a_withheld_device_is_named_with_its_cause(stored):
    [unknown] = facts.bed_facts(stored, stored.bed("b"), {}).unknowns
    assert (unknown.kind, unknown.subject) == (api.UNKNOWN_KIND_DEVICE_WITHHELD, "shared/twin")
    row = ranking.whole_bed_row(stored.bed("b"), {})
    assert row.availability == api.AVAILABILITY_WITHHELD
    assert "a/psu" in unknown.missing_fact
    assert "a/psu" in row.reason


def test_a_stored_manifest_loads_however_many_problems_it_has(monkeypatch):
    monkeypatch.setattr(report, "MAX_PROBLEMS", 2)
    content = manifest_of(*(bed(name, wired("psu", "/dev/ttyUSB0")) for name in "abc"))
    assert len(read_manifest(content, Report(is_of_stored_file=True)).withheld) == 3


@pytest.mark.parametrize("other", ["gateway", "doc:Gateway", "gateway@0123456789ab"])
def test_two_beds_with_one_executor_are_refused_and_withheld(other):
    beds = bed("a", device("lb"), executor="gateway"), bed("b", device("lb"), executor=other)
    manifest, problems = read(*beds, bed("c", device("lb"), executor="own"), bed("d", device("lb")))
    assert [each.pointer for each in problems] == ["/beds/0/executor", "/beds/1/executor"]
    assert sorted(manifest.withheld) == ["bed/a/lb", "bed/b/lb"]
    assert "also that of b" in manifest.withheld["bed/a/lb"].withheld
