"""Failures, retries and cancellations between the steps of a run."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper_common.callers import Service
from bedkeeper_orchestrator.granting import Granting
from bedkeeper_orchestrator.workflows import WORKFLOWS
from tests.support.booking import book, many_beds, publish, search
from tests.support.leasing import any_of, changes_held_up, held_keys
from tests.support.waiting import eventually


async def endings(actor):
    return [event.lease.ending.cause for event in (await actor.leases.ListEvents()).events if event.lease.ending.cause]


async def through_another_replica(hub, actor):
    channel = await hub.connect(await hub.start(Service.ORCHESTRATOR))
    return replace(actor, channels=hub.channels | {Service.ORCHESTRATOR: channel})


@asynccontextmanager
async def first_try_paused(monkeypatch, step, call):
    """Runs `call` up to a step of Granting, and lets it go on when the block ends. Gives its task."""
    reached, go_on, original = asyncio.Event(), asyncio.Event(), getattr(Granting, step)

    async def pausing(*arguments, **options):
        if not reached.is_set():
            reached.set()
            await go_on.wait()
        return await original(*arguments, **options)

    monkeypatch.setattr(Granting, step, pausing)
    task = asyncio.create_task(call)
    await reached.wait()
    yield task
    go_on.set()


async def test_a_failure_to_store_the_run_gives_the_grant_back(alice, sql):
    await sql.execute("ALTER TABLE orchestrator.runs ADD CONSTRAINT refuses_every_run CHECK (false)")
    with pytest.raises(errors.Internal):
        await book(alice, "bed-a", addresses=2)
    assert await held_keys(alice) == []
    assert await endings(alice) == [leases.END_CAUSE_ABANDONED]


async def test_a_request_id_gives_the_first_run_and_belongs_to_its_caller(alice, bob):
    first, second = await asyncio.gather(*(book(alice, request_id="r") for _ in range(2)))
    assert first == second
    with pytest.raises(errors.RequestIdReused):
        await book(alice, "bed-d", request_id="r")
    assert (await book(bob, request_id="r")).lease.label != first.lease.label
    assert len((await alice.leases.ListLeases()).leases) == 2


@pytest.mark.parametrize("step", ["_acquire", "describe", "confirm"])
async def test_a_slow_first_try_never_frees_or_doubles_what_its_retry_confirmed(hub, alice, monkeypatch, step):
    elsewhere = await through_another_replica(hub, alice)
    async with first_try_paused(monkeypatch, step, book(alice, request_id="r")) as first_try:
        retried = await book(elsewhere, request_id="r")
    assert await first_try == retried
    assert (await alice.leases.ListLeases()).leases == [retried.lease]
    await alice.leases.CheckFence(lease_id=retried.lease.lease_id)


async def test_a_caller_that_cancels_during_the_grant_leaves_nothing_held(alice, sql):
    async with changes_held_up(sql) as until_waiting:
        call = asyncio.create_task(book(alice, "bed-a", request_id="r"))
        await until_waiting(1)
        call.cancel()
        await asyncio.wait([call])
        await alice.orchestrator.GetEndpoints()  # On the same connection, so the cancellation has arrived.
    assert await eventually(lambda: endings(alice)) == [leases.END_CAUSE_ABANDONED]
    assert await held_keys(alice) == []


async def test_a_caller_that_missed_its_answer_cancels_by_request_id(alice, bob):
    await book(alice, "bed-a", request_id="r")
    assert not (await bob.orchestrator.CancelRun(request_id="r")).HasField("lease")
    assert (await alice.orchestrator.CancelRun(request_id="r")).lease.ending.cause == leases.END_CAUSE_RELEASED
    assert await held_keys(alice) == []


def asking_for(monkeypatch, name, **want):
    workflow = WORKFLOWS[name]

    async def project(deps, run, caller):
        return replace(await workflow.project(deps, run, caller), lease_request=AcquireLeaseRequest(**want))

    monkeypatch.setitem(WORKFLOWS, name, replace(workflow, project=project))


@pytest.mark.parametrize("want", [{"keys": {"keys": ["lock/a"]}}, {"alternatives": any_of("bed/a/b", "lock/a")}])
async def test_a_projection_that_asks_for_an_undeclared_prefix_is_refused(alice, monkeypatch, want):
    asking_for(monkeypatch, "bed_booking", **want)
    with pytest.raises(errors.UndeclaredLease, match="lock/a"):
        await book(alice)
    assert not (await alice.leases.ListEvents()).events


async def test_a_projection_cannot_hide_an_undeclared_key_behind_a_digest(hub, alice, monkeypatch):
    await publish(hub, many_beds(100))
    agent = await hub.service(Service.ORCHESTRATOR, alice)
    digest = (await agent.leases.PutAlternatives(alternatives=any_of("lock/a"))).digest
    asking_for(monkeypatch, "bed_booking", alternatives_digest=digest)
    with pytest.raises(errors.UndeclaredLease):
        await book(alice)
    assert not (await alice.leases.ListEvents()).events


async def test_a_facts_only_projection_that_asks_for_a_lease_is_refused(alice, monkeypatch):
    asking_for(monkeypatch, "bed_search", keys={"keys": ["bed/bed-a/lb0"]})
    with pytest.raises(errors.UndeclaredLease, match="facts only"):
        await search(alice)
    assert not (await alice.leases.ListEvents()).events
