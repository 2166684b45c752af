"""The runs by which dispatch gets a new lease for a job, in its owner's name."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT
from bedkeeper_common.callers import Caller, Service
from bedkeeper_orchestrator.run_ids import run_id_for
from tests.support.booking import bed, book, device, manifest_of, publish
from tests.support.leasing import acquire, held_keys
from tests.support.waiting import eventually

LEASE_FOR_JOB = {"bed_job": {"lease_for_job_id": "1", "acquire": {"booking": {"bed": "a"}, "wait": {}}}}


@pytest.fixture
async def dispatch(hub, alice):
    await publish(hub, manifest_of(bed("a", device("lb0"), executor="gateway")))
    return await hub.service(Service.DISPATCH, alice)


async def follow(actor, parameters=LEASE_FOR_JOB):
    stream = actor.orchestrator.FollowRun(start={"parameters": parameters, "request_id": "job 1"})
    return [each.answer async for each in stream][-1]


async def test_a_user_can_neither_spend_nor_cancel_the_request_of_dispatch(alice, dispatch):
    await book(alice, "a", request_id="job 1")
    waiting = asyncio.create_task(follow(dispatch))

    async def waiters():
        return (await alice.leases.ListWaiters()).waiters

    await eventually(waiters)
    run_id = str(run_id_for(Caller(User(name="alice"), Service.DISPATCH), "job 1"))
    for is_service_run in (False, True):
        await alice.leases.LeaveQueue(run_id=run_id, is_service_run=is_service_run)
    await alice.orchestrator.CancelRun(request_id="job 1")
    granted = await waiting
    assert (granted.run.run_id, granted.lease.holder, granted.lease.term) == (run_id, "alice", TERM_HEARTBEAT)
    assert (await follow(dispatch)).lease == granted.lease

    await dispatch.orchestrator.CancelRun(request_id="job 1")
    assert await held_keys(alice) == []


async def test_only_dispatch_starts_such_a_run_and_it_has_no_other_way_to_a_lease(alice, dispatch):
    with pytest.raises(errors.NotAvailableToYou):
        await follow(alice)
    with pytest.raises(errors.NotAvailableToYou):
        await follow(dispatch, {"bed_booking": {"acquire": {"booking": {"bed": "a"}}}})
    with pytest.raises(errors.NotAvailableToYou):
        await acquire(dispatch, "bed/a/lb0")
