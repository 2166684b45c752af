"""An open session pins its device, and whoever comes next waits until its agent has cut it."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1.lease_pb2 import END_CAUSE_PREEMPTED, LEASE_STATE_ACTIVE, LEASE_STATE_SUSPENDED, Tenure
from bedkeeper.api.leases.v1.lease_service_pb2 import LabHost
from bedkeeper_common.callers import Service
from bedkeeper_leases import service
from tests.support.leasing import HEARTBEAT, HOUR, MAINTENANCE, acquire, any_of, current, give_back, pass_time, queue_up
from tests.support.waiting import eventually

RACK = LabHost(name="rack-1")


@pytest.fixture
async def door(hub):
    return (await hub.service(Service.ORCHESTRATOR)).leases


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(service, "_LONGEST_CUT", service._CUT_POLL)


async def in_session(door, actor, key, pin_id="session", **fields):
    lease = await acquire(actor, key, **fields)
    await door.PinKeys(lease_id=lease.lease_id, holder=lease.holder, pin_id=pin_id, lab_host=RACK)
    return lease


async def test_a_transfer_asks_for_a_cut_and_moves_nothing_until_it_is_made(alice, bob, door, monkeypatch):
    lease = await in_session(door, alice, "lock/a")
    with monkeypatch.context() as patch:
        patch.setattr(service, "_LONGEST_CUT", service._CUT_POLL)
        with pytest.raises(errors.LeaseStateConflict, match="the agent rack-1 has not cut"):
            await alice.leases.TransferLease(lease_id=lease.lease_id, to_user="bob")
    assert (await current(alice, lease)).holder == "alice"
    await door.UnpinKeys(pin_id="session", lab_host=RACK)
    await door.PinKeys(lease_id=lease.lease_id, holder="alice", pin_id="again", lab_host=RACK)

    async def is_asked():
        return (await door.ReadKeys(keys=["lock/a"])).keys[0].pins[0].must_end

    with pytest.raises(errors.NotFound):
        await alice.leases.TransferLease(lease_id=lease.lease_id, to_user="nobody")
    assert not await is_asked()
    moving = asyncio.create_task(alice.leases.TransferLease(lease_id=lease.lease_id, to_user="bob"))
    await eventually(is_asked, "the request to cut")
    await door.UnpinKeys(pin_id="again", lab_host=RACK)
    assert (await moving).lease.holder == "bob"


async def test_a_request_that_does_not_queue_sits_out_a_cut_even_if_another_bed_promises_a_time(
    alice, bob, door, monkeypatch
):
    await acquire(alice, "lock/booked")
    await give_back(alice, await in_session(door, alice, "lock/a"))

    async def cut_instead_of_pausing(_):
        await door.UnpinKeys(pin_id="session", lab_host=RACK)

    monkeypatch.setattr(service, "sleep", cut_instead_of_pausing)
    assert (await acquire(bob, alternatives=any_of("lock/booked", "lock/a"))).keys == ["lock/a"]


async def test_an_override_waits_too_until_an_admin_clears_a_dead_agents_pin(hub, alice, bob, door, impatient):
    await give_back(alice, await in_session(door, alice, "lock/a"))
    override = Tenure(purpose="PURPOSE_MAINTENANCE", override_reason="smoke")
    for actor, tenure in ((bob, None), (hub.admin, override)):
        with pytest.raises(errors.LeaseUnavailable, match="pinned by the agent rack-1"):
            await acquire(actor, "lock/a", tenure=tenure)
    with pytest.raises(errors.NotAvailableToYou):
        await door.UnpinKeys(pin_id="session", lab_host=LabHost(name="rack-2"))
    waiter = await queue_up(hub.admin, "lock/a", tenure=override)
    await hub.admin.leases.ThawKeys(keys=["lock/a"], reason="the host is dead", force=True)
    await waiter.granted()


async def test_a_session_does_not_forbid_a_preemption_and_a_resume_waits_for_it(alice, mia, door, sql):
    yielding = await in_session(door, alice, "lock/a")
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE, request_id="m")
    await alice.leases.YieldLease(lease_id=yielding.lease_id)
    await mia.leases.LeaveQueue(request_id="m")
    with pytest.raises(errors.LeaseUnavailable):
        await maintenance.granted()
    assert (await current(alice, yielding)).state == LEASE_STATE_SUSPENDED
    await door.UnpinKeys(pin_id="session", lab_host=RACK)
    assert (await current(alice, yielding)).state == LEASE_STATE_ACTIVE

    running = await in_session(door, alice, "lock/b", "other", tenure=HEARTBEAT)
    await queue_up(mia, "lock/b", tenure=MAINTENANCE, timeout=2 * HOUR)
    await pass_time(sql, HOUR / 2)
    assert (await current(alice, running)).ending.cause == END_CAUSE_PREEMPTED


async def test_sessions_neither_block_nor_disturb_a_job_under_the_same_booking(alice, door, dispatch):
    lease = await in_session(door, alice, "lock/a")
    await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="job")
    await door.UnpinKeys(pin_id="session", lab_host=RACK)
    await door.PinKeys(lease_id=lease.lease_id, holder="alice", pin_id="later", lab_host=RACK)
    await door.UnpinKeys(pin_id="later", lab_host=RACK)
    checked = await dispatch.leases.CheckPin(pin_id="job")
    assert checked.is_known
    assert not checked.HasField("disturbance")
