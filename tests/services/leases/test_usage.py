"""The sums of the usage report."""

import asyncio
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import Alternative, AlternativeList
from bedkeeper_common.callers import Service
from tests.support.leasing import (
    HOUR,
    MAINTENANCE,
    acquire,
    changes_held_up,
    give_back,
    pass_time,
    queue_up,
    some,
)

DAY = 24 * HOUR
ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch)::int FROM pg_stat_xact_all_tables WHERE schemaname = 'leases'"


@pytest.fixture
async def for_bob(hub, bob):
    return await hub.service(Service.ORCHESTRATOR, bob)


def hours(report, field="held"):
    return {row.name: round(getattr(row, field).ToTimedelta() / HOUR, 1) for row in (*report.beds, *report.users)}


def counts(report, field):
    return {row.name: getattr(row, field) for row in (*report.beds, *report.users)}


async def test_only_time_inside_the_period_counts_and_an_expiry_counts_when_it_happened(alice, agent, for_bob, sql):
    await acquire(agent, "bed/before/lb", duration=HOUR)
    await acquire(agent, "bed/a/lb", duration=4 * HOUR)
    await acquire(for_bob, "bed/b/lb", duration=8 * HOUR)
    await pass_time(sql, 7 * HOUR)
    report = await alice.leases.GetUsage(within=5 * HOUR)
    assert hours(report) == {"b": 5, "a": 2, "bob": 5, "alice": 2}
    assert [(row.name, round(row.utilisation, 2)) for row in report.beds] == [("b", 1), ("a", 0.4)]
    assert not report.intervals
    one = await alice.leases.GetUsage(within=5 * HOUR, bed="A")
    assert (hours(one), [each.holder for each in one.intervals]) == ({"a": 2, "alice": 2}, ["alice"])


async def test_a_shared_bed_counts_once_and_a_user_adds_up_over_beds(alice, agent, for_bob, sql):
    await acquire(agent, "bed/a/lb", "bed/a/client", "bed/b/lb", duration=4 * HOUR)
    await acquire(alice, "lock/licence")
    await pass_time(sql, 2 * HOUR)
    await acquire(for_bob, "bed/a/psu", duration=4 * HOUR)
    await pass_time(sql, 5 * HOUR)
    report = await alice.leases.GetUsage(within=DAY)
    assert hours(report) == {"a": 6, "b": 4, "alice": 8, "bob": 4}
    assert counts(report, "leases") == {"a": 2, "b": 1, "alice": 1, "bob": 1}


async def test_time_follows_a_transfer_and_a_yield_and_a_wait_stays_with_its_waiter(hub, alice, bob, mia, agent, sql):
    for_mia = await hub.service(Service.ORCHESTRATOR, mia)
    first = await acquire(for_mia, "bed/a/lb")
    waiter = await queue_up(agent, "bed/a/lb", duration=8 * HOUR, timeout=2 * HOUR)
    await pass_time(sql, HOUR)
    await give_back(for_mia, first)
    lease = await waiter.granted()
    await pass_time(sql, 2 * HOUR)
    await alice.leases.TransferLease(lease_id=lease.lease_id, to_user="bob")
    await pass_time(sql, HOUR)
    maintainer = await queue_up(for_mia, "bed/a/lb", tenure=MAINTENANCE)
    await bob.leases.YieldLease(lease_id=lease.lease_id)
    work = await maintainer.granted()
    await pass_time(sql, HOUR / 2)
    await give_back(for_mia, work)
    await pass_time(sql, 2 * HOUR)
    report = await alice.leases.GetUsage(within=DAY)
    assert hours(report) == {"a": 6.5, "alice": 2, "bob": 3, "mia": 1.5}
    assert hours(report, "maintenance") == {"a": 0.5, "alice": 0, "bob": 0, "mia": 0.5}
    assert hours(report, "waited") == hours(report, "longest_wait") == {"a": 1, "alice": 1, "bob": 0, "mia": 0}
    assert counts(report, "waits") == {"a": 2, "alice": 1, "bob": 0, "mia": 1}
    assert counts(await alice.leases.GetUsage(within=5 * HOUR), "waits")["alice"] == 0, "it ended before the period"


