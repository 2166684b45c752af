"""The keys of a heartbeat lease that is taken from its process go to nobody until that process has stopped."""

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper_common.callers import Service
from tests.support.leasing import (
    HOUR,
    MAINTENANCE,
    SECOND,
    acquire,
    current,
    events_of,
    give_back,
    held_keys,
    pass_time,
    queue_up,
)

HERE = {"host": "ci-1", "boot_id": "boot", "pid_namespace": "pid:[1]"}
RUNNING = api.Tenure(term=api.TERM_HEARTBEAT, ttl=HOUR, process=api.Process(**HERE, pid=7))
OVERRIDE = api.Tenure(purpose=api.PURPOSE_MAINTENANCE, override_reason="smoke")


@pytest.mark.parametrize(
    ("taken_by", "known_by"),
    [
        ("pre-emption", "its release"),
        ("pre-emption", "its TTL"),
        ("a forced release", "a reclaim"),
        ("a release elsewhere", "its release"),
        ("a yield elsewhere", "an admin's word"),
    ],
)
async def test_even_an_override_waits_until_the_process_is_known_to_have_stopped(hub, alice, sql, taken_by, known_by):
    held = await acquire(alice, "lock/a", "lock/b", tenure=RUNNING)
    its = {"lease_id": held.lease_id}
    waiter = await queue_up(hub.admin, "lock/a", tenure=OVERRIDE, timeout=2 * HOUR)
    await {
        "pre-emption": lambda: pass_time(sql, 30 * SECOND),
        "a forced release": lambda: hub.admin.leases.ForceReleaseLease(**its, reason="smoke"),
        "a release elsewhere": lambda: alice.leases.ReleaseLease(**its, process_may_be_running=True),
        "a yield elsewhere": lambda: alice.leases.YieldLease(**its, process_may_be_running=True),
    }[taken_by]()

    ended = await current(alice, held)
    assert (ended.state, ended.stop_by) == (api.LEASE_STATE_ENDED, ended.expires_at)
    # Neither of these knows any more about the process.
    await hub.admin.leases.ForceReleaseLease(**its, reason="again")
    await alice.leases.ReleaseLease(**its, process_may_be_running=True)
    [place] = (await alice.leases.ListWaiters()).waiters
    assert "is pinned until the process of alice has stopped" in place.reason
    with pytest.raises(errors.LeaseUnavailable, match="the process of alice"):
        await acquire(alice, "lock/b")

    await {
        "its release": lambda: give_back(alice, held),
        "its TTL": lambda: pass_time(sql, HOUR),
        "a reclaim": lambda: alice.leases.ReclaimLease(**its, witness=HERE),
        "an admin's word": lambda: hub.admin.leases.ThawKeys(keys=["lock/a"], reason="its host is off", force=True),
    }[known_by]()
    await waiter.granted()
    stopped = await current(alice, held)
    assert (stopped.ending.cause, stopped.HasField("stop_by")) == (ended.ending.cause, False)
    assert await held_keys(alice) == ["lock/a"]


async def test_nobody_waits_for_a_booking_a_process_that_releases_or_one_at_its_checkpoint(hub, alice, mia):
    await alice.leases.ReleaseLease(lease_id=(await acquire(alice, "lock/a")).lease_id, process_may_be_running=True)
    await give_back(alice, await acquire(alice, "lock/a", tenure=RUNNING))
    paused = await acquire(alice, "lock/a", "lock/b", tenure=RUNNING)
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    await alice.leases.YieldLease(lease_id=paused.lease_id)
    await maintenance.granted()
    await hub.admin.leases.ForceReleaseLease(lease_id=paused.lease_id, reason="smoke")

    assert await held_keys(alice) == ["lock/a"]
    assert api.EVENT_KIND_PINNED not in {event.kind for event in await events_of(alice)}


async def test_only_its_holder_can_say_that_the_process_has_stopped(hub, alice, bob):
    held = await acquire(alice, "lock/a", tenure=RUNNING)
    await hub.admin.leases.ForceReleaseLease(lease_id=held.lease_id, reason="smoke")
    with pytest.raises(errors.NotAvailableToYou):
        await give_back(bob, held)
    with pytest.raises(errors.LeaseStateConflict):
        await alice.leases.ReclaimLease(lease_id=held.lease_id, witness=HERE | {"host": "laptop"})

    assert not (await alice.leases.ListLeases()).leases
    [stopping] = (await alice.leases.ListLeases(with_stopping=True)).leases
    [[pin]] = (state.pins for state in (await bob.leases.ListKeys()).keys)
    assert (pin.lease_id, pin.holder, pin.stop_by) == (held.lease_id, "alice", stopping.stop_by)


@pytest.mark.parametrize("settings", [{"hide_holders": True}])
async def test_the_wait_does_not_give_a_hidden_holder_away(hub, alice, bob):
    held = await acquire(alice, "lock/a", tenure=RUNNING)
    await hub.admin.leases.ForceReleaseLease(lease_id=held.lease_id, reason="smoke")
    with pytest.raises(errors.LeaseUnavailable, match="the process of another user"):
        await acquire(bob, "lock/a")


async def test_the_wait_is_rebuilt_from_the_events_with_its_end(hub, alice, bob, sql):
    held = await acquire(alice, "lock/a", tenure=RUNNING)
    await hub.admin.leases.ForceReleaseLease(lease_id=held.lease_id, reason="smoke")
    await sql.execute("DELETE FROM leases.keys; DELETE FROM leases.leases")
    await hub.admin.leases.AuditLeases(rebuild=True)
    with pytest.raises(errors.LeaseUnavailable):
        await acquire(bob, "lock/a")
    await pass_time(sql, HOUR)
    assert (await acquire(bob, "lock/a")).holder == "bob"


async def test_a_key_that_a_new_manifest_adds_to_the_bed_waits_too(hub, alice, bob):
    held = await acquire(alice, "lock/a", tenure=RUNNING)
    await hub.admin.leases.ForceReleaseLease(lease_id=held.lease_id, reason="smoke")
    inventory = await hub.service(Service.INVENTORY, hub.admin)
    await inventory.leases.CoverNewKeys(additions=[{"whole": ["lock/a"], "for_production": ["lock/new"]}])
    with pytest.raises(errors.LeaseUnavailable, match="the process of alice"):
        await acquire(hub.admin, "lock/new", tenure=OVERRIDE)
    with pytest.raises(errors.LeaseUnavailable, match="the process of alice"):
        await inventory.leases.CoverNewKeys(renamings=[{"old_keys": ["lock/a"], "new_keys": ["lock/renamed"]}])

    await give_back(alice, held)
    assert (await acquire(bob, "lock/a", "lock/new")).holder == "bob"
    assert not (await hub.admin.leases.AuditLeases()).ListFields()


async def test_a_lease_remembers_a_freeze_after_the_thaw(hub, alice):
    held, other = await acquire(alice, "lock/a", "lock/b", tenure=RUNNING), await acquire(alice, "lock/c")
    await hub.admin.leases.FreezeKeys(keys=["lock/a", "lock/b"], reason="smoke")
    await hub.admin.leases.ThawKeys(keys=["lock/a"], reason="it was the toaster")

    events = await events_of(alice, lease_id=held.lease_id)
    assert [event.kind for event in events] == [api.EVENT_KIND_GRANTED, api.EVENT_KIND_FROZEN]
    assert (await give_back(alice, held)).last_freeze.reason == "smoke"
    assert not (await give_back(alice, other)).HasField("last_freeze")
