"""Addresses under a device's `interfaces` are the device's, and are never handed out."""

import json
from ipaddress import ip_address, ip_network

import pytest

from bedkeeper_inventory.manifest.importing import import_bed
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import bed, device, manifest_of

SUBNET, PORT = ip_network("192.0.2.8/29"), ip_address("192.0.2.9")
CLIENT = device("client0", "client", ipv4=["192.0.2.11/29"])


def wired(interfaces):
    return manifest_of(bed("wired", device("lb0", ipv4=["192.0.2.10/29"], interfaces=interfaces), CLIENT))


def addresses_of_the_balancer(manifest):
    return [f"{each.address}/{each.subnet.prefixlen}" for each in manifest.bed("wired").devices[0].interfaces]


@pytest.mark.parametrize(
    "interfaces",
    [
        {"eth1": {"ipv4": "192.0.2.9/29", "link": "left", "vlan": 101}},
        {"Ethernet1/1": {"IPv4": ["192.0.2.9 255.255.255.248"]}, "eth0": {"ipv4": "192.0.2.10/29"}, "eth2": None},
        [{"name": "eth1", "ipv4": "192.0.2.9/29"}, "eth2"],
        {"eth1": "192.0.2.9/29", "_old": {"ipv4": "192.0.2.12/29"}},
        "192.0.2.9/29",
    ],
    ids=str,
)
def test_an_interfaces_address_is_the_devices(interfaces):
    manifest = read_manifest(wired(interfaces), report := Report())
    assert (report.problems, report.warnings) == ([], [])
    assert addresses_of_the_balancer(manifest) == ["192.0.2.10/29", "192.0.2.9/29"]
    assert PORT not in manifest.pool(SUBNET)
    assert manifest.pool(SUBNET).size == 3


def test_an_address_under_an_unknown_key_is_not_handed_out():
    manifest = read_manifest(wired({"eth1": {"gateway": "192.0.2.9"}}), report := Report())
    assert [each.pointer for each in [*report.problems, *report.warnings]] == [
        "/beds/0/devices/0/interfaces/eth1/gateway"
    ]
    assert addresses_of_the_balancer(manifest) == ["192.0.2.10/29"]
    assert PORT not in manifest.pool(SUBNET)


@pytest.mark.parametrize(
    ("address", "words"),
    [("192.0.2.9", "no prefix"), ("192.0.2.10/24", "another prefix length"), ("192.0.2.11/29", "also on lb0")],
)
def test_a_mistake_in_an_interface_refuses_a_new_manifest(address, words):
    read_manifest(wired({"eth1": {"ipv4": address}}), report := Report())
    [problem] = report.problems
    assert words in problem.message


def test_a_link_local_address_may_be_on_every_port():
    ports = {name: {"ipv6": "fe80::1/64"} for name in ("eth0", "eth1")}
    routers = [device(name, "router", interfaces=ports) for name in ("r1", "r2")]
    read_manifest(manifest_of(bed("a", *routers)), report := Report())
    assert (report.problems, report.warnings) == ([], [])


STORED = {
    "no prefix": {"eth1": {"ipv4": "192.0.2.9"}},
    "wrong family": {"eth1": {"ipv6": "192.0.2.9/29"}},
    "nested": {"eth1": {"ipv4": {"192.0.2.9/29": {"secondary": True}}}},
    "lists in lists": [["eth1", ["192.0.2.9/29"]], 7, None],
    "prose": "eth1 is\n192.0.2.9, see \ud800" + " and so on" * 200,
    "past the limit on problems": {"eth1": {"ipv4": ["dhcp"] * 10_001 + ["192.0.2.9"]}},
}


@pytest.mark.parametrize("interfaces", STORED.values(), ids=STORED)
def test_a_manifest_stored_when_interfaces_were_ignored_loads_and_keeps_their_addresses_back(interfaces):
    manifest = read_manifest(wired(interfaces), Report(is_of_stored_file=True))
    assert addresses_of_the_balancer(manifest) == ["192.0.2.10/29"]
    assert PORT not in manifest.pool(SUBNET)


def test_an_import_brings_interfaces_and_keeps_what_the_export_lacks():
    current = wired({"eth1": {"IPv4": "192.0.2.13/29", "link": "left"}, "eth2": {"ipv4": "192.0.2.12/29"}})
    export = json.dumps({"devices": [{"name": "lb0", "interfaces": {"eth1": {"ipv4": "192.0.2.9/29"}}}]}).encode()
    content, manifest = import_bed(export, "wired", current, report := Report())
    assert (report.problems, report.warnings) == ([], [])
    assert addresses_of_the_balancer(manifest) == ["192.0.2.10/29", "192.0.2.9/29", "192.0.2.12/29"]
    assert json.loads(content)["beds"][0]["devices"][0]["interfaces"]["eth1"]["link"] == "left"
    assert import_bed(export, "wired", content, Report())[0] == content
