"""What a booking and a listing send between services does not grow with the lab."""

import asyncio
from uuid import uuid4

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, TERM_HEARTBEAT
from bedkeeper.api.leases.v1.lease_service_pb2 import KEY_DETAIL_GROUPED, KEY_DETAIL_NAMES
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.contract import keys
from bedkeeper_common.database import connect
from bedkeeper_common.digests import without
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_inventory import ranking
from bedkeeper_orchestrator import shortlists
from bedkeeper_orchestrator.store import RunRow, Store
from tests.support.booking import (
    LB,
    bed,
    book,
    booking_need,
    change,
    device,
    manifest_of,
    many_beds,
    publish,
    release,
    search,
)
from tests.support.waiting import eventually


def unequal_beds(count):
    """Each has one spare device more than the last, so that none ties."""
    spare = [device(f"c{number}", "client") for number in range(count)]
    return manifest_of(*(bed(f"bed-{n:05}", device("lb0", build="R1"), *spare[:n]) for n in range(count)))


async def test_a_new_need_stores_only_its_best_beds(hub, alice, sql):
    await publish(hub, many_beds(600))
    booked = await book(alice, build="R1")
    assert booked.lease.label == "bed-00000"
    assert await sql.fetchval("SELECT count(*) FROM leases.alternatives") == 48
    assert (await alice.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical


async def test_the_bed_and_the_refusal_are_those_of_the_whole_list(hub, alice, bob, monkeypatch):
    monkeypatch.setattr(shortlists, "_FIRST_LENGTH", 1)
    await publish(hub, unequal_beds(10))
    booked = [await book(alice, need=LB, duration={"seconds": 3600 - 60 * number}) for number in range(10)]
    assert [each.lease.label for each in booked] == [f"bed-{number:05}" for number in range(10)]
    assert [each.run.context.most_alternatives for each in booked] == [1, *[8] * 7, 0, 0]
    for each in (booked[0], booked[1], booked[9]):
        assert (await alice.orchestrator.ReplayRun(run_id=each.run.run_id)).identical
    with pytest.raises(errors.LeaseUnavailable, match="bed-00009"):
        await book(bob, need=LB, build="R1")
    await release(alice, booked[4])
    assert (await book(bob, need=LB, build="R1")).lease.label == "bed-00004"


async def test_a_booking_and_its_release_are_stored_in_under_700_bytes_and_read_back_whole(hub, alice, sql):
    await publish(hub, many_beds(100))
    booked = await book(alice, build="R1", request_id="r")
    for run in (booked.run, (await release(alice, booked)).run):
        assert (await alice.orchestrator.GetRun(run_id=run.run_id)).run == run
    assert await sql.fetchval("SELECT sum(length(record) + length(digest)) FROM orchestrator.runs") < 700


async def test_a_page_of_beds_reads_the_states_of_its_own_beds_only(hub, alice, monkeypatch):
    await publish(hub, many_beds(12))
    for _ in range(9):
        await book(alice)
    read, lease_view = [], ranking.lease_view

    def noting(*arguments):
        view = lease_view(*arguments)
        if view:
            read.append(sorted({keys.bed_of(key) for key in view}))
        return view

    monkeypatch.setattr(ranking, "lease_view", noting)
    first = await alice.orchestrator.ListBeds(page_size=2)
    second = await alice.orchestrator.ListBeds(page_size=2, page_token=first.next_page_token)
    assert read == [["bed-00000", "bed-00001"], ["bed-00002", "bed-00003"]]
    assert [row.holders for row in (*first.beds, *second.beds)] == [["alice"]] * 4


async def test_the_names_of_beds_are_listed_with_no_state(hub, alice):
    await publish(hub, many_beds(3))
    await book(alice)
    first = await alice.orchestrator.ListBeds(page_size=2, only_names=True)
    second = await alice.orchestrator.ListBeds(page_size=2, only_names=True, page_token=first.next_page_token)
    rows = [*first.beds, *second.beds]
    assert [(row.bed, len(row.ListFields())) for row in rows] == [(f"bed-0000{number}", 1) for number in range(3)]
    with pytest.raises(errors.InvalidArgument, match="only_names"):
        await alice.orchestrator.ListBeds(only_names=True, filter={"holder": "alice"})


async def test_a_request_that_may_wait_sends_the_whole_list_only_to_wait_for_it(hub, alice, bob, sql, monkeypatch):
    monkeypatch.setattr(shortlists, "_FIRST_LENGTH", 2)
    await publish(hub, unequal_beds(4))
    acquire = {"booking": booking_need(need=LB, build="R1"), "wait": {"timeout": {"seconds": 600}}}
    booked = [await change(alice, acquire=acquire)]
    assert await sql.fetchval("SELECT count(*) FROM leases.alternatives") == 2
    booked += [await book(alice) for _ in range(3)]
    waiting = asyncio.create_task(change(bob, acquire=acquire))
    await eventually(lambda: sql.fetchval("SELECT count(*) FROM leases.waiters"))
    await release(alice, booked[3])
    assert (await waiting).lease.label == "bed-00003"


async def test_grouped_keys_have_the_states_that_they_have_alone(hub, alice, bob):
    await publish(hub, many_beds(5))
    for actor in (alice, bob, alice):
        await book(actor)
    await change(hub.admin, acquire={"booking": booking_need("bed-00003"), "tenure": {"purpose": PURPOSE_MAINTENANCE}})
    await change(bob, acquire={"booking": booking_need(), "tenure": {"term": TERM_HEARTBEAT}, "note": "nightly"})
    await hub.admin.leases.FreezeKeys(keys=["bed/bed-00001/c0"], reason="smoke")

    async def states(**fields):
        found, token = [], ""
        while True:
            page = await alice.leases.ListKeys(page_token=token, **fields)
            found += page.keys
            if not (token := page.next_page_token):
                return found

    alone = {state.key: without(state, "key") for state in await states()}
    assert len(await states(detail=KEY_DETAIL_GROUPED)) == 6
    for size in (3, 10):
        grouped, named = [await states(detail=each, page_size=size) for each in (KEY_DETAIL_GROUPED, KEY_DETAIL_NAMES)]
        assert {key: without(s, "key", "same_keys") for s in grouped for key in (s.key, *s.same_keys)} == alone
        assert [key for state in named for key in (state.key, *state.same_keys)] == list(alone)
    run = await search(alice)
    assert [state.key for state in run.context.key_states] == list(alone)
    assert (await alice.orchestrator.ReplayRun(run_id=run.run_id)).identical
    assert [each.label for each in (await alice.leases.ListLeases(labels=["BED-00002"])).leases] == ["bed-00002"]


async def test_runs_that_are_stored_at_once_share_a_commit_and_the_first_with_an_id_wins(migrated_url):
    ids = [uuid4() for _ in range(5)]
    async with connect(DatabaseSettings(database_url=migrated_url), "orchestrator") as database:
        store = Store(database, 1)
        rows = [RunRow(Run(run_id=str(each), owner=f"user{n}"), "", "digest") for n, each in enumerate(ids * 2)]
        assert await asyncio.gather(*map(store.insert, rows)) == [True] * 5 + [False] * 5
        *found, missing = await asyncio.gather(*map(store.find, [*ids, uuid4()]))
        assert ([each.run for each in found], missing) == ([row.run for row in rows[:5]], None)
        async with database.reading() as connection:
            assert await connection.fetchval("SELECT count(DISTINCT xmin::text) FROM orchestrator.runs") == 1


async def test_a_waiter_that_repeats_its_request_keeps_its_place_though_it_begins_with_a_shortlist(
    hub, alice, bob, sql, monkeypatch
):
    await publish(hub, unequal_beds(2))
    booked = [await book(hub.admin) for _ in range(2)]

    def wait(actor):
        return asyncio.create_task(
            change(
                actor, acquire={"booking": booking_need(need=LB), "wait": {"timeout": {"seconds": 600}}}, request_id="r"
            )
        )

    async def until(condition):
        await eventually(lambda: sql.fetchval(f"SELECT {condition} FROM leases.waiters"))

    first_try = wait(alice)
    await until("count(*) = 1")
    behind = wait(bob)
    await until("count(*) = 2")
    first_try.cancel()
    await until("count(absent_at) = 1 OR NOT bool_and(in_line)")
    monkeypatch.setattr(shortlists, "_FIRST_LENGTH", 1)
    again = wait(alice)
    await until("count(*) = 2 AND count(absent_at) = 0 AND bool_and(in_line)")
    await release(hub.admin, booked[1])
    assert (await again).lease.label == "bed-00001"
    await release(hub.admin, booked[0])
    assert (await behind).lease.label == "bed-00000"
