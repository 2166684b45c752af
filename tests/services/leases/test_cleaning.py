"""What the lease service forgets by itself, and what it keeps."""

from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import run_chore
from bedkeeper_leases import cleaner as chores
from tests.support.hub import running_hub
from tests.support.leasing import acquire, any_of, events_of, give_back, pass_time, queue_up, token_of
from tests.support.waiting import eventually

WEEK = timedelta(days=7)


@pytest.fixture
def cleaner(hub):
    servicer = hub.servicer(Service.LEASES, "LeaseService")
    return chores.Cleaner(servicer._leases.store)


async def column(sql, query):
    return sorted(row[0] for row in await sql.fetch(query))


async def test_request_ids_go_after_a_week_unless_their_freeze_stands(hub, alice, sql, cleaner):
    lease = await acquire(alice, "lock/a", request_id="old")
    released = await alice.leases.ReleaseLease(lease_id=lease.lease_id, request_id="release")
    await hub.admin.leases.FreezeKeys(keys=["lock/f"], reason="x", request_id="freeze")
    assert await alice.leases.ReleaseLease(lease_id=lease.lease_id, request_id="release") == released
    await pass_time(sql, WEEK - timedelta(hours=1))
    assert await run_chore(cleaner.forget_requests) == 0
    await acquire(alice, "lock/b", request_id="new")
    await pass_time(sql, timedelta(hours=2))
    await run_chore(cleaner.forget_requests)
    assert await column(sql, "SELECT request_id FROM leases.requests") == ["freeze", "new"]


async def test_an_unused_lock_name_goes_and_its_token_still_rises(hub, alice, agent, sql, cleaner):
    for key in ("lock/old", "lock/old", "lock/old", "bed/a/lb", "lock/frozen"):
        await give_back(agent, await acquire(agent, key))
    await hub.admin.leases.FreezeKeys(keys=["lock/frozen"], reason="x")
    await pass_time(sql, WEEK)
    await give_back(alice, await acquire(alice, "lock/recent"))
    assert await run_chore(cleaner.forget_lock_names) == 1
    assert await column(sql, "SELECT key FROM leases.keys") == ["bed/a/lb", "lock/frozen", "lock/recent"]
    assert len(await events_of(alice, key="lock/old")) == 6
    assert not (await hub.admin.leases.AuditLeases()).ListFields()

    await hub.admin.leases.PruneHistory(older_than=WEEK)
    assert not await events_of(alice, key="lock/old")
    await hub.admin.leases.FreezeKeys(keys=["lock/old"], reason="this makes its row again")
    await hub.admin.leases.ThawKeys(keys=["lock/old"], reason="x")
    await acquire(alice, "lock/old")
    assert await token_of(sql, "lock/old") == 4


async def test_lists_go_after_a_day_or_past_a_users_share_unless_somebody_waits(agent, bob, sql, cleaner, monkeypatch):
    async def put(name, size=1):
        return (await agent.leases.PutAlternatives(alternatives=any_of(*(f"{name}/{n}" for n in range(size))))).digest

    await acquire(agent, "waited/0")
    waited, old = await put("waited"), await put("old", 2500)
    waiter = await queue_up(agent, alternatives_digest=waited)
    await sql.execute("UPDATE leases.lists SET stored_at = stored_at - interval '25 hours'")
    await acquire(bob, alternatives=any_of("lock/a", "lock/b"))
    early, newest = await put("early"), await put("newest", 50)
    monkeypatch.setattr(chores, "_MOST_LIST_BYTES", 1000)
    assert await run_chore(cleaner.forget_lists) == 2
    for digest in (old, early):
        with pytest.raises(errors.AlternativesUnknown):
            await acquire(agent, alternatives_digest=digest)
    await acquire(agent, alternatives_digest=newest)
    assert await sql.fetchval("SELECT count(*) FROM leases.alternatives") == 1 + 2 + 50
    await waiter.leave()


async def test_a_prune_goes_in_small_steps(alice, sql, cleaner, monkeypatch):
    for _ in range(20):
        await give_back(alice, await acquire(alice, "lock/a"))
    await pass_time(sql, WEEK)
    monkeypatch.setattr(chores, "_STEP", 6)
    steps = [deleted async for deleted in cleaner.prune_history(WEEK)]
    assert (max(steps), sum(steps)) == (6, 38)
    for table, kept in (("events", 2), ("event_keys", 2), ("leases", 1)):
        assert await sql.fetchval(f"SELECT count(*) FROM leases.{table}") == kept


async def test_history_is_kept_unless_a_retention_is_set(alice, sql, cleaner, migrated_url):
    for _ in range(2):
        await give_back(alice, await acquire(alice, "lock/a", request_id=f"try {_}"))
    await pass_time(sql, 100 * WEEK)
    await give_back(alice, await acquire(alice, "lock/a"))
    async with running_hub(migrated_url, Service.LEASES):
        await eventually(lambda: sql.fetchval("SELECT count(*) = 0 FROM leases.requests"), "the chores to run")
    assert len(await events_of(alice)) == 6
    async with running_hub(migrated_url, Service.LEASES, history_retention="90d"):
        await eventually(lambda: sql.fetchval("SELECT count(*) = 2 FROM leases.events"), "old history to go")
