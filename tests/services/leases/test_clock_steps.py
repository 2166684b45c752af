"""The database's clock steps back. Moving every stored time forward looks the same."""

from datetime import UTC, datetime

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from tests.support.leasing import HOUR, SECOND, acquire, current, events_of, pass_time, queue_up, set_time_slice

MINUTE = 60 * SECOND


def minutes_left(moment):
    return round((moment.ToDatetime(UTC) - datetime.now(UTC)) / MINUTE)


@pytest.mark.parametrize("time_slice", ["0", "1 hour"])
async def test_deadlines_step_back_with_the_clock(hub, alice, bob, sql, time_slice):
    beating = Tenure(term="TERM_HEARTBEAT", ttl=10 * MINUTE)
    booking, dead = await acquire(alice, "lock/a", duration=30 * MINUTE), await acquire(alice, "lock/b", tenure=beating)
    taken = await acquire(alice, "lock/c", tenure=beating)
    await hub.admin.leases.ForceReleaseLease(lease_id=taken.lease_id, reason="x")
    waiter = await queue_up(bob, "lock/b", timeout=20 * MINUTE)
    await set_time_slice(sql, time_slice)
    await pass_time(sql, -5 * HOUR)

    assert [minutes_left((await current(alice, each)).expires_at) for each in (booking, dead)] == [30, 10]
    assert minutes_left((await current(alice, taken)).stop_by) == 10
    assert minutes_left((await bob.leases.ListWaiters()).waiters[0].deadline) == 20
    assert "clock stepped back" in (await events_of(alice, key="lock/a"))[-1].reason
    await pass_time(sql, 11 * MINUTE)
    assert (await waiter.granted()).keys == ["lock/b"]


async def test_a_heartbeat_just_after_the_step_keeps_its_whole_ttl(alice, bob, sql):
    lease = await acquire(alice, "lock/a", tenure=Tenure(term="TERM_HEARTBEAT", ttl=HOUR))
    await pass_time(sql, 50 * MINUTE)
    await sql.execute("UPDATE leases.replicas SET seen_at = clock_timestamp()")
    await pass_time(sql, -5 * HOUR)
    await alice.leases.Heartbeat(lease_id=lease.lease_id)
    assert minutes_left((await current(alice, lease)).expires_at) == 60
    with pytest.raises(errors.LeaseUnavailable):
        await acquire(bob, "lock/a")
