"""What an import leaves out of a gateway's export, and what it reserves."""

import json
from ipaddress import ip_address

import pytest
import yaml

from bedkeeper_inventory.manifest.importing import import_bed
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import bed, device, manifest_of


def host(name, **interfaces):
    ports = {port: {"ipv4": address} for port, address in interfaces.items()}
    return {"name": name, "type": "server", "ipv4": list(interfaces.values()), "ipv6": [], "interfaces": ports}


def guessed(name, address):
    return {"name": name, "type": "server", "ipv4": [f"{address}/24"], "ipv6": [], "_mask_assumed": True}


def imported(*devices, into=None, **beside):
    export = json.dumps({"topology": {"devices": devices}} | beside).encode()
    content, manifest = import_bed(export, "e", into, report := Report())
    return content, manifest, report


def addresses(manifest):
    return {d.name: [f"{i.address}/{i.subnet.prefixlen}" for i in d.interfaces] for d in manifest.bed("e").devices}


LB = host("lb", port1="192.0.2.10/26")


def test_a_guessed_subnet_is_not_imported_but_the_address_is_not_handed_out():
    _, manifest, report = imported(LB, guessed("near", "192.0.2.20"), guessed("far", "203.0.113.9"))
    assert addresses(manifest) == {"lb": ["192.0.2.10/26"], "near": [], "far": []}
    assert ip_address("192.0.2.20") in manifest.never_handed_out()
    assert ([each.pointer for each in report.warnings], report.problems) == (
        ["/topology/devices/1", "/topology/devices/2"],
        [],
    )


@pytest.mark.parametrize("mark", ["_mask_assumed", "unprobed_devices"])
def test_a_host_that_was_not_probed_keeps_the_addresses_that_the_manifest_gives_it(mark):
    before = manifest_of(bed("e", device("far", "server", ipv4=["203.0.113.9/29", "198.51.100.9/29"])))
    far = guessed("far", "203.0.113.9") | {"_mask_assumed": mark == "_mask_assumed"}
    unprobed = ["lb", "far"] if mark == "unprobed_devices" else []
    _, manifest, _ = imported(LB, far, into=before, observation={"unprobed_devices": unprobed})
    assert addresses(manifest) == {"far": ["203.0.113.9/29", "198.51.100.9/29"], "lb": ["192.0.2.10/26"]}


def test_a_service_whose_subnet_was_only_guessed_is_left_out_and_any_other_is_still_checked():
    def service(name, address):
        return {"host": name, "ip": address, "proto": "http", "port": 80}

    devices = LB, guessed("near", "192.0.2.20"), guessed("far", "203.0.113.9")
    _, manifest, report = imported(*devices, services=[service("near", "192.0.2.20"), service("far", "203.0.113.9")])
    assert ([each.host for each in manifest.bed("e").services], report.problems) == (["near"], [])
    assert report.warnings[-1].pointer == "/services/1"
    assert "outside every subnet" in imported(*devices, services=[service("lb", "203.0.113.9")])[2].problems[0].message


@pytest.mark.parametrize("reserved", ["192.0.2.1-192.0.2.4", ["192.0.2.1-192.0.2.4"]])
def test_neighbours_are_reserved_once_beside_what_was_reserved_before(reserved):
    before = manifest_of(bed("e", device("lb", ipv4=["192.0.2.10/26"]), reserved=reserved))
    seen = {"unregistered_neighbours": {"eth1": ["192.0.2.2", "192.0.2.33", "?"], "eth2": ["203.0.113.1"]}}
    content, _, report = imported(LB, into=before, observation=seen)
    assert (report.problems, report.warnings) == ([], [])
    assert yaml.safe_load(content)["beds"][0]["reserved"] == ["192.0.2.1-192.0.2.4", "192.0.2.33"]
    assert imported(LB, into=content, observation=seen)[0] == content


def test_a_bridge_that_is_private_to_each_host_is_no_network_of_the_bed():
    private = {"docker0": "203.0.113.1/25", "br-0123456789ab": "203.0.113.129/25"}
    one, two = host("one", eth1="192.0.2.1/26", virbr0="198.51.100.1/24", **private), host("two", **private)
    _, manifest, report = imported(one, two)
    assert (addresses(manifest), report.problems) == ({"one": ["192.0.2.1/26", "198.51.100.1/24"], "two": []}, [])
    assert "is also on" in imported(one, host("two", eth1="192.0.2.1/26"))[2].problems[0].message


@pytest.mark.parametrize("odd", [None, "text", ["text", None, {"a": None}], {"unregistered_neighbours": "x"}])
def test_parts_of_another_shape_are_reported_or_passed_over(odd):
    assert not imported(LB, observation=odd)[2].problems
    assert imported(LB, odd, guessed("far", "?") | {"interfaces": odd}, services=odd)[2].problems
