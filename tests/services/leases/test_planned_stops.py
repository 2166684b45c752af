"""A replica that stops lengthens heartbeat leases, and no holder counts on more than the database has promised."""

import asyncio
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import Tenure
from bedkeeper_common.callers import Service
from tests.support.leasing import HOUR, SECOND, acquire, current, pass_time, queue_up
from tests.support.waiting import eventually

MINUTE = 60 * SECOND
TTL, LONG = 2 * MINUTE, 8 * MINUTE
BEATING = Tenure(term="TERM_HEARTBEAT", ttl=TTL)
ME = str(uuid4())


async def beat(actor, lease, number, counts_on=0 * SECOND, renewer=ME):
    answer = await actor.leases.Heartbeat(lease_id=lease.lease_id, renewer=renewer, number=number, counts_on=counts_on)
    return answer.promised.ToTimedelta(), left(answer.lease.expires_at)


def left(moment):
    return round((moment.ToDatetime(UTC) - datetime.now(UTC)) / MINUTE) * MINUTE


@pytest.fixture
async def promised(alice, sql):
    """A lease whose second heartbeat was promised the long time, by a replica other than the one that was stopping."""
    lease = await acquire(alice, "lock/a", tenure=BEATING)
    assert await beat(alice, lease, 1) == (TTL, TTL)
    await sql.execute("SELECT leases.begin_stop()")
    assert await beat(alice, lease, 3) == (LONG, LONG)
    await pass_time(sql, MINUTE)
    yield lease
    await alice.leases.ReleaseLease(lease_id=lease.lease_id)


async def test_time_is_taken_back_only_once_the_holder_has_stopped_counting_on_it(alice, promised):
    assert await beat(alice, promised, 4, counts_on=7 * MINUTE) == (TTL, 7 * MINUTE)
    assert await beat(alice, promised, 5, counts_on=TTL) == (TTL, TTL)
    assert await beat(alice, promised, 6, counts_on=HOUR) == (TTL, TTL)


@pytest.mark.parametrize(("number", "renewer"), [(2, ME), (3, ME), (9, str(uuid4())), (0, "")], ids=range(4))
async def test_a_late_or_repeated_heartbeat_or_another_senders_takes_no_time_back(alice, promised, number, renewer):
    assert await beat(alice, promised, number, renewer=renewer) == (TTL, 7 * MINUTE)


async def test_a_forced_release_keeps_the_keys_from_others_for_the_whole_promise(hub, alice, bob, sql, promised):
    ended = (await hub.admin.leases.ForceReleaseLease(lease_id=promised.lease_id, reason="x")).lease
    assert left(ended.stop_by) == 7 * MINUTE
    waiter = await queue_up(bob, "lock/a")
    await pass_time(sql, 6 * MINUTE)
    assert (await current(alice, promised)).HasField("stop_by")
    await pass_time(sql, MINUTE)
    assert (await waiter.granted()).keys == ["lock/a"]


async def test_a_step_of_the_clock_keeps_the_promise(alice, sql, promised):
    await sql.execute("UPDATE leases.replicas SET seen_at = clock_timestamp()")
    await pass_time(sql, -5 * HOUR)
    await beat(alice, promised, 4, counts_on=7 * MINUTE)
    assert left((await current(alice, promised)).expires_at) == 7 * MINUTE


async def test_a_stop_lengthens_only_live_leases_with_a_renewer(hub, alice, dispatch, sql):
    job, plain, late = [await acquire(alice, f"lock/{name}", tenure=BEATING) for name in "abc"]
    booking = await acquire(alice, "lock/d", duration=3 * MINUTE)
    for lease in (job, late):
        await beat(dispatch, lease, 1, renewer=lease.lease_id)
    await sql.execute("UPDATE leases.leases SET expires_at = clock_timestamp() WHERE lease_id = $1", late.lease_id)
    await hub.apps[Service.LEASES].before_stop()
    assert await beat(alice, plain, 0, renewer="") == (TTL, TTL)
    assert [left((await current(alice, each)).expires_at) for each in (job, booking)] == [LONG, 3 * MINUTE]
    assert (await current(alice, late)).HasField("ending")


async def test_a_stop_waits_for_a_lease_that_a_change_has_locked(hub, alice, dispatch, sql):
    leases, other = [await acquire(alice, f"lock/{name}", tenure=BEATING) for name in "abc"], await hub.sql()
    for lease in leases:
        await beat(dispatch, lease, 1, renewer=lease.lease_id)
    async with sql.transaction():
        await sql.execute("SELECT FROM leases.leases WHERE lease_id = $1 FOR UPDATE", leases[1].lease_id)
        stopping = asyncio.create_task(hub.apps[Service.LEASES].before_stop())
        waits = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        await eventually(lambda: other.fetchval(waits), "the stop to wait for the row")
        assert left((await current(alice, leases[0])).expires_at) == LONG
    await stopping
    assert [left((await current(alice, each)).expires_at) for each in leases] == [LONG] * 3


async def test_a_stop_asks_for_a_heartbeat_and_waits_until_the_holder_counts_on_the_answer(hub, alice):
    lease = await acquire(alice, "lock/a", tenure=BEATING)
    await beat(alice, lease, 1)
    watch = alice.leases.WatchEvents(lease_id=lease.lease_id, after=0)
    await anext(watch)
    stopping = asyncio.create_task(hub.apps[Service.LEASES].before_stop())
    assert not (await anext(watch)).events
    assert await beat(alice, lease, 2, counts_on=TTL) == (LONG, LONG)
    assert not stopping.done()
    await beat(alice, lease, 3, counts_on=LONG)
    await stopping
    await watch.aclose()
    await alice.leases.ReleaseLease(lease_id=lease.lease_id)


@pytest.mark.parametrize("fields", [{"renewer": "me"}, {"counts_on": -SECOND}, {"counts_on": {"seconds": 2**62}}])
async def test_a_malformed_heartbeat_is_refused(alice, fields):
    with pytest.raises(errors.InvalidArgument):
        await alice.leases.Heartbeat(lease_id=str(uuid4()), **fields)
