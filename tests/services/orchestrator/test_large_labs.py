"""What a booking and a listing send between services does not grow with the lab."""

import pytest

from bedkeeper import errors
from bedkeeper.contract import keys
from bedkeeper_inventory import ranking
from bedkeeper_orchestrator import shortlists
from tests.support.booking import book, many_beds, publish, release


async def test_a_new_need_stores_only_its_best_beds(hub, alice, sql):
    await publish(hub, many_beds(300))
    booked = await book(alice, build="R1")
    assert booked.lease.label == "bed-00000"
    assert await sql.fetchval("SELECT count(*) FROM leases.alternatives") == 48
    assert (await alice.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical


async def test_the_bed_and_the_refusal_are_those_of_the_whole_list(hub, alice, bob, monkeypatch):
    monkeypatch.setattr(shortlists, "_FIRST_LENGTH", 1)
    await publish(hub, many_beds(10))
    booked = [await book(alice, duration={"seconds": 3600 - 60 * number}) for number in range(10)]
    assert [each.lease.label for each in booked] == [f"bed-{number:05}" for number in range(10)]
    assert [each.run.context.most_alternatives for each in booked] == [1, *[8] * 7, 0, 0]
    for each in (booked[0], booked[1], booked[9]):
        assert (await alice.orchestrator.ReplayRun(run_id=each.run.run_id)).identical
    with pytest.raises(errors.LeaseUnavailable, match="bed-00009"):
        await book(bob, build="R1")
    await release(alice, booked[4])
    assert (await book(bob, build="R1")).lease.label == "bed-00004"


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
        read.append(sorted({keys.bed_of(key) for key in view}))
        return view

    monkeypatch.setattr(ranking, "lease_view", noting)
    first = await alice.orchestrator.ListBeds(page_size=2)
    second = await alice.orchestrator.ListBeds(page_size=2, page_token=first.next_page_token)
    assert read == [["bed-00000", "bed-00001"], ["bed-00002", "bed-00003"]]
    assert [row.holders for row in (*first.beds, *second.beds)] == [["alice"]] * 4
