"""Beds on different networks never compete for an address, and two on one network never have the same."""

import hashlib

import pytest

from bedkeeper import errors
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from tests.support.booking import (
    LB,
    addresses_of,
    bed,
    book,
    booking_need,
    change,
    device,
    facts,
    manifest_of,
    publish,
    release,
)
from tests.support.leasing import current
from tests.support.postgres import query

TWO, THREE, FOUR = "192.0.2.2", "192.0.2.3", "192.0.2.4"


def lab(**networks):
    devices = device("lb0", ipv4="192.0.2.1/29"), device("c0", "client", ipv4="192.0.2.6/29")
    return manifest_of(*(bed(name, *devices, network=network) for name, network in networks.items()))


async def first_free(actor, name):
    return (await facts(actor, name)).result.facts.facts.subnets[0].first_free


@pytest.fixture(autouse=True)
async def audited(hub):
    yield
    audit = await hub.admin.leases.AuditLeases()
    assert [*audit.differing_keys, *audit.differing_lease_ids] == []


async def test_an_address_has_one_holder_on_each_network(hub, alice, bob):
    await publish(hub, lab(a="Left", b="right", c="LEFT", d=None))
    booked = [await book(alice, name, addresses=2) for name in "abcd"]
    assert list(map(addresses_of, booked)) == [[TWO, THREE], [TWO, THREE], [FOUR, "192.0.2.5"], [TWO, THREE]]
    assert [booked[0].lease.keys[2], booked[3].lease.keys[2]] == [f"ip/192.0.2.0@left/{TWO}", f"ip/192.0.2.0/{TWO}"]
    assert [await first_free(bob, name) for name in "abcd"] == ["", FOUR, "", FOUR]
    assert (await alice.orchestrator.ReplayRun(run_id=booked[2].run.run_id)).identical

    # The same plan on one more network is no copy of a device in use.
    await publish(hub, lab(a="left", b="right", c="left", d=None, e="left", f="far"))
    assert addresses_of(await book(bob, "f", addresses=1)) == [TWO]
    with pytest.raises(errors.AddressesExhausted):
        await book(bob, "e", addresses=1)


async def test_a_held_bed_that_changes_its_network_has_its_addresses_in_both(hub, alice, bob):
    await publish(hub, lab(a=None, old=None, new="right"))
    held = await book(alice, "a", need=LB, addresses=1)
    moved = lab(a="right", old=None, new="right")

    rival = await book(bob, "new", addresses=1)
    with pytest.raises(errors.LeaseUnavailable, match=f"@right/{TWO} .*bob.*nothing was published"):
        await publish(hub, moved)
    await release(bob, rival)
    await publish(hub, moved, dry_run=True)
    assert (await current(alice, held.lease)).keys == held.lease.keys

    dispatch = await hub.service(Service.DISPATCH, alice)
    await dispatch.leases.PinKeys(lease_id=held.lease.lease_id, pin_id="job")
    assert f"cover ip/192.0.2.0@right/{TWO}." in (await publish(hub, moved)).warnings[0].message
    for name in ("old", "new"):
        other = await book(bob, name, addresses=1)
        assert addresses_of(other) == [THREE]
        await release(bob, other)
    again = await alice.orchestrator.RecheckRun(run_id=held.run.run_id)
    assert [each.address for each in again.booking.addresses] == [TWO]

    # A job may still be at work after the lease has ended.
    await release(alice, held)
    await publish(hub, lab(a="far", old=None, new="right", third="far"))
    assert [await first_free(bob, name) for name in ("old", "new", "third")] == [THREE] * 3
    await dispatch.leases.UnpinKeys(pin_id="job")
    assert [await first_free(bob, name) for name in ("old", "new", "third")] == [TWO] * 3


async def test_a_bed_that_is_renamed_or_comes_back_takes_its_addresses_to_its_network(hub, bob):
    await publish(hub, lab(a="left", b="right", c="far"))
    acquire = Acquire(booking=booking_need("a", addresses=1), tenure={"purpose": "PURPOSE_MAINTENANCE"})
    await change(hub.admin, acquire=acquire)
    await publish(hub, lab(renamed="right", b="right", c="far"))
    assert await first_free(bob, "b") == THREE

    await book(bob, "c", addresses=2)
    await publish(hub, lab(renamed="right", b="right"))
    with pytest.raises(errors.LeaseUnavailable, match=f"@right/{TWO} "):
        await publish(hub, lab(renamed="right", b="right", c="right"))


async def test_a_network_in_a_file_from_before_networks_counts_only_once_the_file_changes(hub, migrated_url, alice):
    early = lab(a="rack 1", b="rack 2")
    digest = hashlib.sha256(early).hexdigest()
    query(migrated_url, "INSERT INTO inventory.contents VALUES ($1, $2)", digest, early)
    query(migrated_url, "INSERT INTO inventory.manifests_before_networks VALUES ($1)", digest)
    assert "still has none" in (await publish(hub, early)).warnings[0].message
    assert [addresses_of(await book(alice, name, addresses=1)) for name in "ab"] == [[TWO], [THREE]]
    await publish(hub, early + b"\n")
    assert [await first_free(alice, name) for name in "ab"] == [THREE, TWO]
