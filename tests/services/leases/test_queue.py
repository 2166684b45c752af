"""Who is served next, and who is never kept waiting."""

import asyncio
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_LAPSED, LEASE_STATE_PROVISIONAL, Tenure
from bedkeeper_common.callers import Service
from tests.support.hub import Actor
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    SECOND,
    Wait,
    acquire,
    addresses,
    any_of,
    current,
    give_back,
    held_keys,
    pass_time,
    queue_up,
)
from tests.support.waiting import eventually


async def queue_of(actor):
    return [waiter.note for waiter in (await actor.leases.ListWaiters(page_size=1000)).waiters]


async def test_waiters_are_served_by_priority_and_then_in_order(hub, alice, bob):
    lease = await acquire(alice, "lock/a")
    first = await queue_up(bob, "lock/a", note="first")
    second = await queue_up(alice, "lock/a", "lock/b", note="second")
    urgent = await queue_up(hub.admin, "lock/a", note="urgent", tenure=Tenure(priority=5))
    third = await queue_up(bob, "lock/a", note="third")
    assert await queue_of(alice) == ["urgent", "first", "second", "third"]
    await third.queued(position=4)
    assert third.place.reason == "lock/a is held by alice"

    holder, line = alice, [urgent, first, second, third]
    while line:
        await give_back(holder, lease)
        waiter = line.pop(0)
        holder, lease = waiter.actor, await waiter.granted()
        for position, behind in enumerate(line, 1):
            await behind.queued(position)


async def test_a_priority_needs_a_ceiling_from_an_admin(hub, alice):
    with pytest.raises(errors.NotAvailableToYou):
        await acquire(alice, "lock/a", tenure=Tenure(priority=1))
    await hub.admin.identity.UpdateUser(name="alice", priority_ceiling=1)
    await hub.refresh_trust()
    assert (await acquire(alice, "lock/a", tenure=Tenure(priority=1))).holder == "alice"


async def test_a_request_for_many_keys_is_served_under_a_stream_of_small_ones(alice, bob):
    keys = ["lock/a", "lock/b", "lock/c"]
    holders = {key: await acquire(alice, key) for key in keys}
    large = await queue_up(bob, *keys)
    small = []
    for key in keys:  # Without earmarks each key would be taken again before the next came free.
        small.append(await queue_up(alice, key))
        await give_back(alice, holders[key])
        with pytest.raises(errors.LeaseUnavailable):
            await acquire(alice, key)

    await give_back(bob, await large.granted())
    assert [(await waiter.granted()).keys for waiter in small] == [[key] for key in keys]


async def test_a_waiter_holds_up_only_the_keys_of_one_alternative(alice, bob):
    await acquire(alice, "lock/a1", duration=HOUR)
    other = await acquire(alice, "lock/b1", duration=2 * HOUR)
    waiter = await queue_up(bob, alternatives=any_of(["lock/a1", "lock/a2"], ["lock/b1", "lock/b2"]))

    with pytest.raises(errors.LeaseUnavailable, match="earmarked"):
        await acquire(alice, "lock/a2")
    for unrelated in ("lock/b2", "lock/c"):
        await give_back(alice, await Wait(alice, unrelated).granted())

    await give_back(alice, other)
    assert (await waiter.granted()).keys == ["lock/b1", "lock/b2"]
    assert (await acquire(alice, "lock/a2")).keys == ["lock/a2"]


async def test_a_waiter_gets_addresses_when_they_come_free(agent):
    two = addresses(2, "192.0.2.1", "192.0.2.3")
    lease = await acquire(agent, alternatives=two)
    waiter = await queue_up(agent, alternatives=two)
    assert waiter.place.reason == "the pool has too few free addresses"
    await give_back(agent, lease)
    assert (await waiter.granted()).keys == lease.keys


