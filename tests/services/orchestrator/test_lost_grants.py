"""A failure of the hub just as a wait is granted costs its user neither the wait nor the place."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_LAPSED
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_GRANTED
from bedkeeper_orchestrator.granting import Granting
from tests.services.orchestrator.test_detached_waits import ended, leave_waiting, queue_of
from tests.services.orchestrator.test_sequence import endings
from tests.support.booking import book, booking_need, change, release
from tests.support.leasing import HOUR, SECOND, held_keys, pass_time
from tests.support.waiting import eventually


def wait_for_bed(actor):
    return change(actor, acquire=Acquire(booking=booking_need("bed-a"), wait={"timeout": HOUR}), request_id="r")


def before_the_first_confirmation(monkeypatch, trouble):
    confirm = Granting.confirm

    async def troubled(self, lease_id, caller):
        monkeypatch.setattr(Granting, "confirm", confirm)
        await trouble(self, lease_id, caller)
        return await confirm(self, lease_id, caller)

    monkeypatch.setattr(Granting, "confirm", troubled)


async def until_queue_is(hub, *users):
    async def is_so():
        return await queue_of(hub) == list(users)

    await eventually(is_so, f"the queue {users}")


@pytest.mark.parametrize("is_detached", [False, True])
@pytest.mark.parametrize("loss", ["lapses", "is abandoned by another try"])
async def test_a_waiter_whose_grant_is_lost_is_next(hub, alice, bob, sql, monkeypatch, is_detached, loss):
    async def lose(granting, lease_id, caller):
        if loss == "lapses":
            return await pass_time(sql, 30 * SECOND)
        granted = asyncio.create_task(granting._deps.lease(lease_id, caller))
        return await granting._abandon(granted, caller)

    in_the_way = await book(alice, "bed-a")
    waiting = await leave_waiting(bob) if is_detached else asyncio.create_task(wait_for_bed(bob))
    await until_queue_is(hub, "bob")
    second, _third = await leave_waiting(alice), await leave_waiting(alice)
    before_the_first_confirmation(monkeypatch, lose)
    await release(alice, in_the_way)
    second = await ended(alice, second)
    await until_queue_is(hub, "bob", "alice")
    await alice.leases.ReleaseLease(lease_id=second.lease_id)
    if is_detached:
        granted = await ended(bob, waiting)
        assert granted.state == WAIT_STATE_GRANTED
        run_id, lease_id = granted.wait_id, granted.lease_id
    else:
        run_id, lease_id = (await waiting).run.run_id, (await waiting).lease.lease_id
    await bob.leases.CheckFence(lease_id=lease_id)
    assert (await bob.orchestrator.GetRun(run_id=run_id)).run.lease.lease_id == lease_id


@pytest.mark.parametrize("has_lapsed", [False, True])
async def test_a_late_try_does_not_start_a_cancelled_wait_over(alice, sql, monkeypatch, has_lapsed):
    async def crash(*_):
        raise errors.OutcomeUnknown("The hub has died.")

    before_the_first_confirmation(monkeypatch, crash)
    with pytest.raises(errors.OutcomeUnknown):
        await wait_for_bed(alice)
    if has_lapsed:
        await pass_time(sql, 60 * SECOND)
    await alice.orchestrator.CancelRun(request_id="r")
    with pytest.raises(errors.RequestIdReused if has_lapsed else errors.LeaseExpired, match="cancelled"):
        await wait_for_bed(alice)
    assert (await endings(alice) == [END_CAUSE_LAPSED], await held_keys(alice)) == (has_lapsed, [])
