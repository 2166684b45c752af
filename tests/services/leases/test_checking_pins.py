"""CheckPin says whether others may have touched a pin's keys at any time since it was set."""

import pytest

from bedkeeper_common.callers import Service
from tests.support.leasing import HOUR, acquire, give_back, pass_time


@pytest.fixture
async def lease(agent, dispatch):
    lease = await acquire(agent, "bed/a/lb", "shared/scope", duration=HOUR)
    await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="job")
    return lease


async def disturbance(dispatch, pin_id="job"):
    found = await dispatch.leases.CheckPin(pin_id=pin_id)
    assert found.is_known
    return found.disturbance.reason if found.HasField("disturbance") else None


async def freeze_and_thaw(actor, keys, reason):
    frozen = await actor.leases.FreezeKeys(keys=keys, reason=reason)
    await actor.leases.ThawKeys(keys=keys, freeze_id=frozen.freeze_id, reason="mended")


async def test_its_own_doubt_a_brokers_pin_other_beds_and_a_release_disturb_nothing(hub, alice, dispatch, lease):
    await freeze_and_thaw(dispatch, lease.keys, "unknown")
    await freeze_and_thaw(hub.admin, ["bed/b/lb"], "another bed")
    door, broker = (await hub.service(Service.ORCHESTRATOR)).leases, {"name": "rack", "is_broker": True}
    await door.PinKeys(lease_id=lease.lease_id, holder="alice", pin_id="job", keys=["shared/scope"], lab_host=broker)
    await door.UnpinKeys(pin_id="job", lab_host=broker)
    await give_back(dispatch, lease)
    assert await disturbance(dispatch) is None


async def test_another_beds_freeze_of_a_shared_device_counts_and_a_later_pin_is_clear(hub, dispatch, lease):
    await freeze_and_thaw(hub.admin, ["bed/b/lb", "shared/scope"], "half wired")
    await freeze_and_thaw(hub.admin, ["bed/a/lb"], "later")
    assert await disturbance(dispatch) == "half wired"
    await dispatch.leases.UnpinKeys(pin_id="job")
    await dispatch.leases.PinKeys(lease_id=lease.lease_id, pin_id="next")
    assert await disturbance(dispatch, "next") is None


@pytest.mark.usefixtures("lease")
async def test_a_restore_counts_before_any_change_has_noticed_it(dispatch, sql):
    await sql.execute("UPDATE leases.origin SET storage = 'elsewhere'")
    assert "restored" in await disturbance(dispatch)


@pytest.mark.parametrize("reason", [None, "loose cable"])
async def test_pruning_under_a_long_job_changes_no_answer(hub, dispatch, lease, sql, reason):
    if reason:
        await freeze_and_thaw(hub.admin, lease.keys, reason)
    await give_back(dispatch, lease)
    await freeze_and_thaw(dispatch, lease.keys, "unknown")
    await pass_time(sql, 30 * 24 * HOUR)
    assert (await hub.admin.leases.PruneHistory(older_than=7 * 24 * HOUR)).events_deleted
    assert await disturbance(dispatch) == reason


async def test_nothing_is_said_of_a_pin_that_the_history_lacks(dispatch):
    assert not (await dispatch.leases.CheckPin(pin_id="never set")).is_known
