"""Whatever is asked, one transaction under the lease lock does little, and heartbeats wait for none."""

import asyncio
import json
from datetime import timedelta
from ipaddress import ip_address

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import AddressPool, Alternative, AlternativeList, Group
from bedkeeper.api.leases.v1.lease_service_pb2 import CoverNewKeysRequest
from bedkeeper_common.database import to_json
from bedkeeper_leases.commands import Acquire, Release, Sender, ServeQueue
from bedkeeper_leases.cover_new_keys import cover_commands
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    Wait,
    acquire,
    addresses,
    any_of,
    changes_held_up,
    give_back,
    pass_time,
    queue_up,
    set_time_slice,
    some,
)
from tests.support.waiting import eventually

ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch)::int FROM pg_stat_xact_all_tables WHERE schemaname = 'leases'"
LOOKUPS = "SELECT sum(seq_scan + coalesce(idx_scan, 0))::int FROM pg_stat_xact_all_tables WHERE schemaname = 'leases'"
BOOKING = {"term": "TERM_BOOKING", "purpose": "PURPOSE_PRODUCTION", "policy": "HAND_OVER_POLICY_WAIT"}
FIRST = ip_address("2001:db8::1")


async def costs_of(sql, command, counter=ROWS_READ):
    """The answer, and what each transaction cost that it took. The caller holds the lock, so nobody else helps."""
    costs, sent = [], to_json([{"action": command.action, "sender": Sender("alice", "alice"), "arguments": command}])
    while True:
        before = await sql.fetchval(counter)
        answer = (await sql.fetch("SELECT leases.change($1)", sent))[0][0]
        costs.append(await sql.fetchval(counter) - before)
        if answer and "unfinished" not in answer:
            return json.loads(answer), costs


def beds_sharing_a_pool(beds, size, *, wanted=1):
    return AlternativeList(
        alternatives=[
            Alternative(label=f"b{n}", groups=[some(1, f"bed/b{n}/lb"), Group(count=wanted, pool=0)])
            for n in range(beds)
        ],
        pools=[AddressPool(label="the pool", ranges=[{"first": str(FIRST), "last": str(FIRST + size - 1)}])],
    )


@pytest.mark.new_database
async def test_a_full_pool_that_many_beds_share_is_read_once_and_is_named_as_the_cause(agent, sql):
    held = await acquire(agent, alternatives=beds_sharing_a_pool(1, 1000, wanted=1000))
    digest = (await agent.leases.PutAlternatives(alternatives=beds_sharing_a_pool(100, 1000))).digest
    await set_time_slice(sql, "1 hour")
    async with changes_held_up(sql):
        refusal, [rows] = await costs_of(sql, Acquire(list_digest=digest, **BOOKING))
    assert (refusal["refused"], refusal["label"]) == ("REASON_ADDRESSES_EXHAUSTED", "b1"), "and not the held bed"
    assert rows < 4000, "a few for each address and for each bed, and not one for each pair"
    with pytest.raises(errors.AddressesExhausted) as told:
        await acquire(agent, alternatives_digest=digest)
    assert told.value.metadata["free_at"].startswith(held.expires_at.ToJsonString()[:19])


@pytest.mark.new_database
async def test_held_addresses_are_stepped_over_in_one_scan(agent, sql):
    await acquire(agent, alternatives=addresses(1000, str(FIRST), str(FIRST + 2000)))
    digest = (await agent.leases.PutAlternatives(alternatives=addresses(1, str(FIRST), str(FIRST + 2000)))).digest
    async with changes_held_up(sql):
        answer, [lookups] = await costs_of(sql, Acquire(list_digest=digest, **BOOKING), LOOKUPS)
    assert answer["lease"]["keys"] == [f"ip/2001:db8::/{FIRST + 1000}"]
    assert lookups < 100


