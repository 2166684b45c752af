"""The purpose table, and the hand-over from production to maintenance and back."""

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1 import lease_pb2 as api
from tests.support.leasing import (
    HEARTBEAT,
    HOUR,
    MAINTENANCE,
    SECOND,
    Wait,
    acquire,
    addresses,
    current,
    events_of,
    give_back,
    pass_time,
    queue_up,
    token_of,
)

GRACE = 30 * SECOND
OPTED_OUT = api.Tenure(term=api.TERM_HEARTBEAT, ttl=HOUR, policy=api.HAND_OVER_POLICY_WAIT)
OVERRIDE = api.Tenure(purpose=api.PURPOSE_MAINTENANCE, override_reason="smoke")


@pytest.fixture
async def max_(hub):
    return await hub.add_user("max", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])


@pytest.mark.parametrize(
    ("held_for", "asked_for", "outcome"),
    [
        ("production", "production", "queued"),
        ("production", "maintenance", "hand-over"),
        ("production", "reading", "allowed"),
        ("maintenance", "production", "refused"),
        ("maintenance", "maintenance", "refused"),
        ("maintenance", "reading", "allowed"),
        ("reading", "production", "granted"),
        ("reading", "maintenance", "granted"),
        ("reading", "reading", "allowed"),
    ],
)
async def test_the_purpose_table(mia, max_, held_for, asked_for, outcome):
    tenures = {"production": api.Tenure(), "maintenance": MAINTENANCE}
    reader = mia.leases.WatchEvents(key_prefix="lock/a")
    await anext(reader)
    held = None if held_for == "reading" else await acquire(mia, "lock/a", tenure=tenures[held_for], note="recabling")

    if outcome == "allowed":
        assert [state.holder for state in (await max_.leases.ListKeys()).keys] == (["mia"] if held else [])
    elif outcome == "granted":
        assert (await acquire(max_, "lock/a", tenure=tenures[asked_for])).state == api.LEASE_STATE_ACTIVE
    elif outcome == "refused":
        with pytest.raises(errors.UnderMaintenance, match=r"under maintenance by mia \(recabling\)"):
            await Wait(max_, "lock/a", tenure=tenures[asked_for]).task
    else:
        with pytest.raises(errors.LeaseUnavailable):
            await acquire(max_, "lock/a", tenure=tenures[asked_for])
        waiter = await queue_up(max_, "lock/a", tenure=tenures[asked_for])
        assert (await current(mia, held)).HasField("hand_over") == (outcome == "hand-over")
        await waiter.leave()
    await reader.aclose()


async def test_maintenance_needs_its_feature_and_an_override_an_admin(alice, mia):
    for actor, tenure in ((alice, MAINTENANCE), (mia, OVERRIDE)):
        with pytest.raises(errors.NotAvailableToYou):
            await acquire(actor, "lock/a", tenure=tenure)


async def test_a_holder_yields_and_resumes_first_with_the_same_addresses(agent, bob, mia):
    pool = addresses(2, "192.0.2.1", "192.0.2.9", beside=["lock/a"])
    held = await acquire(agent, alternatives=pool, tenure=HEARTBEAT)
    early = await queue_up(bob, "lock/a")
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    assert [lease.holder for lease in maintenance.place.interrupts] == ["alice"]
    await early.queued(position=2)
    assert (await agent.leases.Heartbeat(lease_id=held.lease_id)).lease.hand_over.maintainer == "mia"

    assert (await agent.leases.YieldLease(lease_id=held.lease_id)).lease.state == api.LEASE_STATE_SUSPENDED
    work = await maintenance.granted()
    yielded, granted = [event for event in await events_of(bob, key="lock/a") if event.at == work.granted_at]
    assert (yielded.kind, granted.kind) == (api.EVENT_KIND_YIELDED, api.EVENT_KIND_GRANTED), "no free gap"
    with pytest.raises(errors.UnderMaintenance, match="mia"):
        await acquire(bob, "lock/a")
    with pytest.raises(errors.FencingStale, match="yielded"):
        await agent.leases.CheckFence(lease_id=held.lease_id)
    others = await acquire(agent, alternatives=addresses(2, "192.0.2.1", "192.0.2.9"))
    assert set(others.keys).isdisjoint(held.keys)

    await give_back(mia, work)
    resumed = await current(agent, held)
    assert (resumed.state, resumed.keys) == (api.LEASE_STATE_ACTIVE, held.keys)
    await agent.leases.CheckFence(lease_id=held.lease_id)
    await early.queued(position=1)
    await give_back(agent, held)
    await early.granted()


async def test_preempt_forces_the_holder_out_when_the_grace_runs_out(alice, mia, sql):
    held = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    await alice.leases.CheckFence(lease_id=held.lease_id)

    await pass_time(sql, GRACE)
    await give_back(alice, held)
    await maintenance.granted()
    assert await token_of(sql, "lock/a") == 3
    for call in (alice.leases.CheckFence, alice.leases.Heartbeat, alice.leases.YieldLease):
        with pytest.raises(errors.FencingStale, match="pre-empted by mia"):
            await call(lease_id=held.lease_id)


