"""Watch has no gap and no repeat."""

import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from bedkeeper_leases.queries import Queries
from tests.support.hub import Actor
from tests.support.leasing import acquire, events_of, give_back, pass_time


async def churn(actor, name, times, keys=1):
    for _ in range(times):
        await give_back(actor, await acquire(actor, *(f"lock/{name}/{n:0200}" for n in range(keys))))


async def test_reconnecting_to_either_replica_under_concurrent_writers_loses_and_repeats_nothing(hub, alice):
    replicas = [alice, Actor({Service.LEASES: await hub.connect(await hub.start(Service.LEASES))}, alice.token)]
    names = ["seen/a", "seen/b", "seen/c", "other"]
    writers = asyncio.gather(*(churn(replicas[n % 2], name, 40) for n, name in enumerate(names)))
    seen, cursor, connections = [], 0, 0
    while len(seen) < 3 * 40 * 2:
        connections += 1
        async with aclosing(
            replicas[connections % 2].leases.WatchEvents(key_prefix="lock/seen/", after=cursor)
        ) as watch:
            for _ in range(2):
                if batch := len(seen) < 3 * 40 * 2 and await anext(watch):
                    seen += [event.sequence for event in batch.events]
                    cursor = batch.cursor
    await writers

    assert connections > 2
    assert seen == [event.sequence for event in await events_of(alice, key_prefix="lock/seen/")]


async def test_a_watcher_that_reads_nothing_holds_up_nobody_and_misses_nothing(hub, alice, sql):
    slow = Actor({Service.LEASES: await hub.connect(hub.addresses[Service.LEASES])}, alice.token).leases.WatchEvents()
    async with aclosing(slow), aclosing(alice.leases.WatchEvents()) as quick:
        await anext(slow), await anext(quick)
        await churn(alice, "a", 40, keys=400)  # 13 MB of events, which is past gRPC's flow-control window.

        for watch in (quick, slow):
            assert not await sql.fetch(
                "SELECT FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'"
            )
            sequences = []
            while len(sequences) < 80:
                sequences += [event.sequence for event in (await anext(watch)).events]
            assert sequences == list(range(1, 81))


async def test_events_arrive_although_their_notification_is_lost(alice, sql):
    async with aclosing(alice.leases.WatchEvents()) as watch:
        await anext(watch)
        source = await sql.fetchval("SELECT pg_get_functiondef('leases.announce_events'::regproc)")
        assert "'bedkeeper_leases'" in source
        await sql.execute(source.replace("'bedkeeper_leases'", "'nobody_listens'"))
        lease = await acquire(alice, "lock/a")
        assert (await anext(watch)).events[0].lease.lease_id == lease.lease_id


async def test_a_cursor_that_would_give_a_gap_is_refused(hub, alice, sql):
    await churn(alice, "a", 3)
    await pass_time(sql, timedelta(days=9))
    await hub.admin.leases.PruneHistory(older_than=timedelta(days=8))
    with pytest.raises(errors.HistoryPruned):
        await anext(alice.leases.WatchEvents(after=1))
    with pytest.raises(errors.InvalidArgument, match="past the newest"):
        await anext(alice.leases.WatchEvents(after=99))


async def test_many_watchers_at_one_cursor_share_a_read_and_each_hears_everything(hub, alice, monkeypatch):
    await churn(alice, "a", 2)
    events_after, read = Queries.events_after, []

    async def counted(*arguments):
        read.extend((batch := await events_after(*arguments))["events"])
        return batch

    monkeypatch.setattr(Queries, "events_after", counted)
    watches = [alice.leases.WatchEvents(after=0) for _ in range(50)]
    assert {len(each.events) for each in await asyncio.gather(*map(anext, watches))} == {4}
    await acquire(alice, "lock/b")
    assert {each.events[0].sequence for each in await asyncio.gather(*map(anext, watches))} == {5}
    assert len(read) <= 2 * 5, "two of a user's reads run at once"
    await asyncio.gather(*(each.aclose() for each in watches))
