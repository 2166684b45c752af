"""The hub hands over only beds that are fit. The tests play the agent's part through LabHostService."""

import asyncio
from datetime import timedelta
from uuid import uuid4

import grpc
import pytest

from bedkeeper import errors
from bedkeeper.api.leases.v1 import fitness_pb2 as fit
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2_grpc import OrchestratorServiceStub
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedBooking, Parameters
from bedkeeper_common.callers import Service
from bedkeeper_orchestrator import sitting_out
from tests.support.booking import (
    LB,
    addresses_of,
    bed,
    book,
    booking_need,
    change,
    device,
    manifest_of,
    publish,
    release,
)
from tests.support.hub import Actor
from tests.support.lab_hosts import joined
from tests.support.leasing import HOUR

A, B, CLIENT = "bed/a/lb0", "bed/b/lb0", "bed/a/c0"
PASSED, FAILED = fit.CHECK_VERDICT_PASSED, fit.CHECK_VERDICT_FAILED
DONE, NOT_SENT = fit.RESET_OUTCOME_DONE, fit.RESET_OUTCOME_NOT_SENT


def served(name, number, lb="lb0", agent="rack-1"):
    def at(host):
        login = {"platform": "linux", "ssh": {"host": f"{host}.{name}.example", "user": "u", "secret": "s"}}
        return {"ipv4": [f"198.51.100.{number + (host == 'c')}/24"], **(login if agent else {})}

    reset = {"reset": ["restore"]} if agent else {}
    devices = device(lb, **at("lb"), **reset), device("c0", "client", **at("c"))
    return bed(name, *devices, **({"agent": agent} if agent else {}))


class Rack:
    def __init__(self, actor):
        self.api = actor.lab_host

    async def work(self):
        return {each.unit: each for each in (await self.api.ListFitnessWork()).units}

    async def claim(self, name, duration=HOUR):
        return (await self.api.ClaimDevices(unit=f"bed/{name}", claim_id=str(uuid4()), duration=duration)).claim

    async def report(self, claim, verdict=PASSED, outcome=DONE, **found):
        def result(key):
            reset = {"reset_id": claim.reset_ids.get(key), "reset_outcome": outcome}
            return {"keys": [key], "verdict": verdict, **reset, **(found if "lb" in key else {})}

        devices = [{"result": result(key)} for key in claim.keys]
        return (await self.api.ReportClaim(claim_id=claim.claim_id, devices=devices)).was_standing

    async def see_to(self, name, *verdict, **found):
        claim = await self.claim(name)
        assert await self.report(claim, *verdict, **found)
        return claim


