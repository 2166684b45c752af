"""A share lets a colleague pass the fence, and nothing else."""

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import EVENT_KIND_SHARED, EVENT_KIND_UNSHARED
from tests.support.leasing import HOUR, MAINTENANCE, acquire, current, events_of, pass_time


@pytest.mark.parametrize("settings", [{"hide_holders": True}])
async def test_a_share_lasts_until_an_unshare_a_transfer_or_the_end(hub, alice, bob, mia):
    lease = await acquire(alice, "lock/a")
    named = {"lease_id": lease.lease_id}

    async def assert_cut_off(actor, error=errors.FencingStale):
        with pytest.raises(error):
            await actor.leases.CheckFence(**named)
        assert not (await actor.leases.ListLeases(mine=True, with_shared=True)).leases

    await assert_cut_off(bob)
    for user, error in (("nobody", errors.NotFound), ("", errors.NotFound), ("Alice", errors.InvalidArgument)):
        with pytest.raises(error):
            await alice.leases.ShareLease(**named, user=user)
    shared = (await alice.leases.ShareLease(**named, user=" Bob")).lease
    assert (await alice.leases.ShareLease(**named, user="bob")).lease == shared == await current(bob, lease)
    assert (shared.holder, [share.user for share in shared.shares]) == ("alice", ["bob"])
    await bob.leases.CheckFence(**named)
    assert list((await bob.leases.ListLeases(mine=True, with_shared=True)).leases) == [shared]
    assert not (await bob.leases.ListLeases(mine=True)).leases
    await assert_cut_off(mia)
    assert "bob" not in f"{await current(mia, lease)} {await events_of(mia)}"

    only_the_holder = {
        "ExtendLease": {},
        "ReleaseLease": {},
        "YieldLease": {},
        "TransferLease": {"to_user": "mia"},
        "ShareLease": {"user": "mia"},
        "UnshareLease": {"user": "bob"},
    }
    for call, fields in only_the_holder.items():
        with pytest.raises(errors.NotAvailableToYou, match="only shared with you"):
            await getattr(bob.leases, call)(**named, **fields)

    with pytest.raises(errors.NotFound, match="not shared with 'bop'"):
        await alice.leases.UnshareLease(**named, user="bop")
    for _ in range(2):
        await alice.leases.UnshareLease(**named, user="bob", request_id="once")
    await assert_cut_off(bob)
    assert [(each.kind, each.actor, each.reason) for each in (await events_of(alice))[1:]] == [
        (EVENT_KIND_SHARED, "alice", "bob"),
        (EVENT_KIND_UNSHARED, "alice", "bob"),
    ]

    await alice.leases.ShareLease(**named, user="bob")
    await alice.leases.TransferLease(**named, to_user="mia")
    await assert_cut_off(bob)
    await mia.leases.ShareLease(**named, user="bob")
    await pass_time(await hub.sql(), 3 * HOUR)
    await assert_cut_off(bob, errors.LeaseExpired)
    with pytest.raises(errors.LeaseExpired):
        await mia.leases.ShareLease(**named, user="alice")

    repair = await acquire(mia, "lock/a", tenure=MAINTENANCE)
    with pytest.raises(errors.LeaseStateConflict, match="maintenance"):
        await mia.leases.ShareLease(lease_id=repair.lease_id, user="bob")

    crowded = await acquire(alice, "lock/b")
    for number in range(20):
        await hub.add_user(f"user{number}")
        await alice.leases.ShareLease(lease_id=crowded.lease_id, user=f"user{number}")
    with pytest.raises(errors.LimitExceeded, match="at most 20 colleagues"):
        await alice.leases.ShareLease(lease_id=crowded.lease_id, user="bob")
