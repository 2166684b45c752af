from datetime import timedelta

import pytest

from bedkeeper import errors
from tests.support.leasing import HOUR, acquire, events_of, held_keys, pass_time, token_of


@pytest.fixture
async def busy_day(hub, alice, bob, agent, sql):
    await acquire(alice, "lock/expired", duration=HOUR)
    await acquire(agent, "bed/a/lapsed", run_id="lapsed")
    await pass_time(sql, HOUR)
    await alice.leases.ReleaseLease(lease_id=(await acquire(alice, "lock/a", "lock/b")).lease_id)
    await hub.admin.leases.ForceReleaseLease(lease_id=(await acquire(bob, "lock/b")).lease_id, reason="smoke")
    kept = await acquire(agent, "lock/a", "bed/a/lb", run_id="kept")
    await agent.leases.ConfirmLease(lease_id=kept.lease_id)
    await alice.leases.ExtendLease(lease_id=kept.lease_id, duration=HOUR)
    await alice.leases.TransferLease(lease_id=kept.lease_id, to_user="bob")


async def tables(sql):
    return [await sql.fetch(f"SELECT * FROM leases.{table} ORDER BY 1") for table in ("leases", "keys")]


@pytest.mark.usefixtures("busy_day")
async def test_the_tables_rebuilt_from_the_events_equal_the_live_ones(hub, sql):
    live = await tables(sql)
    assert not (await hub.admin.leases.AuditLeases()).ListFields()
    await sql.execute("DELETE FROM leases.keys; DELETE FROM leases.leases")
    found = await hub.admin.leases.AuditLeases(rebuild=True)
    assert (len(found.differing_lease_ids), len(found.differing_keys)) == (5, 5)
    assert await tables(sql) == live


@pytest.mark.usefixtures("busy_day", "damages_the_tables")
async def test_an_audit_names_a_tampered_row_and_changes_nothing(hub, sql):
    await sql.execute("UPDATE leases.keys SET token = 1 WHERE key = 'lock/b'")
    assert (await hub.admin.leases.AuditLeases()).differing_keys == ["lock/b"]
    assert await token_of(sql, "lock/b") == 1


@pytest.mark.usefixtures("busy_day")
async def test_pruning_keeps_what_an_audit_needs(hub, alice, sql):
    with pytest.raises(errors.InvalidArgument, match="7 days"):
        await hub.admin.leases.PruneHistory(older_than=timedelta(days=6))
    await pass_time(sql, timedelta(days=8))
    await hub.admin.leases.PruneHistory(older_than=timedelta(days=7))
    kept = {event.sequence for event in await events_of(alice)}
    assert set(range(1, 13)) - kept == {5, 6}, "the one lease that is the last word on none of its keys"
    assert not (await hub.admin.leases.AuditLeases()).ListFields()
    await acquire(alice, "lock/b")
    assert await token_of(sql, "lock/b") == 4


@pytest.mark.usefixtures("busy_day")
async def test_history_is_queried_by_key_prefix_user_and_time(alice):
    async def sequences(**filters):
        return [event.sequence for event in (await alice.leases.ListEvents(**filters)).events]

    assert await sequences() == list(range(12, 0, -1))
    assert await sequences(key="lock/b") == [8, 7, 6, 5]
    assert await sequences(key_prefix="bed/") == [12, 11, 10, 9, 3, 2]
    assert await sequences(user="Bob") == [12, 8, 7]
    assert await sequences(within=timedelta(minutes=30)) == list(range(12, 2, -1))


async def test_lists_page_without_gaps(alice):
    keys = [f"lock/{letter}" for letter in "abcde"]
    for key in keys:
        await acquire(alice, key)

    async def pages(rpc, field):
        rows, token = [], ""
        while True:
            page = await rpc(page_size=2, page_token=token)
            rows += getattr(page, field)
            if not (token := page.next_page_token):
                return rows

    assert [lease.keys[0] for lease in await pages(alice.leases.ListLeases, "leases")] == keys
    assert [state.key for state in await pages(alice.leases.ListKeys, "keys")] == keys
    assert [event.keys[0] for event in await pages(alice.leases.ListEvents, "events")] == keys[::-1]
    token = (await alice.leases.ListLeases(page_size=2)).next_page_token
    with pytest.raises(errors.InvalidArgument, match="another list or filter"):
        await alice.leases.ListLeases(mine=True, page_token=token)


async def test_a_prefix_is_text_and_not_a_pattern(alice):
    await acquire(alice, "lock/a%b", "lock/axb", "lock/a%路")
    assert [state.key for state in (await alice.leases.ListKeys(prefixes=["lock/a%"])).keys] == [
        "lock/a%b",
        "lock/a%路",
    ]


@pytest.mark.parametrize("settings", [{"hide_holders": True}])
async def test_a_lab_can_hide_who_holds_a_key(hub, alice, bob):
    lease = await acquire(alice, "lock/a", note="for alice", station="alice's desk")
    with pytest.raises(errors.LeaseUnavailable) as refusal:
        await acquire(bob, "lock/a")
    seen = [
        refusal.value.message,
        refusal.value.metadata,
        await bob.leases.GetLease(lease_id=lease.lease_id),
        await bob.leases.ListKeys(),
        await bob.leases.ListEvents(),
        await bob.leases.ListLeases(),
    ]
    assert "alice" not in str(seen)
    assert not (await bob.leases.ListLeases(holder="alice")).leases
    assert await held_keys(bob) == ["lock/a"]
    assert (await hub.admin.leases.ListLeases()).leases[0].holder == "alice"
