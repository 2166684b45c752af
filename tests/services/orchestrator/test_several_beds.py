"""Several beds in one lease, equal beds that take turns, and waiters that see new beds."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE
from bedkeeper.contract.lease_words import labels_of
from bedkeeper.resources.options import beds_wanted
from bedkeeper_common.callers import Service
from bedkeeper_orchestrator import shortlists
from tests.support.booking import LB, bed, book, booking_need, change, device, manifest_of, many_beds, publish, release
from tests.support.waiting import eventually


def on_one_wire(name, number, *more):
    lb = device("lb0", build="R1", ipv4=[f"192.0.2.{100 + number}/24"])
    return bed(name, lb, device("c0", "client", ipv4=[f"192.0.2.{200 + number}/24"]), *more)


def each_bed(booking):
    return {
        each.bed: ([one.name for one in each.devices], [one.address for one in each.addresses])
        for each in (booking, *booking.other_beds)
    }


async def wait_for(actor, sql, waiters, **wanted):
    acquire = {"booking": booking_need(**wanted), "wait": {"timeout": {"seconds": 600}}}
    waiting = asyncio.create_task(change(actor, acquire=acquire))
    await eventually(lambda: sql.fetchval("SELECT count(*) = $1 FROM leases.waiters WHERE in_line", waiters))
    return waiting


async def use(actor, **wanted):
    return (await release(actor, await book(actor, **wanted))).lease.label


async def test_one_lease_takes_several_beds_all_or_none_and_is_right_for_each(hub, alice, bob):
    beds = [on_one_wire(name, number) for number, name in enumerate("abc")]
    await publish(hub, manifest_of(*beds))
    booked = await book(alice, "C", other_beds=["a"], addresses=1)
    assert each_bed(booked.run.result.booking) == {
        "c": (["lb0", "c0"], ["192.0.2.1"]),
        "a": (["lb0", "c0"], ["192.0.2.2"]),
    }
    for wanted in ({"bed_count": 2}, {"name": "b", "other_beds": ["a"]}):
        with pytest.raises(errors.LeaseUnavailable):
            await book(bob, **wanted)
    rows = (await bob.orchestrator.ListBeds()).beds
    assert {row.bed: list(row.holders) for row in rows} == {"a": ["alice"], "b": [], "c": ["alice"]}

    await publish(hub, manifest_of(on_one_wire("a", 0, device("s0", "server")), *beds[1:]))
    assert each_bed((await alice.orchestrator.RecheckRun(run_id=booked.run.run_id)).booking) == {
        "c": (["lb0", "c0"], ["192.0.2.1"]),
        "a": (["lb0", "c0", "s0"], ["192.0.2.2"]),
    }
    assert (await alice.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical
    await release(alice, booked)
    assert [row.name for row in (await alice.leases.GetUsage(within={"seconds": 600})).beds] == ["a", "c"]

    # The fewest spare devices still come before the longest idle.
    assert labels_of((await book(bob, bed_count=2, need=LB)).lease) == ["b", "c"]
    for error, words, wanted in (
        (errors.NoMatchingBed, "4 beds are asked for, and only a, b, c", {"bed_count": 4}),
        (errors.NoMatchingBed, "b has", {"name": "a", "other_beds": ["b"], "need": {"server": 1}}),
        (errors.InvalidArgument, "a is named twice", {"name": "a", "other_beds": ["A"]}),
        (errors.InvalidArgument, "not both", {"name": "a", "bed_count": 2}),
        (errors.NotFound, "'z'", {"name": "a", "other_beds": ["z"]}),
        (errors.LimitExceeded, "at most 32 beds", {"bed_count": 33}),
    ):
        with pytest.raises(error, match=words):
            await book(alice, **wanted)


async def test_crossing_waiters_are_served_in_turn_and_a_waiter_sees_a_new_bed(hub, alice, bob, sql):
    await publish(hub, manifest_of(bed("a"), bed("b")))
    held = [await book(hub.admin, name) for name in "ab"]
    first = await wait_for(alice, sql, 1, name="a", other_beds=["b"])
    second = await wait_for(bob, sql, 2, name="b", other_beds=["a"])
    third = await wait_for(alice, sql, 3, bed_count=2)
    await release(hub.admin, held[0])
    with pytest.raises(errors.LeaseUnavailable):
        await book(hub.admin)
    await release(hub.admin, held[1])
    assert labels_of((await first).lease) == ["a", "b"]
    await release(alice, await first)
    assert labels_of((await second).lease) == ["b", "a"]

    await publish(hub, manifest_of(*map(bed, "abcd")))
    booked = await asyncio.wait_for(third, 60)
    assert labels_of(booked.lease) == ["c", "d"]
    assert (await alice.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical

    await release(alice, booked)
    acquire = {"booking": booking_need("d", other_beds=["c"]), "tenure": {"purpose": PURPOSE_MAINTENANCE}}
    assert labels_of((await change(hub.admin, acquire=acquire)).lease) == ["d", "c"]


def test_a_count_of_no_beds_is_refused_with_the_true_limit():
    with pytest.raises(errors.InvalidArgument, match=r"from 1 to 32\."):
        beds_wanted(None, 0)


async def test_a_waiter_that_names_a_dropped_bed_is_told_before_its_turn(hub, alice, bob, sql):
    await publish(hub, manifest_of(*map(bed, "abc")))
    held = await book(hub.admin, "b")
    hopeless = await wait_for(alice, sql, 1, name="a", other_beds=["b", "c"])
    behind, untouched = await wait_for(bob, sql, 2, name="a"), await wait_for(bob, sql, 3, name="b")
    await publish(hub, manifest_of(*map(bed, "ab")))
    with pytest.raises(errors.ManifestChanged, match=r"during the wait\. .*\bc\b"):
        await asyncio.wait_for(hopeless, 30)
    assert (await asyncio.wait_for(behind, 60)).lease.label == "a"
    await release(hub.admin, held)
    assert (await asyncio.wait_for(untouched, 60)).lease.label == "b"


async def test_a_waiter_that_a_publish_leaves_too_few_beds_is_told_and_keeps_nobody_out(hub, alice, bob, sql):
    wifi = {"labels": {"wifi": "yes"}}
    await publish(hub, manifest_of(bed("a"), bed("b"), bed("c", **wifi)))
    await book(hub.admin, "b")
    hopeless = await wait_for(alice, sql, 1, bed_count=2, where=["!wifi"])
    behind = await wait_for(bob, sql, 2, name="a")
    await publish(hub, manifest_of(bed("a"), bed("b", **wifi), bed("c", **wifi)))
    with pytest.raises(errors.ManifestChanged, match="only a could meet"):
        await asyncio.wait_for(hopeless, 30)
    assert (await asyncio.wait_for(behind, 60)).lease.label == "a"


async def test_equal_beds_take_turns_and_a_better_bed_still_goes_first(hub, alice):
    equal = [bed(name, device("lb0", build="R1")) for name in "abc"]
    await publish(hub, manifest_of(*equal, bed("big", device("lb0", build="R1"), device("c0", "client")), bed("blank")))
    wanted = {"need": LB, "build": "R1", "allow_no_record": True}
    assert [await use(alice, **wanted) for _ in range(6)] == list("abcabc")
    await use(alice, name="a")
    booked = await book(alice, **wanted)
    assert booked.lease.label == "b"
    assert (await alice.orchestrator.ReplayRun(run_id=booked.run.run_id)).identical


@pytest.mark.parametrize(("count", "longest_tie"), [(200, 512), (60, 4)])
async def test_more_equal_beds_than_a_shortlist_holds_are_all_used_in_turn(hub, alice, monkeypatch, count, longest_tie):
    monkeypatch.setattr(shortlists, "_TIE_OF_A_NEW_NEED", longest_tie)
    await publish(hub, many_beds(count))
    assert [await use(alice) for _ in range(count + 1)] == [f"bed-{number:05}" for number in (*range(count), 0)]


async def test_a_job_that_only_checks_a_bed_leaves_it_idle(hub, alice):
    await publish(hub, manifest_of(bed("a", executor="gateway-a"), bed("b", executor="gateway-b")))
    dispatch = await hub.service(Service.DISPATCH, alice)
    for workflow, idle_longest in (("bed_observe", "a"), ("bed_job", "b")):
        await use(alice, name="b")
        job = {workflow: {"lease_for_job_id": "1", "acquire": {"booking": {"bed": "a"}}}}
        *_, last = [each async for each in dispatch.orchestrator.FollowRun(start={"parameters": job})]
        await alice.leases.ReleaseLease(lease_id=last.answer.lease.lease_id)
        assert await use(alice) == idle_longest