async def test_an_impossible_need_does_not_wait(agent):
    with pytest.raises(errors.AddressesExhausted):
        await Wait(agent, alternatives=addresses(4, "192.0.2.1", "192.0.2.3")).task
    await acquire(agent, "lock/a")
    with pytest.raises(errors.LeaseTermExceeded):
        await Wait(agent, "lock/a", duration=9 * HOUR).task
    with pytest.raises(errors.LimitExceeded):
        await Wait(agent, "lock/a", timeout=timedelta(days=8)).task


async def test_a_timeout_says_who_was_in_the_way(alice, bob):
    await acquire(alice, "lock/a", note="soak test", tenure=HEARTBEAT)
    with pytest.raises(errors.LeaseUnavailable, match=r"after waiting 1 s.*alice \(soak test\).*heartbeat") as raised:
        await Wait(bob, "lock/a", timeout=SECOND).task
    assert raised.value.metadata["holder"] == "alice"
    assert "free_at" not in raised.value.metadata
    assert await queue_of(alice) == []


async def test_an_expiry_wakes_the_next_waiter_with_nobody_asking(alice, bob):
    await acquire(alice, "lock/a", duration=SECOND)
    assert (await Wait(bob, "lock/a").granted()).holder == "bob"


async def test_a_release_on_one_replica_wakes_a_waiter_on_another(hub, alice, bob):
    elsewhere = Actor({Service.LEASES: await hub.connect(await hub.start(Service.LEASES))}, bob.token)
    lease = await acquire(alice, "lock/a")
    waiter = await queue_up(elsewhere, "lock/a")
    await give_back(alice, lease)
    assert (await waiter.granted()).holder == "bob"


async def test_a_waiter_that_leaves_takes_its_earmarks_with_it(alice, bob):
    await acquire(alice, "lock/a")
    large, small = await queue_up(bob, "lock/a", "lock/b"), await queue_up(alice, "lock/b")
    await large.leave()
    assert (await small.granted()).keys == ["lock/b"]


async def test_a_waiter_whose_stream_is_gone_is_passed_over_and_may_come_back_to_its_place(alice, bob):
    lease = await acquire(alice, "lock/a")
    gone = await queue_up(bob, "lock/a", note="gone")
    second, third = [await queue_up(alice, "lock/a", note=note) for note in ("second", "third")]
    gone.task.cancel()
    await second.queued(position=1)
    await give_back(alice, lease)
    lease = await second.granted()

    back = await queue_up(bob, "lock/a", note="gone", request_id=gone.request.request_id)
    assert await queue_of(alice) == ["gone", "third"]
    await give_back(alice, lease)
    await give_back(bob, await back.granted())
    await third.granted()


@pytest.mark.parametrize("is_freed_first", [False, True])
@pytest.mark.parametrize(("away", "holder"), [(15, "bob"), (30, "alice")])
async def test_a_key_is_kept_for_a_detached_wait_while_the_hub_takes_it_up_again(
    alice, bob, sql, is_freed_first, away, holder
):
    lease = await acquire(alice, "lock/a")
    gone, behind = await queue_up(bob, "lock/a", is_detached=True), await queue_up(alice, "lock/a", is_detached=True)
    if is_freed_first:
        await give_back(alice, lease)
        await gone.task
    else:
        gone.task.cancel()
        await eventually(lambda: sql.fetchval("SELECT count(absent_at) FROM leases.waiters"))
    await pass_time(sql, away * SECOND)
    await give_back(alice, lease)
    back = Wait(bob, "lock/a", is_detached=True, request_id=gone.request.request_id)
    first, second = (back, behind) if holder == "bob" else (behind, back)
    await give_back(first.actor, await first.granted())
    await second.granted()