@pytest.mark.new_database
async def test_a_long_search_goes_on_in_later_transactions(agent, sql):
    keys = [f"bed/{n}/lb" for n in range(300)]
    await acquire(agent, *keys[:-1])
    digest = (await agent.leases.PutAlternatives(alternatives=any_of(*keys))).digest
    await set_time_slice(sql, "0")
    async with changes_held_up(sql):
        answer, costs = await costs_of(sql, Acquire(list_digest=digest, **BOOKING))
    assert (answer["lease"]["keys"], len(costs)) == (keys[-1:], 300)
    assert max(costs) < 50


@pytest.mark.new_database
async def test_many_expiries_are_spread_over_transactions_and_none_is_revived_meanwhile(alice, sql):
    leases = await asyncio.gather(*(acquire(alice, f"lock/{n}", duration=HOUR) for n in range(100)))
    await set_time_slice(sql, "0")
    async with changes_held_up(sql):
        await pass_time(sql, HOUR)
        answer, costs = await costs_of(sql, Release(lease_id=leases[-1].lease_id, process_may_be_running=False))
    assert (answer["lease"]["end_cause"], len(costs)) == ("END_CAUSE_EXPIRED", 100)
    assert max(costs) < 50


@pytest.mark.new_database
async def test_a_key_that_held_up_many_alternatives_reaches_its_waiter_in_steps_and_nobody_overtakes(agent, bob, sql):
    held = await acquire(agent, "lock/shared")
    waiter = await queue_up(agent, alternatives=any_of(*([f"bed/{n}/lb", "lock/shared"] for n in range(900))))
    await set_time_slice(sql, "0")
    async with changes_held_up(sql):
        _, [release] = await costs_of(sql, Release(lease_id=held.lease_id, process_may_be_running=False))
        refusal, costs = await costs_of(sql, Acquire(keys=["lock/shared"], **BOOKING))
        await costs_of(sql, ServeQueue())
    assert refusal["refused"] == "REASON_LEASE_UNAVAILABLE"
    assert len(costs) > 2
    assert max(release, *costs) < 1200
    assert "lock/shared" in (await waiter.granted()).keys


@pytest.mark.new_database
async def test_a_backlog_holds_up_no_request_for_other_keys(agent, sql):
    held = await acquire(agent, "lock/shared")
    waiter = await queue_up(agent, alternatives=any_of(*([f"bed/{n}/lb", "lock/shared"] for n in range(900))))
    digest = (await agent.leases.PutAlternatives(alternatives=any_of("bed/other/lb", "bed/another/lb"))).digest
    await set_time_slice(sql, "0")
    async with changes_held_up(sql):
        await costs_of(sql, Release(lease_id=held.lease_id, process_may_be_running=False))
        answer, [cost] = await costs_of(sql, Acquire(list_digest=digest, **BOOKING))
        assert (answer["lease"]["keys"], cost < 50) == (["bed/other/lb"], True)
        assert await sql.fetchval("SELECT leases.has_backlog()")
    await waiter.granted()


async def test_work_that_is_left_over_is_finished_with_nobody_asking(agent, sql):
    held = await acquire(agent, "lock/shared")
    waiter = await queue_up(agent, alternatives=any_of(*([f"bed/{n}/lb", "lock/shared"] for n in range(900))))
    await set_time_slice(sql, "0")
    await give_back(agent, held)
    assert (await waiter.granted()).keys == ["bed/0/lb", "lock/shared"]


async def test_a_request_with_a_million_keys_is_refused_by_a_stated_limit_and_one_of_1024_is_granted(alice):
    keys = [f"lock/{n}" for n in range(1024)]
    assert len((await acquire(alice, *keys)).keys) == 1024
    listed = AlternativeList(alternatives=[Alternative(groups=[some(1, *keys)])] * 1000)
    with pytest.raises(errors.LimitExceeded, match="limit is 524,288"):
        await acquire(alice, alternatives=listed)
    del listed.alternatives[5:]
    with pytest.raises(errors.LimitExceeded, match="5,120 keys in all, and the limit is 4,096"):
        await acquire(alice, alternatives=listed)


