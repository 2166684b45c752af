"""A caller who is interrupted undoes its request, wherever that has got to."""

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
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
