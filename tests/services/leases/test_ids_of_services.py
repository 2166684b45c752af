"""A user can read or guess the ids that a service will use in their name, and cannot spend them."""

import pytest

from bedkeeper import errors
from bedkeeper_common.callers import Service
from tests.support.leasing import HOUR, acquire, give_back, held_keys, pass_time, queue_up


async def test_a_user_cannot_spend_the_id_of_a_services_freeze(hub, alice):
    await acquire(alice, "lock/a", request_id="the freeze")
    freezer = await hub.service(Service.DISPATCH, alice)
    first, again = [
        await freezer.leases.FreezeKeys(keys=["dev/a"], reason="unknown", request_id="the freeze") for _ in range(2)
    ]
    assert first.freeze_id == again.freeze_id
    assert await held_keys(hub.admin) == ["dev/a", "lock/a"]


async def test_one_id_is_another_request_for_each_user_and_service(hub, alice, bob, agent):
    askers = [alice, agent, await hub.service(Service.ORCHESTRATOR, bob)]
    leases = [await acquire(asker, f"lock/{n}", request_id="r") for n, asker in enumerate(askers)]
    assert [lease.holder for lease in leases] == ["alice", "alice", "bob"]
    assert [await acquire(asker, f"lock/{n}", request_id="r") for n, asker in enumerate(askers)] == leases
    with pytest.raises(errors.RequestIdReused):
        await acquire(agent, "lock/other", request_id="r")


async def test_a_user_cannot_take_or_end_the_wait_of_a_service(alice, bob, agent):
    held = await acquire(bob, "lock/a", "lock/b")
    own = await queue_up(alice, "lock/b", request_id="job 1")
    jobs = await queue_up(agent, "lock/a", request_id="job 1")
    await own.leave()
    await alice.leases.LeaveQueue(request_id="job 1")
    await give_back(bob, held)
    lease = await jobs.granted()
    assert await acquire(agent, "lock/a", request_id="job 1") == lease


async def test_a_user_cannot_retire_the_id_of_a_pin(alice, agent, dispatch):
    lease = await acquire(agent, "dev/a")
    await acquire(alice, "lock/a", request_id="job 1")
    with pytest.raises(errors.NotAvailableToYou):
        await alice.leases.UnpinKeys(pin_id="job 1")
    assert (await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="job 1")).tokens == {"dev/a": 1}


async def test_pruning_keeps_the_id_of_a_freeze_that_still_stands(hub, dispatch, sql):
    """Dispatch repeats its freeze to learn which one to lift, however long the job has been unknown."""
    freeze = {"keys": ["dev/a"], "reason": "unknown", "request_id": "job 1, freeze 1"}
    first = await dispatch.leases.FreezeKeys(**freeze)
    await pass_time(sql, 30 * 24 * HOUR)
    await hub.admin.leases.PruneHistory(older_than=7 * 24 * HOUR)
    assert await dispatch.leases.FreezeKeys(**freeze) == first