async def test_a_long_list_is_stored_without_the_lock_for_a_request_and_for_a_wait(alice, bob, sql):
    keys = [f"lock/{n}" for n in range(100)]
    held = await acquire(alice, *keys)
    listed = [AlternativeList(alternatives=[Alternative(groups=[some(1, *keys)])] * count) for count in (20, 21)]
    async with changes_held_up(sql):
        request = asyncio.create_task(acquire(bob, alternatives=listed[0]))
        waiter = Wait(bob, alternatives=listed[1])
        await eventually(lambda: sql.fetchval("SELECT count(*) = 41 FROM leases.alternatives"), "both lists")
    with pytest.raises(errors.LeaseUnavailable):
        await request
    await waiter.queued()
    await give_back(alice, held)
    assert (await waiter.granted()).keys == keys[:1]


@pytest.mark.parametrize("settings", [{"database_connections": 8}])
async def test_heartbeats_fences_reads_and_chores_go_on_while_changes_wait_for_the_lock(hub, alice, bob, sql):
    lease = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    async with changes_held_up(sql) as until_waiting:
        changes = []
        for n in range(12):  # Each would have taken a connection of its own.
            changes.append(asyncio.create_task(acquire(bob, f"lock/{n}")))
            await asyncio.sleep(0.11)
        await until_waiting(2)
        assert (await alice.leases.Heartbeat(lease_id=lease.lease_id)).lease.lease_id == lease.lease_id
        await alice.leases.CheckFence(lease_id=lease.lease_id)
        assert len((await alice.leases.ListEvents()).events) == 1
        assert not (await hub.admin.leases.AuditLeases()).ListFields()
        assert (await hub.admin.leases.PruneHistory(older_than=timedelta(days=7))).events_deleted == 0
        assert not any(each.done() for each in changes)
    assert len(await asyncio.gather(*changes)) == 12


@pytest.mark.parametrize("settings", [{"database_connections": 8}])
async def test_heartbeats_and_fences_go_on_while_reads_are_stuck(hub, alice, bob, sql):
    lease, other = await acquire(alice, "lock/a", tenure=HEARTBEAT), await hub.sql()
    async with sql.transaction():
        await sql.execute("LOCK leases.event_keys")
        reads = [asyncio.create_task(user.leases.ListEvents(key="lock/a")) for user in (bob, hub.admin) * 10]
        stuck = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'leases.event_keys'::regclass"
        while await other.fetchval(stuck) < 3:
            assert not any(each.done() for each in reads)
        await alice.leases.Heartbeat(lease_id=lease.lease_id)
        await alice.leases.CheckFence(lease_id=lease.lease_id)
        assert await other.fetchval(stuck) == 3
    await asyncio.gather(*reads)


@pytest.mark.new_database
async def test_a_page_of_history_costs_the_same_however_long_the_history_is(alice, sql):
    async def rows_read(**wanted):
        empty = {"key": "", "key_prefix": "", "user": ""} | dict.fromkeys(("lease_id", "within", "after", "before"))
        async with sql.transaction():
            before = await sql.fetchval(ROWS_READ)
            assert len(await sql.fetch("SELECT leases.history($1, NULL, 10)", to_json(empty | wanted))) == 10
            return await sql.fetchval(ROWS_READ) - before

    async def costs_after(cycles):
        for _ in range(cycles):
            await give_back(alice, await acquire(alice, "lock/x/a", "lock/x/b"))
        filters = ({}, {"key": "lock/x/a"}, {"key_prefix": "lock/x/"}, {"key_prefix": "lock/x/", "user": "alice"})
        return [await rows_read(**each, within=HOUR) for each in filters]

    short, long = await costs_after(10), await costs_after(150)
    assert all(after <= before + 10 for before, after in zip(short, long, strict=True)), (short, long)


