"""A caller who is interrupted undoes its request, wherever that has got to."""

from uuid import uuid4

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_ABANDONED
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper_common.callers import Service
from tests.support.leasing import acquire, give_back, held_keys, queue_up

REQUEST = AcquireLeaseRequest(keys={"keys": ["lock/a"]}, request_id="mine")


@pytest.mark.parametrize("has_arrived", [True, False])
async def test_an_undone_request_holds_nothing_even_if_it_arrives_later(alice, has_arrived):
    if has_arrived:
        await alice.leases.AcquireLease(REQUEST)
    for _ in range(2):
        await alice.leases.LeaveQueue(undo=REQUEST)
        with pytest.raises(errors.LeaseUnavailable, match="another call of yours"):
            await alice.leases.AcquireLease(REQUEST)
    assert await held_keys(alice) == []


async def test_a_wait_is_undone_even_after_its_grant_was_confirmed(alice, bob):
    first = await acquire(bob, "lock/a")
    waiter = await queue_up(alice, "lock/a")
    await give_back(bob, first)
    await alice.leases.ConfirmLease(lease_id=(await waiter.granted()).lease_id)
    await alice.leases.LeaveQueue(undo=waiter.request)
    assert await held_keys(alice) == []


async def test_an_undo_ends_no_other_requests_lease_nor_one_that_was_passed_on(alice, bob):
    held = (await alice.leases.AcquireLease(REQUEST)).lease
    await bob.leases.LeaveQueue(undo=REQUEST)
    await alice.leases.LeaveQueue(undo=AcquireLeaseRequest(keys={"keys": ["lock/b"]}, request_id="mine"))
    await alice.leases.TransferLease(lease_id=held.lease_id, to_user="bob")
    await alice.leases.LeaveQueue(undo=REQUEST)
    assert await held_keys(alice) == ["lock/a"]


async def test_a_run_that_leaves_gives_back_a_grant_for_which_it_never_had_to_wait(hub, alice, bob):
    orchestrator, run_id = await hub.service(Service.ORCHESTRATOR, alice), str(uuid4())
    [granted] = [
        each async for each in orchestrator.leases.WaitForLease(acquire={"keys": REQUEST.keys, "run_id": run_id})
    ]
    for other in (alice, await hub.service(Service.ORCHESTRATOR, bob)):
        await other.leases.LeaveQueue(run_id=run_id)
    assert await held_keys(alice) == ["lock/a"]
    await orchestrator.leases.LeaveQueue(run_id=run_id)
    assert (await alice.leases.GetLease(lease_id=granted.lease.lease_id)).lease.ending.cause == END_CAUSE_ABANDONED
