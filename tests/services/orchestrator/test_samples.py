"""The sample files give their known results."""

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from tests.support.booking import LAB, LB, SAMPLES, addresses_of, book, facts, publish, search

EXPORT = (SAMPLES / "gateway-export.json").read_bytes()


async def test_the_lab_publishes_without_a_warning(hub):
    assert not (await publish(hub, LAB)).warnings


async def test_a_search_ranks_match_held_no_record_upgrade(alice, bob):
    held = await book(bob, "bed-b")
    rows = (await search(alice, need=LB, build="Edge_10_6_2")).result.search.beds
    assert [(row.bed, row.build.verdict, row.build.source, row.availability) for row in rows] == [
        ("bed-a", api.BUILD_VERDICT_MATCH, api.BUILD_SOURCE_DECLARED, api.AVAILABILITY_FREE_IN_RECORDS),
        ("bed-b", api.BUILD_VERDICT_MATCH, api.BUILD_SOURCE_DECLARED, api.AVAILABILITY_HELD),
        ("bed-d", api.BUILD_VERDICT_NO_RECORD, api.BUILD_SOURCE_UNSPECIFIED, api.AVAILABILITY_FREE_IN_RECORDS),
        ("bed-c", api.BUILD_VERDICT_NEEDS_UPGRADE, api.BUILD_SOURCE_DECLARED, api.AVAILABILITY_FREE_IN_RECORDS),
    ]
    assert (rows[1].free_at, rows[1].holders) == (held.lease.expires_at, ["bob"])
    assert rows[1].reason == "match: SecureEdge_10_6_2 (declared, base Edge_10_6_2); held by bob"


async def test_the_listeners_blind_and_free_addresses_of_bed_a(alice):
    found = (await facts(alice, "bed-a")).result.facts.facts
    listeners = [(each.address, [trigger.device for trigger in each.triggers]) for each in found.listeners]
    assert listeners == [("192.0.2.10", ["client0"]), ("2001:db8:a::10", ["client0"])]
    assert [each.address for each in found.blind] == ["192.0.2.74"]
    free = {subnet.subnet: (int(subnet.free_count), subnet.first_free) for subnet in found.subnets}
    assert free["192.0.2.0/26"] == (49, "192.0.2.13")
    assert free["2001:db8:a::/64"] == (2**64 - 3, "2001:db8:a::1")
    assert [(each.device, each.address, each.port) for each in found.backends] == [("server0", "192.0.2.90", 80)]


async def test_beds_on_different_channels_are_booked_together(alice, bob):
    one, other = await book(alice, "bed-a"), await book(bob, "bed-b")
    own = [f"bed/bed-a/{name}" for name in ("lb0", "client0", "server0", "psu0")]
    assert one.lease.keys == [*own, "shared/can-card/ch0"]
    assert other.lease.keys == ["bed/bed-b/lb0", "bed/bed-b/router0", "shared/can-card/ch1"]


async def test_the_export_imports_as_a_bed(hub, alice):
    imported = await publish(hub, EXPORT, import_bed="bed-e")
    assert "+ address of LB0: 2001:db8:e::70/64" in imported.changes
    found = (await facts(alice, "bed-e")).result.facts.facts
    assert [(each.address, each.triggers[0].device) for each in found.listeners] == [("198.51.100.70", "routerA")]
    assert [each.address for each in found.blind] == ["203.0.113.70", "2001:db8:e::70"]


async def test_overlapping_subnets_never_give_one_address_twice(hub, alice):
    await publish(hub, EXPORT, import_bed="bed-e")
    low = await book(alice, "bed-c", addresses={"203.0.113.0/25": 100})
    high = await book(alice, "bed-d", addresses={"203.0.113.128/25": 100})
    with pytest.raises(errors.AddressesExhausted):
        await book(alice, "bed-e", addresses={"203.0.113.0/24": 48})
    rest = await book(alice, "bed-e", addresses={"203.0.113.0/24": 47})
    given = sorted(int(address.split(".")[3]) for each in (low, high, rest) for address in addresses_of(each))
    assert given == sorted(set(range(256)) - {0, 127, 128, 255, 10, 20, 140, 70, 231})


async def test_four_errors_are_all_named_and_nothing_changes(hub):
    with pytest.raises(errors.InvalidDocument) as refusal:
        await publish(hub, (SAMPLES / "four-errors.json").read_bytes())
    assert [violation.pointer for violation in refusal.value.violations] == [
        "/beds/0/devices/0/ipv4/1",
        "/beds/0/devices/1/ipv6/0",
        "/beds/0/services/0/ip",
        "/beds/0/reserved/0",
    ]
    assert (await hub.admin.documents.GetDocument(reference="doc:beds")).content == LAB
