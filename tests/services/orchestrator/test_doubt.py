"""Beds whose agent is absent, or whose gateway could not reach a device."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from bedkeeper_definitions.files import template
from bedkeeper_inventory.doubt import retry_at
from bedkeeper_inventory.manifest.model import Probed
from tests.support.booking import bed, book, booking_need, change, facts, manifest_of, publish, release, search
from tests.support.joined import an_endpoint, join
from tests.support.lab_hosts import served_bed
from tests.support.leasing import HOUR
from tests.support.waiting import eventually


async def health_of(hub, name):
    return (await hub.admin.orchestrator.GetBed(bed=name)).status.health


async def set_present(hub, agent, is_present):
    await hub.with_token("").agents.AnnounceAgent(
        agent_secret=agent.secret, endpoint=an_endpoint(), is_serving=is_present
    )

    async def is_known():
        return (await health_of(hub, "a")).in_doubt != is_present

    await eventually(is_known, "the inventory to hear of it")


async def queued(hub, actor):
    async def is_in_line():
        return any(each.user == actor.user.name for each in (await hub.admin.leases.ListWaiters()).waiters)

    waiting = asyncio.create_task(change(actor, acquire=Acquire(booking=booking_need(), wait={"timeout": HOUR})))
    await eventually(is_in_line, "the waiter")
    return waiting


async def test_a_bed_whose_agent_is_absent_is_passed_over_until_it_returns_and_can_be_named(hub, alice, bob):
    agent = await join(hub, "rack-1")
    await publish(hub, manifest_of(served_bed("a", "rack-1"), bed("b")))
    await release(alice, before := await book(alice))
    await set_present(hub, agent, False)
    health = await health_of(hub, "a")
    assert (health.state, health.HasField("since")) == (api.HEALTH_STATE_UNKNOWN, True)
    assert "rack-1 is absent" in health.reason
    ranked, shown = await search(alice), await facts(alice, "a")
    assert [(row.bed, row.health) for row in ranked.result.search.beds][1] == ("a", health)

    during = await book(alice)
    assert (before.lease.label, during.lease.label) == ("a", "b")
    with pytest.raises(errors.LeaseUnavailable):
        await book(bob)
    await release(bob, await book(bob, "a"))
    first, second = await queued(hub, bob), await queued(hub, hub.admin)
    await set_present(hub, agent, True)
    done, _ = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
    assert (done, first.result().lease.label) == ({first}, "a")

    # The second waiter was offered both beds, and the agent goes while it waits.
    await set_present(hub, agent, False)
    await release(bob, first.result())
    await release(alice, during)
    assert (await second).lease.label == "b"
    for run in (before.run, during.run, first.result().run, second.result().run, ranked, shown):
        assert (await hub.admin.orchestrator.ReplayRun(run_id=run.run_id)).identical

    await publish(hub, manifest_of(served_bed("a", "rack-1")))
    assert (await book(alice)).lease.label == "a"


async def test_a_bed_whose_gateway_cannot_reach_a_device_is_passed_over_for_a_time(hub, alice, sql):
    async def probed(failure):
        await dispatch.beds.RecordFindings(bed="A", probe_failure=failure)
        return await health_of(hub, "a")

    async def best():
        await release(alice, booked := await book(alice))
        return booked.lease.label

    async def is_offered_again():
        return not (await health_of(hub, "a")).in_doubt

    dispatch = await hub.service(Service.DISPATCH)
    await hub.refresh_trust()
    await hub.admin.documents.PublishDocument(name="gateway", content=template("bedkeeper"))
    await publish(hub, manifest_of(bed("a", executor="doc:gateway"), bed("b")))
    assert (await health_of(hub, "a")).state == api.HEALTH_STATE_NOT_CHECKED
    first, second = await probed("lb0 is silent."), await probed("lb0 is still silent.")
    assert (second.state, second.reason) == (api.HEALTH_STATE_UNREACHABLE, "lb0 is still silent.")
    assert (second.since, await best()) == (first.since, "b")

    await sql.execute("UPDATE inventory.findings SET found_at = found_at - interval '2 min'")
    await hub.start(Service.INVENTORY)  # It has not cached the times.
    await eventually(is_offered_again, "the doubt to end")
    assert ((await health_of(hub, "a")).state, await best()) == (api.HEALTH_STATE_UNREACHABLE, "a")
    await probed("lb0 is silent again.")
    assert await best() == "b"
    healthy = await probed("")
    assert (healthy.state, healthy.HasField("checked_at"), await best()) == (api.HEALTH_STATE_HEALTHY, True, "a")


def test_the_time_for_which_a_bed_is_passed_over_doubles_up_to_an_hour():
    since = at = datetime(2030, 1, 1, tzinfo=UTC)
    lengths = []
    for _ in range(8):
        lengths.append((due := retry_at(Probed(at, "silent", since))) - at)
        at = due
    assert lengths == [timedelta(minutes=n) for n in (1, 2, 4, 8, 16, 32, 60, 60)]