@pytest.mark.parametrize("settings", [{"user_locks": 3, "user_waiters": 2}])
async def test_a_user_past_a_limit_is_refused_alone_and_told_why(alice, bob, agent, sql):
    two, theirs = await acquire(alice, "lock/a", "lock/b", duration=HOUR), await acquire(bob, "lock/x", "lock/y")
    with pytest.raises(errors.LimitExceeded, match=r"You have too many locks.*may have 3.*BEDKEEPER_USER_LOCKS"):
        await acquire(alice, "lock/c", "lock/d")
    with pytest.raises(errors.LimitExceeded, match="alice has too many locks"):
        await bob.leases.TransferLease(lease_id=theirs.lease_id, to_user="alice")
    await acquire(alice, "lock/c", duration=HOUR)
    await acquire(agent, "bed/a/lb")
    await give_back(alice, two)
    await bob.leases.TransferLease(lease_id=theirs.lease_id, to_user="alice")
    await acquire(bob, "lock/p", "lock/q", "lock/r")
    await pass_time(sql, 3 * HOUR)
    await acquire(alice, "lock/a", "lock/b", "lock/c")

    waiters = [await queue_up(bob, "lock/a") for _ in range(2)]
    with pytest.raises(errors.LimitExceeded, match="too many waiters"):
        await anext(bob.leases.WaitForLease(acquire={"keys": {"keys": ["lock/a"]}}))
    waiters.append(await queue_up(alice, "lock/a"))
    for each in waiters:
        await each.leave()


@pytest.mark.parametrize("settings", [{"user_lock_history_bytes": 700}])
async def test_locks_add_only_so_much_history_in_a_day(alice, bob, agent, sql):
    mine, gift = await acquire(alice, "lock/a", duration=HOUR), await acquire(bob, "lock/b", duration=HOUR)
    await bob.leases.TransferLease(lease_id=gift.lease_id, to_user="alice")
    for _ in range(2):
        await alice.leases.ExtendLease(lease_id=mine.lease_id, duration=HOUR)
    for call in (
        alice.leases.ExtendLease(lease_id=mine.lease_id, duration=HOUR),
        alice.leases.TransferLease(lease_id=mine.lease_id, to_user="bob"),
        acquire(alice, "lock/c"),
    ):
        with pytest.raises(errors.LimitExceeded, match=r"You have used up today's.*700.*USER_LOCK_HISTORY_BYTES"):
            await call
    await give_back(alice, mine)
    await acquire(bob, "lock/c")
    await acquire(agent, "bed/a/lb")
    await sql.execute("UPDATE leases.lock_counts SET history_day = history_day - 1")
    await acquire(alice, "lock/d")
    assert dict(await sql.fetch("SELECT holder, locks FROM leases.lock_counts")) == {"alice": 2, "bob": 1}


def test_a_publish_covers_only_what_is_in_use_and_in_changes_of_a_bounded_size():
    def added(count):
        return [{"whole": [f"bed/{n}/lb"], "for_production": [f"bed/{n}/new"]} for n in range(count)]

    in_use = {f"bed/{n}/lb" for n in range(450)}
    idle = {"old_keys": [f"bed/idle/{n}" for n in range(5000)], "new_keys": ["bed/z/lb"]}
    commands = cover_commands(CoverNewKeysRequest(additions=added(9000), renamings=[idle]), in_use)
    assert [(len(each.additions), each.renamings) for each in commands] == [(200, []), (200, []), (50, [])]
    renaming = {"old_keys": ["bed/0/lb", "bed/idle/0"], "new_keys": ["bed/z/lb"]}
    [command] = cover_commands(CoverNewKeysRequest(renamings=[renaming]), in_use)
    assert command.renamings[0].old_keys == ["bed/0/lb"]
    with pytest.raises(errors.LimitExceeded, match="smaller steps"):
        next(cover_commands(CoverNewKeysRequest(additions=added(201), renamings=[renaming]), in_use))
