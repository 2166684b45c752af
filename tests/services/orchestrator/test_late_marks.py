"""A service hears of a rename late. What it then pins or freezes by the old name is safe under the new one too."""

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from tests.services.orchestrator.test_new_manifests import (
    LB,
    OTHER,
    PSU,
    RENAMED,
    maintain,
    two_beds,  # noqa: F401 (a fixture)
    yielded,
)
from tests.support.booking import bed, book, manifest_of, publish, release
from tests.support.leasing import HOUR, current, pass_time

BROKER, AGENT = {"name": "rack", "is_broker": True}, {"name": "rack"}
SUPPLY = {"supply": 1}


def rename(hub, name):
    return publish(hub, manifest_of(bed("a", LB, PSU | {"name": name}), OTHER))


async def pin(hub, booked, key, lab_host=BROKER):
    """Gives the call that unpins."""
    door, lease = (await hub.service(Service.ORCHESTRATOR)).leases, booked.lease
    await door.PinKeys(lease_id=lease.lease_id, holder=lease.holder, lab_host=lab_host, pin_id=key, keys=[key])
    return lambda **more: door.UnpinKeys(lab_host=lab_host, pin_id=key, **more)


@pytest.mark.parametrize("lab_host", [BROKER, AGENT], ids=["broker", "agent"])
@pytest.mark.parametrize("ending", ["release", "expiry"])
async def test_the_next_holder_waits_for_a_pin_on_an_old_name(hub, alice, bob, sql, lab_host, ending):
    booked = await book(alice, "a")
    await rename(hub, "second")
    await rename(hub, "third")
    unpin = await pin(hub, booked, "bed/a/psu", lab_host)
    await (release(alice, booked) if ending == "release" else pass_time(sql, 9 * HOUR))
    with pytest.raises(errors.LeaseUnavailable, match="bed/a/third"):
        await book(bob, need=SUPPLY)
    await unpin()
    assert (await book(bob, need=SUPPLY)).lease.keys == ["bed/a/third"]


@pytest.mark.parametrize("last", [0, 1])
async def test_with_a_pin_on_each_name_the_next_holder_waits_for_both(hub, alice, bob, last):
    booked = await book(alice, "a")
    await rename(hub, "second")
    unpins = [await pin(hub, booked, key) for key in ("bed/a/psu", "bed/a/second")]
    await release(alice, booked)
    await unpins[1 - last]()
    with pytest.raises(errors.LeaseUnavailable, match="pinned"):
        await book(bob, need=SUPPLY)
    await unpins[last]()
    await book(bob, need=SUPPLY)


async def test_the_receiver_of_a_transfer_waits_for_a_pin_on_an_old_name(hub, alice, bob):
    booked = await book(alice, "a")
    await rename(hub, "second")
    unpin = await pin(hub, booked, "bed/a/psu")
    await alice.leases.TransferLease(lease_id=booked.lease.lease_id, to_user="bob")
    with pytest.raises(errors.LeaseStateConflict, match="pinned"):
        await bob.leases.CheckFence(lease_id=booked.lease.lease_id, keys=["bed/a/second"])
    await unpin()
    await bob.leases.CheckFence(lease_id=booked.lease.lease_id, keys=["bed/a/second"])


async def test_maintenance_waits_for_a_pin_on_an_old_name(hub, alice):
    booked = await book(alice, "a")
    await rename(hub, "second")
    unpin = await pin(hub, booked, "bed/a/psu")
    tenure, wanted = {"purpose": "PURPOSE_MAINTENANCE"}, {"bed": "a"}
    await hub.admin.orchestrator.StartWait(acquire={"booking": wanted, "tenure": tenure})
    await alice.leases.YieldLease(lease_id=booked.lease.lease_id)
    assert len((await hub.admin.leases.ListLeases()).leases) == 1
    await unpin()
    assert len((await hub.admin.leases.ListLeases()).leases) == 2


async def test_a_bed_that_maintenance_renamed_waits_for_the_pins_of_either_lease(hub, alice, bob):
    booked, maintenance = await yielded(hub, alice)
    await publish(hub, RENAMED["the bed"])
    unpin = await pin(hub, maintenance, "bed/a/psu")
    await release(hub.admin, maintenance)
    await unpin()
    assert not (await current(alice, booked.lease)).HasField("ending")
    unpin = await pin(hub, booked, "bed/a/lb0", AGENT)
    await release(alice, booked)
    with pytest.raises(errors.LeaseUnavailable, match="bed/z/"):
        await book(bob, "z")
    await unpin()
    await book(bob, "z")


@pytest.mark.parametrize("by", ["an admin", "an unpin"])
async def test_a_freeze_of_an_old_name_is_on_the_new_one_until_the_thaw(hub, bob, by):
    maintenance = await maintain(hub)
    await publish(hub, RENAMED["the bed"])
    if by == "an admin":
        await hub.admin.leases.FreezeKeys(keys=["bed/a/psu"], reason="still live")
    else:
        await (await pin(hub, maintenance, "bed/a/psu"))(freeze_reason="still live")
    await release(hub.admin, maintenance)
    with pytest.raises(errors.LeaseUnavailable, match="still live"):
        await book(bob, "z")
    await hub.admin.leases.ThawKeys(keys=["bed/z/psu"], reason="switched off")
    await book(bob, "z")


async def test_an_old_name_that_is_used_again_after_the_lease_stands_for_itself(hub, alice, bob):
    booked = await book(alice, "a")
    await rename(hub, "second")
    await release(alice, booked)
    await publish(hub, manifest_of(bed("a", LB, PSU | {"name": "second"}, {"name": "psu", "type": "scope"}), OTHER))
    await hub.admin.leases.FreezeKeys(keys=["bed/a/psu"], reason="cracked screen")
    await book(bob, need=SUPPLY)
