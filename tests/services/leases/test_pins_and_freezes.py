"""Expired does not mean clean."""

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from tests.support.leasing import HOUR, acquire, any_of, give_back, held_keys, pass_time, queue_up


@pytest.mark.parametrize("ending", ["expiry", "release", "forced release"])
async def test_a_pinned_key_is_granted_to_nobody_until_the_unpin(hub, alice, bob, dispatch, sql, ending):
    lease = await acquire(alice, "lock/a", "lock/b", duration=HOUR)
    pinned = await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="p", keys=["lock/a"])
    assert pinned.tokens == {"lock/a": 1}
    if ending == "expiry":
        await pass_time(sql, HOUR)
    elif ending == "release":
        await give_back(alice, lease)
    else:
        await hub.admin.leases.ForceReleaseLease(lease_id=lease.lease_id, reason="stuck")

    with pytest.raises(errors.LeaseUnavailable, match=r"pinned by the dispatch service.*No free time"):
        await acquire(bob, "lock/a")
    with pytest.raises(errors.LeaseLost):
        await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="new work", keys=["lock/b"])
    assert await held_keys(bob) == ["lock/a"]

    waiter = await queue_up(bob, "lock/a")
    await dispatch.leases.UnpinKeys(pin_id="p")
    await waiter.granted()


async def test_a_late_pin_or_unpin_changes_nothing(alice, dispatch):
    lease = await acquire(alice, "lock/a")
    await dispatch.leases.UnpinKeys(pin_id="overtaken")
    with pytest.raises(errors.PinConflict):
        await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="overtaken")
    assert not (await alice.leases.ListKeys()).keys[0].pins

    for _ in range(2):
        await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="next")
        await dispatch.leases.UnpinKeys(pin_id="overtaken")
    assert [pin.pin_id for pin in (await alice.leases.ListKeys()).keys[0].pins] == ["next"]


async def test_a_key_has_one_pin_per_service_and_each_clears_only_its_own(hub, alice, dispatch):
    door, broker = (await hub.service(Service.ORCHESTRATOR)).leases, {"name": "rack", "is_broker": True}
    lease = await acquire(alice, "lock/a")
    await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="p")
    await door.PinKeys(lease_id=lease.lease_id, holder="alice", pin_id="p", lab_host=broker)
    with pytest.raises(errors.PinConflict, match="another pin"):
        await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="q")
    with pytest.raises(errors.NotAvailableToYou):
        await hub.admin.leases.UnpinKeys(pin_id="p")
    await hub.add_user("carol")
    with pytest.raises(errors.LeaseStateConflict, match="pinned"):
        await alice.leases.TransferLease(lease_id=lease.lease_id, to_user="carol")

    await door.UnpinKeys(pin_id="p", lab_host=broker)
    assert [pin.service for pin in (await alice.leases.ListKeys()).keys[0].pins] == ["dispatch"]


async def test_a_frozen_key_is_granted_to_nobody_and_passes_no_fence(hub, alice, bob, dispatch):
    lease = await acquire(alice, "lock/a")
    await hub.admin.leases.FreezeKeys(keys=["lock/a", "lock/never-held"], reason="burnt fuse")
    with pytest.raises(errors.KeyFrozen, match="frozen by admin: burnt fuse"):
        await alice.leases.CheckFence(lease_id=lease.lease_id)
    with pytest.raises(errors.KeyFrozen):
        await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="p")
    assert (await acquire(bob, alternatives=any_of("lock/never-held", "lock/c"))).keys == ["lock/c"]

    thawed = await hub.admin.leases.ThawKeys(keys=["lock/a"], reason="new fuse")
    assert thawed.thawed_keys == ["lock/a", "lock/never-held"]
    await alice.leases.CheckFence(lease_id=lease.lease_id)


async def test_a_waiter_moves_its_earmarks_off_a_frozen_alternative(hub, alice, bob):
    await acquire(alice, "lock/a1", duration=HOUR)
    other = await acquire(alice, "lock/b1", duration=2 * HOUR)
    waiter = await queue_up(bob, alternatives=any_of(["lock/a1", "lock/a2"], ["lock/b1", "lock/b2"]))
    await hub.admin.leases.FreezeKeys(keys=["lock/a1"], reason="broken")

    await acquire(alice, "lock/a2")
    with pytest.raises(errors.LeaseUnavailable, match="earmarked"):
        await acquire(alice, "lock/b2")
    await give_back(alice, other)
    await waiter.granted()


async def test_a_service_lifts_only_its_own_freeze(hub, alice):
    dispatch = await hub.service(Service.DISPATCH, hub.admin)
    await hub.admin.leases.FreezeKeys(keys=["lock/a"], reason="broken")
    await dispatch.leases.FreezeKeys(keys=["lock/a"], reason="outcome unknown")
    await dispatch.leases.ThawKeys(keys=["lock/a"], reason="settled")
    assert [freeze.reason for freeze in (await alice.leases.ListKeys()).keys[0].freezes] == ["broken"]


async def test_a_forced_thaw_leaves_the_pin_of_another_bed_s_job_on_a_device_that_they_share(hub, agent, dispatch):
    lease = await acquire(agent, "bed/b/lb0", "shared/scope")
    await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="job")
    thawed = await hub.admin.leases.ThawKeys(keys=["bed/a/lb0", "shared/scope"], reason="gone", force=True)
    assert not thawed.unpinned_keys
    assert (await hub.admin.leases.ListKeys(prefixes=["shared/"])).keys[0].pins[0].bed_key == "bed/b/lb0"


async def test_only_a_forced_thaw_by_an_admin_clears_the_pin_of_a_service_that_is_gone(hub, alice, dispatch):
    lease = await acquire(alice, "lock/a")
    await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="p")
    await give_back(alice, lease)
    with pytest.raises(errors.NotAvailableToYou):
        await alice.leases.ThawKeys(keys=["lock/a"], reason="gone", force=True)
    with pytest.raises(errors.InvalidArgument, match="reason"):
        await hub.admin.leases.ThawKeys(keys=["lock/a"], force=True)
    assert not (await hub.admin.leases.ThawKeys(keys=["lock/a"], reason="gone")).unpinned_keys

    assert (await hub.admin.leases.ThawKeys(keys=["lock/a"], reason="gone", force=True)).unpinned_keys == ["lock/a"]
    assert await held_keys(alice) == []
