"""Leases that last as long as their process."""

import asyncio
from datetime import UTC

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_RECLAIMED, TERM_HEARTBEAT, Process, Tenure
from bedkeeper_common.database import to_json
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    LOCK,
    SECOND,
    acquire,
    changes_held_up,
    current,
    events_of,
    pass_time,
    token_of,
)
from tests.support.waiting import eventually

BEAT = "SELECT leases.heartbeats($1)"
WAITS_FOR_A_ROW = """
    SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'
"""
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


async def test_a_heartbeat_that_came_in_time_and_commits_late_keeps_its_lease(hub, alice, bob, sql):
    lease, other = await acquire(alice, "lock/a", tenure=HEARTBEAT), await hub.sql()
    await other.execute(f"SELECT pg_advisory_lock({LOCK})")
    await sql.execute("UPDATE leases.leases SET expires_at = clock_timestamp()")
    async with sql.transaction():
        await sql.execute("UPDATE leases.leases SET expires_at = $1", lease.expires_at.ToDatetime(UTC))
        await other.execute(f"SELECT pg_advisory_unlock({LOCK})")
        taking = asyncio.create_task(acquire(bob, "lock/a"))
        await eventually(lambda: other.fetchval(WAITS_FOR_A_ROW), "the expiry to wait for the heartbeat")
    with pytest.raises(errors.LeaseUnavailable):
        await taking


async def test_a_forced_release_waits_for_all_that_a_heartbeat_has_promised(hub, alice, sql):
    lease, other = await acquire(alice, "lock/a", tenure=HEARTBEAT), await hub.sql()
    await pass_time(sql, HOUR / 2)
    async with sql.transaction():
        unnumbered = {"renewer": None, "number": 0, "counts_on_seconds": 0}
        await sql.execute(BEAT, to_json([{"lease_id": lease.lease_id, "caller": "alice"} | unnumbered]))
        promised = await sql.fetchval("SELECT expires_at FROM leases.leases")
        forcing = asyncio.create_task(hub.admin.leases.ForceReleaseLease(lease_id=lease.lease_id, reason="x"))
        await eventually(lambda: other.fetchval(WAITS_FOR_A_ROW), "the release to wait for the heartbeat")
    assert (await forcing).lease.stop_by.ToDatetime(UTC) == promised


async def test_a_heartbeat_after_the_expiry_revives_nothing_although_no_change_has_recorded_it(alice, sql):
    lease = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    async with changes_held_up(sql) as until_waiting:
        await sql.execute("UPDATE leases.leases SET expires_at = clock_timestamp()")
        beat = asyncio.create_task(alice.leases.Heartbeat(lease_id=lease.lease_id))
        taking = asyncio.create_task(acquire(alice, "lock/b"))
        await until_waiting(1)
    await taking
    with pytest.raises(errors.LeaseExpired):
        await beat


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
