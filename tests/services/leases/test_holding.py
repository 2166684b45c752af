import asyncio
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import lease_pb2 as api
from tests.support.leasing import HOUR, acquire, changes_held_up, current, held_keys, pass_time, token_of
from tests.support.waiting import eventually


async def test_extending_adds_to_the_expiry_and_raises_the_token(alice, sql):
    lease = await acquire(alice, "lock/a")
    for _ in range(2):
        extended = await alice.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR, request_id="once")
    assert extended.lease.expires_at - lease.expires_at == HOUR
    assert await token_of(sql, "lock/a") == 2
    await alice.leases.CheckFence(lease_id=lease.lease_id)


async def test_an_expired_lease_cannot_be_extended_or_pass_a_fence(alice, sql):
    lease = await acquire(alice, "lock/a")
    await pass_time(sql, 2 * HOUR)
    with pytest.raises(errors.LeaseExpired):
        await alice.leases.CheckFence(lease_id=lease.lease_id)
    with pytest.raises(errors.LeaseExpired, match="expired"):
        await alice.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR)


async def test_an_extension_that_waits_for_the_lock_past_the_expiry_revives_nothing(alice, sql):
    lease = await acquire(alice, "lock/a")
    async with changes_held_up(sql) as until_waiting:
        extension = asyncio.create_task(alice.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR))
        await until_waiting(1)
        await sql.execute("UPDATE leases.leases SET expires_at = clock_timestamp()")
    with pytest.raises(errors.LeaseExpired):
        await extension


async def test_both_caps_are_exact_and_nothing_is_shortened(alice):
    over = timedelta(seconds=1)
    with pytest.raises(errors.LeaseTermExceeded, match="8 h"):
        await acquire(alice, "lock/a", duration=8 * HOUR + over)
    lease = await acquire(alice, "lock/a", duration=8 * HOUR)
    with pytest.raises(errors.LeaseTermExceeded, match="8 h"):
        await alice.leases.ExtendLease(lease_id=lease.lease_id, duration=8 * HOUR + over)
    for _ in range(2):
        await alice.leases.ExtendLease(lease_id=lease.lease_id, duration=8 * HOUR)
    with pytest.raises(errors.LeaseTermExceeded, match="1 d in all"):
        await alice.leases.ExtendLease(lease_id=lease.lease_id, duration=over)
    assert (await current(alice, lease)).expires_at - lease.granted_at == 24 * HOUR


@pytest.mark.parametrize(
    "settings", [{"lease_terms": {"lock/": {"per_grant": "1h"}, "lock/soak/": {"per_grant": "3d", "total": "7d"}}}]
)
async def test_a_key_follows_its_longest_prefix_and_a_lease_its_strictest_key(alice):
    await acquire(alice, "lock/soak/1", duration=72 * HOUR)
    with pytest.raises(errors.LeaseTermExceeded, match="1 h"):
        await acquire(alice, "lock/soak/2", "lock/a", duration=2 * HOUR)
    lease = await acquire(alice, "lock/a")
    assert lease.expires_at - lease.granted_at == HOUR


async def test_a_repeated_release_never_frees_the_next_holder(alice, bob):
    lease = await acquire(alice, "lock/a")
    first = await alice.leases.ReleaseLease(lease_id=lease.lease_id)
    successor = await acquire(bob, "lock/a")
    again = await alice.leases.ReleaseLease(lease_id=lease.lease_id)
    assert (first.already_ended, again.already_ended, again.lease) == (False, True, first.lease)
    await bob.leases.CheckFence(lease_id=successor.lease_id)
    with pytest.raises(errors.FencingStale):
        await alice.leases.CheckFence(lease_id=lease.lease_id)


async def test_only_the_holder_extends_releases_or_transfers(hub, alice, bob):
    lease = await acquire(alice, "lock/a")
    for call in (
        bob.leases.ExtendLease(lease_id=lease.lease_id, duration=HOUR),
        bob.leases.ReleaseLease(lease_id=lease.lease_id),
        bob.leases.TransferLease(lease_id=lease.lease_id, to_user="admin"),
        bob.leases.ForceReleaseLease(lease_id=lease.lease_id, reason="mine"),
        hub.admin.leases.ReleaseLease(lease_id=lease.lease_id),
    ):
        with pytest.raises(errors.NotAvailableToYou):
            await call
    assert await current(alice, lease) == lease


async def test_a_forced_release_records_its_reason_and_fails_the_fence(hub, alice, sql):
    lease = await acquire(alice, "lock/a")
    with pytest.raises(errors.InvalidArgument, match="reason"):
        await hub.admin.leases.ForceReleaseLease(lease_id=lease.lease_id, reason=" ")
    await hub.admin.leases.ForceReleaseLease(lease_id=lease.lease_id, reason="smoke")
    ending = (await current(alice, lease)).ending
    assert (ending.cause, ending.actor, ending.reason) == (api.END_CAUSE_FORCED, "admin", "smoke")
    assert await token_of(sql, "lock/a") == 2
    with pytest.raises(errors.FencingStale, match=r"forced out by admin.*smoke"):
        await alice.leases.CheckFence(lease_id=lease.lease_id)


async def test_a_transfer_moves_the_booking_with_no_free_gap(alice, bob, sql):
    lease = await acquire(alice, "lock/a")
    moved = (await alice.leases.TransferLease(lease_id=lease.lease_id, to_user=" Bob")).lease
    assert (moved.holder, moved.expires_at, moved.keys) == ("bob", lease.expires_at, lease.keys)
    kinds = [event.kind for event in (await bob.leases.ListEvents(key="lock/a")).events]
    assert kinds == [api.EVENT_KIND_TRANSFERRED, api.EVENT_KIND_GRANTED]
    assert await token_of(sql, "lock/a") == 2
    await bob.leases.CheckFence(lease_id=lease.lease_id)
    with pytest.raises(errors.FencingStale):
        await alice.leases.CheckFence(lease_id=lease.lease_id)


async def test_a_transfer_needs_a_user_who_may_hold_beds(hub, alice):
    await hub.add_user("guest", features=[])
    lease = await acquire(alice, "lock/a")
    for name in ("guest", "nobody"):
        with pytest.raises(errors.NotFound, match=name):
            await alice.leases.TransferLease(lease_id=lease.lease_id, to_user=name)


async def test_only_dispatch_gets_tokens(alice, agent, dispatch):
    lease = await acquire(alice, "lock/a", "lock/b")
    for actor in (alice, agent):
        assert not (await actor.leases.CheckFence(lease_id=lease.lease_id)).tokens
    assert (await dispatch.leases.CheckFence(lease_id=lease.lease_id, keys=["lock/b"])).tokens == {"lock/b": 1}
    with pytest.raises(errors.FencingStale):
        await alice.leases.CheckFence(lease_id=lease.lease_id, keys=["lock/a", "lock/other"])


async def test_a_fence_check_does_not_wait_for_the_lock(alice, sql):
    lease = await acquire(alice, "lock/a")
    async with changes_held_up(sql):
        assert not (await alice.leases.CheckFence(lease_id=lease.lease_id)).tokens


async def test_a_lease_really_expires_by_the_database_clock(alice):
    await acquire(alice, "lock/a", duration=timedelta(milliseconds=50))

    async def nothing_held():
        return await held_keys(alice) == []

    assert await eventually(nothing_held)
