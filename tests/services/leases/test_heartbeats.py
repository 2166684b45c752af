"""Leases that last as long as their process."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_RECLAIMED, TERM_HEARTBEAT, Lease, Process, Tenure
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    SECOND,
    acquire,
    changes_held_up,
    current,
    events_of,
    pass_time,
    token_of,
)

HERE = {"host": "ci-1", "boot_id": "boot", "pid_namespace": "pid:[1]"}


async def test_heartbeats_keep_a_lease_past_any_cap_and_leave_no_event_and_the_token(alice, sql):
    lease = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    for _ in range(60):
        await pass_time(sql, HOUR / 2)
        await alice.leases.Heartbeat(lease_id=lease.lease_id)
    assert (len(await events_of(alice)), await token_of(sql, "lock/a")) == (1, 1)

    await pass_time(sql, HOUR)
    for call in (alice.leases.Heartbeat, alice.leases.CheckFence):
        with pytest.raises(errors.LeaseExpired):
            await call(lease_id=lease.lease_id)


async def test_terms_of_a_heartbeat_lease(alice, bob):
    lease = await acquire(alice, "lock/a", tenure=Tenure(term=TERM_HEARTBEAT))
    assert lease.ttl.ToTimedelta() == 30 * SECOND
    with pytest.raises(errors.NotAvailableToYou):
        await bob.leases.Heartbeat(lease_id=lease.lease_id)
    with pytest.raises(errors.LeaseStateConflict):
        await alice.leases.ExtendLease(lease_id=lease.lease_id)
    with pytest.raises(errors.LeaseStateConflict):
        await alice.leases.Heartbeat(lease_id=(await acquire(alice, "lock/b")).lease_id)
    with pytest.raises(errors.InvalidArgument, match="at least 2 s"):
        await acquire(alice, "lock/c", tenure=Tenure(term=TERM_HEARTBEAT, ttl=SECOND))


@pytest.mark.parametrize("first", ["heartbeat", "take-over"])
@pytest.mark.parametrize("expires_meanwhile", [False, True])
async def test_a_heartbeat_racing_a_take_over_never_leaves_two_live_leases(alice, bob, sql, first, expires_meanwhile):
    lease = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    calls = {"heartbeat": alice.leases.Heartbeat(lease_id=lease.lease_id), "take-over": acquire(bob, "lock/a")}
    tasks = {}
    async with changes_held_up(sql) as until_waiting:
        for name in sorted(calls, key=lambda name: name != first):
            tasks[name] = asyncio.create_task(calls[name])
            await until_waiting(len(tasks))
        if expires_meanwhile:  # Later than the start of both transactions, so a clock read before the lock is wrong.
            await sql.execute("UPDATE leases.leases SET expires_at = clock_timestamp()")
    beat, taken = await asyncio.gather(tasks["heartbeat"], tasks["take-over"], return_exceptions=True)

    assert isinstance(beat, errors.LeaseExpired) == isinstance(taken, Lease) == expires_meanwhile
    assert [each.holder for each in (await bob.leases.ListLeases()).leases] == ["bob" if expires_meanwhile else "alice"]


@pytest.mark.parametrize("differs", ["host", "boot_id", "pid_namespace", "user"])
async def test_only_its_holder_reclaims_a_lease_and_only_from_where_its_process_can_be_seen(alice, bob, sql, differs):
    lease = await acquire(alice, "lock/a", tenure=Tenure(term=TERM_HEARTBEAT, process=Process(**HERE, pid=7)))
    actor, witness = (bob, HERE) if differs == "user" else (alice, HERE | {differs: "other"})
    with pytest.raises((errors.LeaseStateConflict, errors.NotAvailableToYou)):
        await actor.leases.ReclaimLease(lease_id=lease.lease_id, witness=witness)
    assert not (await current(alice, lease)).HasField("ending")

    assert (await alice.leases.ReclaimLease(lease_id=lease.lease_id, witness=HERE)).lease.ending.cause == (
        END_CAUSE_RECLAIMED
    )
    assert await token_of(sql, "lock/a") == 2
