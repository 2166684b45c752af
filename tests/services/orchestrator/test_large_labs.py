"""What a booking and a listing send between services does not grow with the lab."""

import pytest

from bedkeeper import errors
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