async def test_a_grant_that_was_never_confirmed_does_not_count(alice, agent, for_bob, sql):
    held = await acquire(agent, "bed/a/lb")
    waiter = await queue_up(for_bob, "bed/a/lb")
    await give_back(agent, held)
    await waiter.task
    assert hours(await alice.leases.GetUsage(within=DAY)).keys() == {"a", "alice"}
    await pass_time(sql, HOUR)
    assert hours(await alice.leases.GetUsage(within=DAY)) == {"a": 0, "alice": 0}


@pytest.mark.parametrize("settings", [{"hide_holders": True}])
async def test_timeouts_are_counted_and_hidden_users_stay_hidden(hub, alice, bob, agent, for_bob, sql):
    await acquire(agent, "bed/a/lb", "lock/a")
    bed = AlternativeList(alternatives=[Alternative(label="A", groups=[some(1, "bed/a/lb")])])
    waiters = [await queue_up(for_bob, alternatives=bed), await queue_up(bob, "lock/a")]
    await pass_time(sql, HOUR)
    await alice.leases.ListLeases()
    for waiter in waiters:
        with pytest.raises(errors.LeaseUnavailable):
            await waiter.task
    assert counts(await hub.admin.leases.GetUsage(within=DAY), "timeouts") == {"a": 1, "alice": 0, "bob": 1}
    assert counts(await alice.leases.GetUsage(within=DAY), "timeouts") == {"a": 1, "alice": 0, "": 1}
    assert not (await alice.leases.GetUsage(within=DAY, bed="b")).users
    for_one_bed = await bob.leases.GetUsage(within=DAY, bed="a")
    assert hours(for_one_bed) == {"a": 1, "": 1, "bob": 0}
    assert "alice" not in str(for_one_bed)


async def test_pruned_time_is_left_out_of_the_period_and_is_not_idle(hub, alice, agent, sql):
    await acquire(agent, "bed/a/lb", duration=HOUR)
    await pass_time(sql, HOUR)
    await acquire(agent, "bed/a/lb", duration=6 * HOUR)
    await pass_time(sql, 10 * DAY)
    assert not (await alice.leases.GetUsage(within=30 * DAY)).is_pruned
    await hub.admin.leases.PruneHistory(older_than=7 * DAY)
    report = await alice.leases.GetUsage(within=30 * DAY)
    assert (report.is_pruned, hours(report)["a"]) == (True, 6)
    assert report.beds[0].utilisation == pytest.approx(6 / 240, rel=0.01)
    assert not (await alice.leases.GetUsage(within=9 * DAY)).is_pruned


@pytest.mark.new_database
async def test_a_report_takes_no_lock_and_reads_no_older_history(alice, agent, sql):
    for lease in await asyncio.gather(*(acquire(agent, f"bed/a/{n}") for n in range(150))):
        await give_back(agent, lease)
    await pass_time(sql, 8 * DAY)
    await give_back(agent, await acquire(agent, "bed/a/0"))
    await sql.execute("VACUUM leases.leases")
    async with changes_held_up(sql):
        assert counts(await alice.leases.GetUsage(within=7 * DAY), "leases") == {"a": 1, "alice": 1}
        before = await sql.fetchval(ROWS_READ)
        await sql.execute("SELECT leases.usage('7 days', now(), 'bed/', NULL)")
        assert await sql.fetchval(ROWS_READ) - before < 50


@pytest.mark.parametrize("period", [timedelta(), -HOUR, 3661 * DAY])
async def test_a_period_that_is_out_of_range_is_refused(alice, period):
    with pytest.raises(errors.InvalidArgument, match="3660 days"):
        await alice.leases.GetUsage(within=period)
