"""Ports, management subnets, floating addresses and separate networks, in a bed's facts."""

from ipaddress import ip_address, ip_network

import pytest

from bedkeeper.api.inventory.v1.bed_pb2 import AddressKind, Observation, Protocol
from bedkeeper.contract.context_format import context_of
from bedkeeper.errors import AddressesExhausted, NoMatchingBed
from bedkeeper_inventory import facts
from bedkeeper_inventory.manifest.new_keys import cover_for
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.observations import Kind, ObservationRecord, latest_by_device, with_observations
from bedkeeper_inventory.planning import Planner
from tests.support.booking import bed, booking_need, device, manifest_of, plan_of

SUBNET = ip_network("192.0.2.0/29")
LB, CLIENT = device("lb0", ipv4="192.0.2.1/29"), device("c0", "client", ipv4="192.0.2.6/29")


def read(*beds, **top):
    manifest = read_manifest(manifest_of(*beds, **top), report := Report())
    assert (report.problems, report.warnings) == ([], [])
    return manifest


def facts_of(manifest, name="a"):
    return facts.bed_facts(manifest, manifest.bed(name), {})


def kind_of(manifest, address):
    [found] = facts.resolve(manifest, manifest.bed("a"), {}, [address])
    return AddressKind.Name(found.kind).removeprefix("ADDRESS_KIND_"), found.device


def seen(manifest, subject, name, *addresses):
    record = ObservationRecord(Kind.ADDRESSES, subject, name, Observation(values=addresses), serial=1)
    return with_observations(manifest, latest_by_device([record]))[0]


def test_ports_links_and_vlans_reach_the_context_file():
    ports = {"Ethernet1/1": {"ipv4": "192.0.2.1/29", "link": "Left", "vlan": 101}, "spare": None}
    client = device("c0", "client", interfaces=[{"name": "eth0", "link": "left"}, "eth1"], management="C0.lab.example")
    manifest = read(bed("a", device("lb0", interfaces=ports), client, network="North"))
    booking = Planner(manifest, booking_need("a")).describe("a", ["bed/a/lb0", "bed/a/c0"])
    context = context_of(booking, lease_id="", run_id="", parameters={}, build_names={})
    devices = {each["name"]: each for each in context["devices"]}
    assert devices["lb0"]["interfaces"] == [
        {"name": "Ethernet1/1", "addresses": ["192.0.2.1/29"], "link": "Left", "vlan": 101},
        {"name": "spare", "addresses": [], "link": "", "vlan": 0},
    ]
    assert (devices["c0"]["management"], context["facts"]["network"]) == ("c0.lab.example", "north")
    ends = [
        {"device": "lb0", "interface": "Ethernet1/1", "vlan": 101},
        {"device": "c0", "interface": "eth0", "vlan": 0},
    ]
    assert context["facts"]["links"] == [{"name": "Left", "ends": ends}]


@pytest.mark.parametrize("management", ["198.51.100.1", "198.51.100.1/24", "198.51.100.1 255.255.255.0"])
def test_a_management_subnet_gives_no_address_and_no_listener(management):
    manifest = read(
        bed(
            "a",
            device("lb0", ipv4=["198.51.100.1/24", "192.0.2.1/29"], management=management),
            device("c0", "client", ipv4=["198.51.100.2/24", "192.0.2.6/29"]),
            device("s0", "server", ipv4="198.51.100.3/24"),
        ),
        bed("b", device("lb0", ipv4="198.51.100.4/24")),
    )
    found = facts_of(manifest)
    assert [(each.is_management, each.free_count) for each in found.subnets] == [(True, "0"), (False, "4")]
    assert [each.address for each in [*found.listeners, *found.blind, *found.backends]] == ["192.0.2.1"]
    assert [pool.label for pool in plan_of(manifest, booking_need("a", addresses=1)).pools] == [str(SUBNET)]
    assert kind_of(manifest, "198.51.100.1") == ("MANAGEMENT", "lb0")
    for name in "ab":
        with pytest.raises(AddressesExhausted):
            plan_of(manifest, booking_need(name, addresses={"198.51.100.0/24": 1}))


def test_a_management_address_makes_no_subnet_and_no_drift():
    manifest = read(bed("a", LB | {"management": "2001:DB8::1/64"}, CLIENT))
    found = facts_of(seen(manifest, "a", "lb0", "192.0.2.1/29", "2001:db8::1/64"))
    assert ([each.subnet for each in found.subnets], found.devices[0].management) == ([str(SUBNET)], "2001:db8::1")
    assert not found.devices[0].observed_addresses.drift


