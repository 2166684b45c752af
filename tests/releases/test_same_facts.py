"""A manifest that a release accepted gives the facts that it gave then."""

import json
import random
from ipaddress import ip_network

from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts
from bedkeeper_inventory.facts import bed_facts
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from tests.support.booking import bed, device, manifest_of

FACTS_OF_0_1_0 = """
import json, sys
from bedkeeper_inventory.facts import bed_facts
from bedkeeper_inventory.manifest.reading import read_manifest
from bedkeeper_inventory.manifest.report import Report

def facts(content):
    manifest = read_manifest(content.encode(), report := Report())
    if not report.problems:
        return [bed_facts(manifest, bed, {}).SerializeToString().hex() for bed in manifest.beds.values()]

print(json.dumps([facts(each) for each in json.load(open(sys.argv[1]))]))
"""
SUBNETS = [
    *("192.0.2.0/24", "192.0.2.0/28", "192.0.2.8/29", "198.51.100.0/30", "198.51.100.4/31", "203.0.113.1/32"),
    *("169.254.0.0/16", "169.254.1.0/30", "2001:db8::/64", "2001:db8:1::/127", "2001:db8:2::1/128", "fe80::/64"),
]
TYPES = ["load-balancer", "Load Balancer", "router", "client", "server", "console", "scope"]
# That release ignored these keys, so they could hold anything.
ANYTHING = ["left", "right", "192.0.2.1", "192.0.2.0/24", True, 7, None, "", ["192.0.2.3"], {"see": "the wiki"}]
PORTS = [["eth0", "eth1"], {"eth0": {"link": "left", "vlan": "trunk"}}, {"eth0": {"link": ["a"], "vlan": 3}}, "two"]


def random_manifest(chance, *, with_later_keys):
    def later(**choices):
        return {key: chance.choice(each) for key, each in choices.items() if with_later_keys and chance.random() < 0.5}

    def address(subnet):
        return subnet[chance.randrange(min(subnet.num_addresses, 12))]

    def a_device(name, subnets):
        fields = {"ipv4": [], "ipv6": []}
        for subnet in chance.sample(subnets, chance.randrange(3)):
            fields[f"ipv{subnet.version}"].append(f"{address(subnet)}/{subnet.prefixlen}")
        return device(name, chance.choice(TYPES), **fields, **later(management=ANYTHING, interfaces=PORTS))

    def a_bed(name):
        subnets = [ip_network(each) for each in chance.sample(SUBNETS, 2)]
        service = {"host": "d0", "ip": str(address(subnets[0])), "proto": "http", "port": 80}
        extras = {"services": [service], "reserved": str(address(subnets[1])), "uses": "common"}
        fields = {key: value for key, value in extras.items() if chance.random() < 0.3}
        devices = [a_device(f"d{n}", subnets) for n in range(3)]
        return bed(name, *devices, **fields, **later(network=ANYTHING, floating=ANYTHING))

    shared = a_device("common", [ip_network(each) for each in SUBNETS])
    return manifest_of(a_bed("a"), a_bed("b"), shared=[shared]).decode()


def test_manifests_give_the_same_facts(shared_release, tmp_path):
    chance = random.Random(1)
    manifests = [random_manifest(chance, with_later_keys=number % 2) for number in range(600)]
    (listed := tmp_path / "manifests.json").write_text(json.dumps(manifests))
    answers = json.loads(shared_release.ok("python", "-P", "-c", FACTS_OF_0_1_0, listed))
    assert sum(map(bool, answers)) > 150
    for number, (content, then) in enumerate(zip(manifests, answers, strict=True)):
        if then:
            # One with none of the later keys is read as a new publish.
            report = Report(is_of_stored_file=True, predates_networks=True) if number % 2 else Report()
            manifest = read_manifest(content.encode(), report)
            assert report.problems == [], content
            now = [bed_facts(manifest, each, {}) for each in manifest.beds.values()]
            assert now == [BedFacts.FromString(bytes.fromhex(each)) for each in then], content