async def test_a_grant_that_its_waiter_never_confirms_lapses_in_seconds(alice, bob, sql):
    lease = await acquire(alice, "lock/a")
    silent, next_in_line = await queue_up(bob, "lock/a"), await queue_up(alice, "lock/a")
    await give_back(alice, lease)
    offered = await silent.task
    assert offered.state == LEASE_STATE_PROVISIONAL
    with pytest.raises(errors.LeaseStateConflict):
        await bob.leases.CheckFence(lease_id=offered.lease_id)

    await pass_time(sql, 5 * SECOND)
    assert (await current(bob, offered)).ending.cause == END_CAUSE_LAPSED
    await next_in_line.granted()
    with pytest.raises(errors.LeaseExpired):
        await bob.leases.ConfirmLease(lease_id=offered.lease_id)


async def test_a_repeated_wait_gives_the_same_lease_and_other_arguments_are_refused(alice, bob):
    lease = await acquire(alice, "lock/a")
    waiter = await queue_up(bob, "lock/a", request_id="r")
    with pytest.raises(errors.RequestIdReused):
        await Wait(bob, "lock/b", request_id="r").task
    await give_back(alice, lease)
    granted = await waiter.granted()
    assert (await Wait(bob, "lock/a", request_id="r").granted()).lease_id == granted.lease_id


async def test_leaving_gives_back_a_grant_that_was_on_its_way(alice, bob):
    lease = await acquire(alice, "lock/a")
    waiter = await queue_up(bob, "lock/a")
    await give_back(alice, lease)
    await waiter.leave()
    assert await held_keys(alice) == []


async def test_a_revoked_users_wait_ends(hub, alice, bob):
    await acquire(alice, "lock/a")
    waiter = await queue_up(bob, "lock/a")
    await hub.admin.identity.UpdateUser(name="bob", assignment={"features": []})
    with pytest.raises(errors.NotAvailableToYou):
        await waiter.task


@pytest.mark.parametrize("settings", [{"database_connections": 4}])
@pytest.mark.new_database
async def test_a_thousand_idle_waiters_and_watching_holders_cost_no_connection_and_no_query(hub, alice, bob, sql):
    async def watch(lease):
        stream = alice.leases.WatchEvents(lease_id=lease.lease_id)
        await anext(stream)
        return stream

    leases = await asyncio.gather(*(acquire(alice, f"lock/{n}", tenure=HEARTBEAT) for n in range(1000)))
    watches = await asyncio.gather(*map(watch, leases))
    waiters = [Wait(bob, f"lock/{n % 10}") for n in range(1000)]
    await eventually(lambda: all(waiter.place for waiter in waiters), "every waiter to hear its place")

    # Each statement that finishes moves its connection's state_change, so sampling them sees any poll per waiter.
    activity = "SELECT pid, query, state_change FROM pg_stat_activity WHERE datname = current_database() AND pid <> $1"

    async def are_two_polls_alone():
        seen, earlier = set(), {tuple(row) for row in await sql.fetch(activity, sql.get_server_pid())}
        while len({row for row in seen if "leases.poll" in row[1]}) < 3:
            seen |= {tuple(row) for row in await sql.fetch(activity, sql.get_server_pid())} - earlier
        statements = {query for _, query, _ in seen if "leases." in query and "leases.trust" not in query}
        return statements == {"SELECT leases.poll($1)"}

    # At first, the last waiters' arrival is still being told to the others. A poll would never stop.
    await eventually(are_two_polls_alone, "the queries to stop")
    assert len(await sql.fetch(activity, sql.get_server_pid())) <= 10

    for waiter in waiters:
        waiter.task.cancel()
    await asyncio.gather(*(stream.aclose() for stream in watches))


async def test_a_retry_hears_of_the_timeout_though_the_first_try_is_still_connected(alice, bob):
    await acquire(alice, "lock/a")
    tries = [Wait(bob, "lock/a", timeout=SECOND, request_id="twice").task for _ in range(2)]
    refusals = await asyncio.gather(*tries, return_exceptions=True)
    assert [(type(each), each.metadata.get("waited")) for each in refusals] == [(errors.LeaseUnavailable, "1s")] * 2