def test_a_floating_address_is_never_handed_out_and_is_no_drift_on_either_device():
    pair = [device(f"lb{n}", ipv4=[f"192.0.2.{n}/29", "192.0.2.3/29"]) for n in (1, 2)]
    manifest = read(bed("a", *pair, floating=["192.0.2.3", "192.0.2.4/29"]), bed("b", CLIENT))
    assert (facts_of(manifest).floating, kind_of(manifest, "192.0.2.4")[0]) == (["192.0.2.3", "192.0.2.4"], "FLOATING")
    assert facts_of(manifest).devices[1].floating == ["192.0.2.3", "192.0.2.4"]
    [pool] = plan_of(manifest, booking_need("b", addresses={str(SUBNET): 1})).pools
    assert [(each.first, each.last) for each in pool.ranges] == [("192.0.2.5", "192.0.2.5")]
    for others, is_drift in [((), False), (("192.0.2.3", "192.0.2.4/29"), False), (("192.0.2.5/29",), True)]:
        found = facts_of(seen(manifest, "a", "lb1", "192.0.2.1/29", *others))
        assert (found.devices[0].observed_addresses.drift, len(found.subnets[0].in_use)) == (is_drift, is_drift)


def test_what_is_declared_or_seen_counts_on_its_own_network_only():
    manifest = read(
        bed("a", LB, network="left", reserved="192.0.2.2", uses="switch"),
        bed("b", CLIENT, network="left"),
        bed("c", LB, network="right"),
        shared=[device("switch", "switch", ipv4="192.0.2.3/29"), device("unused", "switch", ipv4="192.0.2.4/29")],
    )
    assert [facts_of(manifest, name).subnets[0].first_free for name in "abc"] == ["192.0.2.5"] * 2 + ["192.0.2.2"]
    for subject, name in [("a", "lb0"), ("shared/", "switch")]:
        known = seen(manifest, subject, name, "192.0.2.5/29")
        assert [len(facts_of(known, name).subnets[0].in_use) for name in "abc"] == [1, 1, 0]
        assert [ip_address("192.0.2.5") in known.pool(SUBNET, each) for each in ("left", "right")] == [False, True]


def test_a_grant_from_a_beds_earlier_network_does_not_meet_the_need():
    planner = Planner(read(bed("a", LB, CLIENT, network="right")), booking_need("a", addresses=1))
    with pytest.raises(NoMatchingBed):
        planner.describe("a", ["bed/a/lb0", "bed/a/c0", "ip/192.0.2.0/192.0.2.2"])


def test_an_address_on_another_network_is_no_sign_of_a_moved_device():
    one = read(bed("a", LB, network="left"))
    two = read(bed("a", LB, network="left"), bed("b", LB, network="right"))
    assert [*cover_for(one, two, ()).renamings, *cover_for(two, one, ()).renamings] == []


def test_a_management_address_that_goes_to_another_device_may_be_a_rename():
    def lab(first, second):
        return read(bed("a", device("r0", "router", management=first), device("r1", "router", management=second)))

    cover = cover_for(lab("192.0.2.1", "192.0.2.2"), lab("192.0.2.3", "192.0.2.1"), ())
    assert [(each.old_keys, each.new_keys) for each in cover.renamings] == [(["bed/a/r0"], ["bed/a/r1"])]


def test_point_to_point_links_link_local_addresses_and_ssh():
    def node(name, kind, address):
        return device(name, kind, interfaces={"e0": {"ipv4": address, "ipv6": "fe80::1/64"}})

    ssh = {"host": "r0", "ip": "192.0.2.1", "proto": "SSH", "port": 22}
    wired = bed("a", node("lb0", "load-balancer", "192.0.2.0/31"), node("r0", "router", "192.0.2.1/31"), services=[ssh])
    found = facts_of(read(wired, bed("b", node("r0", "router", "192.0.2.2/31"))))
    assert [(each.subnet, each.free_count) for each in found.subnets] == [("192.0.2.0/31", "0")]
    assert [each.address for each in [*found.listeners, *found.blind]] == ["192.0.2.0"]
    assert found.devices[1].addresses == ["192.0.2.1/31", "fe80::1/64"]
    assert [Protocol.Name(each.protocol) for each in found.backends] == ["PROTOCOL_SSH"]


@pytest.mark.parametrize(
    ("fields", "own", "words"),
    [
        ({"network": "192.0.2.0/24"}, {}, "holds a '/'"),
        ({"network": "a@b"}, {}, "holds an '@'"),
        ({"network": ["a"]}, {}, "where text belongs"),
        ({"floating": "198.51.100.1"}, {}, "outside every subnet"),
        ({"floating": "yes"}, {}, "not an IP address"),
        ({}, {"management": "192.0.2.9/40"}, "not a prefix length"),
        ({}, {"management": "admin:hunter2@lb0"}, "not a host name"),
    ],
    ids=str,
)
def test_a_mistake_refuses_a_new_manifest_and_withholds_nothing_in_a_stored_one(fields, own, words):
    content = manifest_of(bed("a", LB | own, **fields))
    read_manifest(content, report := Report())
    [problem] = report.problems
    assert words in problem.message
    assert "hunter2" not in str(problem)
    assert facts_of(read_manifest(content, Report(is_of_stored_file=True))).unknowns == []


def test_a_bad_vlan_is_left_out_with_a_warning():
    content = manifest_of(bed("a", LB | {"interfaces": {"e0": {"link": "x", "vlan": 4095}}}))
    [port] = facts_of(read_manifest(content, report := Report())).devices[0].interfaces
    assert (report.problems, port.link, port.vlan) == ([], "x", 0)
    assert [each.pointer for each in report.warnings] == ["/beds/0/devices/0/interfaces/e0/vlan"]