@pytest.fixture
async def rack(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(sitting_out, "LONGEST_SITTING_OUT", timedelta())
    await publish(hub, manifest_of(served("a", 10), served("b", 20), bed("plain", device("r0", "router"))))
    yield Rack(await joined(hub, "rack-1", tmp_path))
    assert not (await hub.admin.leases.AuditLeases()).ListFields()


async def condition(hub, key):
    states = (await hub.admin.leases.ListKeys(prefixes=[key], with_health=True)).keys
    return states[0].condition if states else fit.Condition()


async def maintain(actor, name):
    tenure = {"purpose": leases.PURPOSE_MAINTENANCE}
    return await change(actor, acquire=Acquire(booking=booking_need(name, for_maintenance=True), tenure=tenure))


async def queued(actor, name="", tenure=None, **wanted):
    acquire = Acquire(booking=booking_need(name, **wanted), wait={"timeout": HOUR}, tenure=tenure)
    news = actor.orchestrator.FollowRun(start={"parameters": Parameters(bed_booking=BedBooking(acquire=acquire))})
    return (await anext(news)).waiter, news


async def granted(news):
    return [each async for each in news][-1].answer


async def history(hub):
    return [event.kind for event in (await hub.admin.leases.ListEvents()).events]


async def test_a_bed_is_cleaned_between_holders_and_checked_without_trace(hub, alice, bob, rack, monkeypatch):
    first = await book(alice, "a")
    assert not (await rack.claim("a")).keys
    _, news = await queued(bob, "a")
    await release(alice, first)
    assert (await rack.work())["bed/a"].is_due
    claim = await rack.claim("a")
    assert list(claim.keys) == list(claim.reset_ids) == [A], "a device that was never checked is as before"
    again = await rack.api.ClaimDevices(unit="bed/a", claim_id=claim.claim_id, duration=HOUR)
    assert again.claim == claim == (await rack.work())["bed/a"].claims[0]
    with pytest.raises(errors.LeaseUnavailable, match="earmarked for a request"):
        await book(alice, "a")
    assert await rack.report(claim)
    assert not await rack.report(claim)
    await release(bob, await granted(news))
    with pytest.raises(errors.LeaseUnavailable, match="rack-1 to finish cleaning"):
        await book(alice, "a")
    assert (await book(alice, need=LB)).lease.label == "b"

    monkeypatch.setattr(sitting_out, "LONGEST_SITTING_OUT", HOUR)
    is_sitting_out, begin = asyncio.Event(), sitting_out.begin_waiting
    monkeypatch.setattr(sitting_out, "begin_waiting", lambda: is_sitting_out.set() or begin())
    sitting = asyncio.create_task(book(alice, "a", need=LB))
    await is_sitting_out.wait()
    assert (await rack.see_to("a")).reset_ids[A] != claim.reset_ids[A]
    await release(alice, await sitting)
    await rack.see_to("a")

    sql, reading = await hub.sql(), {"has_read_addresses": True, "addresses": ["198.51.100.10/24"]}
    await rack.see_to("a", **reading)
    before = await history(hub), await sql.fetchval("SELECT count(*) FROM inventory.findings")
    check = await rack.see_to("a", **reading)
    assert (list(check.keys), check.reset_ids, before[1]) == ([CLIENT, A], {}, 1)
    assert before == (await history(hub), await sql.fetchval("SELECT count(*) FROM inventory.findings"))
    assert (await condition(hub, A)).health == fit.HEALTH_HEALTHY
    assert not await rack.work()

    lapsing = await rack.claim("a", timedelta(milliseconds=1))
    await release(bob, await book(bob, "a", need={"client": 1}))
    assert not await rack.report(lapsing, FAILED)
    cleaning = await rack.claim("a")
    assert (list(cleaning.keys), cleaning.reset_ids) == ([CLIENT], {})


async def test_sitting_out_holds_no_turn_and_ends_before_the_deadline(hub, alice, rack, monkeypatch):
    monkeypatch.setattr(sitting_out, "LONGEST_SITTING_OUT", HOUR)
    channel = await hub.connect(await hub.start(Service.ORCHESTRATOR, user_running_calls=1))
    alice = Actor({Service.ORCHESTRATOR: channel}, alice.token)
    await release(alice, await book(alice, "a"))
    sitting = asyncio.create_task(book(alice, "a"))

    monkeypatch.setattr(sitting_out, "_TIME_TO_ANSWER", timedelta(seconds=30))
    parameters = Parameters(bed_booking=BedBooking(acquire=Acquire(booking=booking_need("a"))))
    with pytest.raises(grpc.RpcError, match="to finish cleaning"):
        await OrchestratorServiceStub(channel).StartRun(
            api.StartRunRequest(parameters=parameters),
            timeout=30,
            metadata=[("authorization", f"Bearer {alice.token}")],
        )
    await book(alice, "b")
    await rack.see_to("a")
    assert (await sitting).lease.label == "a"


async def test_unhealthy_beds_are_passed_over_and_a_reset_is_sent_once(hub, alice, bob, rack):
    await release(alice, await book(alice, "a"))
    held = await book(alice, "b")
    _, news = await queued(bob, need=LB)
    off = await rack.see_to("a", FAILED, NOT_SENT, reason="lb0 is off\0")
    assert [waiter.label for waiter in (await hub.admin.leases.ListWaiters(keys=[B])).waiters] == ["b"]
    assert (await condition(hub, CLIENT)).reason == "lb0 is off"
    assert not (await rack.work())["bed/a"].is_due
    await release(alice, held)
    unknown = await rack.claim("b")
    await rack.api.ReportClaim(claim_id=unknown.claim_id)
    assert not (await rack.see_to("b")).reset_ids
    words = r"2 matches are unhealthy: a \(lb0 is off\); b \(the reset of bed/b/lb0 may have been sent"
    with pytest.raises(errors.LeaseUnavailable, match=words):
        await book(alice, need=LB)
    assert "2 matches are unhealthy" in (await hub.admin.leases.ListWaiters()).waiters[0].reason

    assert (await rack.see_to("a")).reset_ids == off.reset_ids
    assert (await granted(news)).lease.label == "a"
    assert (await alice.orchestrator.CheckBed(bed="a")).progress == api.CHECK_PROGRESS_IN_USE
    assert (await alice.orchestrator.CheckBed(bed="b")).progress == api.CHECK_PROGRESS_PENDING
    assert not (await rack.see_to("b")).reset_ids
    assert (await condition(hub, B)).needs_maintainer
    await hub.admin.orchestrator.CheckBed(bed="b", request_id="once")
    assert (await rack.see_to("b", PASSED, fit.RESET_OUTCOME_FAILED)).reset_ids
    assert (await hub.admin.orchestrator.CheckBed(bed="b", request_id="once")).progress == api.CHECK_PROGRESS_DONE

    mending = await maintain(hub.admin, "b")
    assert not (await rack.claim("b")).keys
    await release(hub.admin, mending)
    assert (await rack.work())["bed/b"].is_due
    assert (await rack.see_to("b")).reset_ids
    await book(alice, "b")
    kinds = await history(hub)
    assert kinds.count(leases.EVENT_KIND_UNHEALTHY) == kinds.count(leases.EVENT_KIND_RETURNED) == 2


async def test_an_address_stays_aside_until_it_is_known_to_be_gone(hub, alice, rack):
    first = await book(alice, "a", addresses=1)
    [address] = addresses_of(first)
    await release(alice, first)
    await rack.see_to("a", FAILED, DONE)
    other = await book(alice, "b", addresses=1)
    assert addresses_of(other) != [address]
    await rack.see_to("a", has_read_addresses=True, addresses=["198.51.100.10/24", f"{address}/24"])
    assert (await condition(hub, A)).reason == f"{A} still has {address} after its reset"
    assert address in [each.address for each in (await alice.orchestrator.GetBed(bed="b")).facts.subnets[0].in_use]
    await rack.see_to("a", has_read_addresses=True, addresses=["198.51.100.10/24"])
    assert addresses_of(await book(alice, "a", addresses=1)) == [address]


async def test_a_bed_changes_its_network_only_once_its_addresses_are_known_to_be_gone(hub, alice, rack):
    moved = manifest_of(served("a", 10) | {"network": "far"}, served("b", 20))
    await release(alice, await book(alice, "a", addresses=1))
    with pytest.raises(errors.LeaseUnavailable, match=r"198\.51\.100\.1 .*another network"):
        await publish(hub, moved)
    await rack.see_to("a", has_read_addresses=True, addresses=["198.51.100.10/24"])
    await publish(hub, moved)
    await release(alice, await book(alice, "a", addresses=1))
    assert addresses_of(await book(alice, "b", addresses=1)) == ["198.51.100.1"]
    await rack.see_to("a", has_read_addresses=True, addresses=["198.51.100.10/24", "198.51.100.1/24"])
    assert (await condition(hub, A)).reason == f"{A} still has 198.51.100.1 after its reset"


async def test_cleaning_waits_for_pins_freezes_and_a_yielded_lease(hub, alice, rack):
    admin, booked = hub.admin.leases, await book(alice, "a")
    _, news = await queued(hub.admin, "a", {"purpose": leases.PURPOSE_MAINTENANCE}, for_maintenance=True)
    await alice.leases.YieldLease(lease_id=booked.lease.lease_id)
    await release(hub.admin, await granted(news))
    assert (await alice.leases.GetLease(lease_id=booked.lease.lease_id)).lease.state == leases.LEASE_STATE_ACTIVE
    await rack.api.PinDevice(lease_id=booked.lease.lease_id, holder="alice", key=CLIENT, pin_id="p")
    await rack.api.PinDevice(lease_id=booked.lease.lease_id, holder="alice", key=A, pin_id="q")
    await release(alice, booked)
    assert not (await rack.claim("a")).keys
    await admin.FreezeKeys(keys=[A], reason="look")
    await rack.api.UnpinDevice(key=A, pin_id="q")
    await rack.api.UnpinDevice(key=CLIENT, pin_id="p")
    assert not (await rack.claim("a")).keys
    assert not (await admin.ThawKeys(keys=[A], reason="seen", force=True)).uncleaned_keys

    dead = await rack.claim("a", timedelta(milliseconds=1))
    waiter, news = await queued(hub.admin, "a", {"purpose": leases.PURPOSE_MAINTENANCE}, for_maintenance=True)
    assert waiter.obstacle.condition.is_claimed
    assert (await admin.ThawKeys(keys=[A], reason="host died", force=True)).uncleaned_keys == [A]
    await release(hub.admin, await granted(news))
    assert not await rack.report(dead)
    with pytest.raises(errors.LeaseUnavailable):
        await book(alice, "a")
    await maintain(hub.admin, "a")


async def test_reports_and_dirt_follow_the_manifest_and_a_restore(hub, alice, bob, rack):
    plain = await book(alice, "plain")
    with pytest.raises(errors.NotAvailableToYou, match="Only a holder"):
        await bob.orchestrator.ReportBed(bed="plain", reason="smoke")
    await alice.orchestrator.ReportBed(bed="plain", reason="smoke")
    await alice.leases.CheckFence(lease_id=plain.lease.lease_id)
    await release(alice, plain)
    assert (await bob.orchestrator.CheckBed(bed="plain")).progress == api.CHECK_PROGRESS_NO_AGENT
    with pytest.raises(errors.LeaseUnavailable, match="reported: smoke"):
        await book(bob, "plain")
    await hub.admin.orchestrator.CheckBed(bed="plain")
    mending = await maintain(hub.admin, "plain")
    await hub.admin.orchestrator.ReportBed(bed="plain", reason="needs a part")
    await release(hub.admin, mending)
    assert (await condition(hub, "bed/plain/r0")).reported_by == "admin"

    await release(alice, await book(alice, "a"))
    await release(alice, await book(alice, "b"))
    await publish(hub, manifest_of(served("a", 10), served("b", 20, agent="")))
    assert [state.key for state in (await alice.leases.ListKeys()).keys] == [A]
    renamed, claim = manifest_of(served("a", 10, lb="lb1"), served("b", 20, agent="")), await rack.claim("a")
    with pytest.raises(errors.LeaseUnavailable, match="its reset has finished"):
        await publish(hub, renamed)
    await rack.report(claim, fit.CHECK_VERDICT_UNSPECIFIED, NOT_SENT)
    await publish(hub, renamed)
    assert list((await rack.see_to("a")).reset_ids) == ["bed/a/lb1"]
    await rack.see_to("a")
    await release(alice, await book(alice, "a", need={"client": 1}))
    await publish(hub, renamed.replace(b'"c0"', b'"c1"'))
    assert list((await rack.see_to("a")).keys) == ["bed/a/c1"]
    assert not (await alice.leases.ListKeys()).keys

    await (await hub.sql()).execute("UPDATE leases.origin SET storage = 'elsewhere'")
    assert not (await rack.claim("a")).keys
    await hub.admin.leases.ReopenLab(reason="checked")
    assert list((await rack.claim("a")).reset_ids) == ["bed/a/lb1"]
    await (await hub.sql()).execute("UPDATE leases.keys SET fitness = 'free', is_claimed = false WHERE is_claimed")
    assert (await hub.admin.leases.AuditLeases(rebuild=True)).differing_keys == ["bed/a/c1", "bed/a/lb1"]


async def test_a_bed_that_is_dropped_and_added_back_is_as_dirty_as_it_was(hub, alice, rack):
    both = manifest_of(served("a", 10), served("b", 20))
    await publish(hub, both)
    await release(alice, await book(alice, "a"))
    await publish(hub, manifest_of(bed("other", device("x0", "switch"))))
    await publish(hub, both)
    assert [unit for unit, work in (await rack.work()).items() if work.is_due] == ["bed/a"]
    assert list((await rack.see_to("a")).reset_ids) == [A]

    await release(alice, await book(alice, "a"))
    await hub.admin.leases.ThawKeys(keys=[A, CLIENT], reason="its host seems dead", force=True)
    assert (await rack.work())["bed/a"].is_due
    assert not (await rack.see_to("a")).reset_ids