@pytest.mark.parametrize("tenure", [api.Tenure(), OPTED_OUT], ids=["a booking", "a heartbeat lease that opted out"])
async def test_wait_never_interrupts_the_holder(alice, mia, sql, tenure):
    held = await acquire(alice, "lock/a", tenure=tenure)
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    await pass_time(sql, 10 * GRACE)
    await alice.leases.CheckFence(lease_id=held.lease_id)
    await give_back(alice, held)
    assert (await maintenance.granted()).holder == "mia"


@pytest.mark.parametrize("settings", [{"lease_terms": {"lock/strict": {"may_opt_out": False}}}])
async def test_a_prefix_can_forbid_opting_out(alice):
    with pytest.raises(errors.LeaseTermExceeded, match="may not opt out"):
        await acquire(alice, "lock/strict", tenure=OPTED_OUT)


async def test_a_second_request_starts_no_second_grace_and_both_go_before_the_holder_resumes(alice, mia, max_):
    held = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    first = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    asked = (await current(alice, held)).hand_over
    second = await Wait(max_, "lock/a", tenure=MAINTENANCE).queued(position=2)
    assert (await current(alice, held)).hand_over == asked

    await alice.leases.YieldLease(lease_id=held.lease_id)
    await give_back(mia, await first.granted())
    work = await second.granted()
    assert (await current(alice, held)).state == api.LEASE_STATE_SUSPENDED
    await give_back(max_, work)
    assert (await current(alice, held)).state == api.LEASE_STATE_ACTIVE


async def test_the_last_request_to_withdraw_clears_the_mark(alice, mia, max_, sql):
    held = await acquire(alice, "lock/a", tenure=HEARTBEAT)
    first, second = [await queue_up(each, "lock/a", tenure=MAINTENANCE) for each in (mia, max_)]
    yield_by = (await current(alice, held)).hand_over.yield_by
    await first.leave()
    assert (await current(alice, held)).hand_over == api.HandOver(yield_by=yield_by, maintainer="max")
    await second.leave()

    await pass_time(sql, GRACE)
    assert (await alice.leases.YieldLease(lease_id=held.lease_id)).lease.state == api.LEASE_STATE_ACTIVE


async def test_maintenance_that_expires_unreleased_freezes_until_its_maintainer_thaws(alice, bob, mia, sql):
    held = await acquire(alice, "lock/a", duration=8 * HOUR)
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE, duration=HOUR)
    await alice.leases.YieldLease(lease_id=held.lease_id)
    await maintenance.granted()

    await pass_time(sql, HOUR)
    assert (await current(alice, held)).state == api.LEASE_STATE_SUSPENDED
    with pytest.raises(errors.LeaseUnavailable, match=r"frozen by mia.*half wired"):
        await acquire(bob, "lock/a")
    with pytest.raises(errors.NotAvailableToYou):
        await bob.leases.ThawKeys(keys=["lock/a"], reason="looks fine")

    await mia.leases.ThawKeys(keys=["lock/a"], reason="wired")
    assert (await current(alice, held)).state == api.LEASE_STATE_ACTIVE


async def test_a_lease_that_ends_while_suspended_leaves_the_queue(alice, bob, mia):
    held = await acquire(alice, "lock/a", "lock/b", tenure=HEARTBEAT)
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    await alice.leases.YieldLease(lease_id=held.lease_id)
    work = await maintenance.granted()
    await give_back(alice, held)

    assert (await acquire(bob, "lock/b")).holder == "bob"
    await mia.leases.CheckFence(lease_id=work.lease_id)


async def test_a_pin_can_forbid_preemption_and_maintenance_starts_only_when_every_pin_is_gone(
    agent, dispatch, mia, sql
):
    held = await acquire(agent, "lock/a", tenure=HEARTBEAT)
    await dispatch.leases.PinKeys(lease_id=held.lease_id, pin_id="job", forbids_preemption=True)
    maintenance = await queue_up(mia, "lock/a", tenure=MAINTENANCE)
    await pass_time(sql, 2 * GRACE)
    await dispatch.leases.CheckFence(lease_id=held.lease_id)

    await give_back(dispatch, held)
    assert not (await mia.leases.ListKeys()).keys[0].lease_id
    await dispatch.leases.UnpinKeys(pin_id="job")
    await maintenance.granted()


async def test_an_admin_overrides_freezes_and_pins_with_a_warning(hub, agent, dispatch):
    held = await acquire(agent, "lock/a")
    await dispatch.leases.PinKeys(lease_id=held.lease_id, pin_id="job")
    await dispatch.leases.FreezeKeys(keys=["lock/a"], reason="outcome unknown")
    await give_back(dispatch, held)
    with pytest.raises(errors.LeaseUnavailable, match="override"):
        await Wait(hub.admin, "lock/a", tenure=MAINTENANCE).task

    work = await acquire(hub.admin, "lock/a", tenure=OVERRIDE)
    assert "may still be running" in work.warning
    await hub.admin.leases.CheckFence(lease_id=work.lease_id)
    await give_back(hub.admin, work)
    with pytest.raises(errors.LeaseUnavailable, match="frozen"):
        await acquire(agent, "lock/a")
