"""Bookings that the hub waits for."""

import asyncio
from datetime import timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.errors.v1 import errors_pb2 as reasons
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_ACTIVE
from bedkeeper.api.orchestrator.v1 import wait_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import run_chore
from bedkeeper_common.database import connect
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases.closing import close_lab
from bedkeeper_orchestrator.waits.store import WaitStore
from tests.support.booking import bed, book, booking_need, change, device, manifest_of, publish, release
from tests.support.hub import Actor
from tests.support.leasing import HEARTBEAT, HOUR, MAINTENANCE, current
from tests.support.waiting import eventually


async def leave_waiting(actor, name="bed-a", *, request_id="", timeout=HOUR, need=(), only_once=False, **fields):
    acquire = Acquire(booking=booking_need(name, need=need), wait={"timeout": timeout}, **fields)
    return (await actor.orchestrator.StartWait(acquire=acquire, request_id=request_id, only_once=only_once)).wait


async def ended(actor, wait):
    async def read():
        found = (await actor.orchestrator.GetWait(wait_id=wait.wait_id)).wait
        return found.state != api.WAIT_STATE_WAITING and found

    return await eventually(read, "the end of the wait")


async def ended_again(hub, actor, wait):
    """As if its replica had died just before it saved the end. `wait` is from before that end."""
    forget = "UPDATE orchestrator.waits SET record = $2, ended_at = NULL, claimed_until = now() WHERE wait_id = $1"
    await (await hub.sql()).execute(forget, wait.wait_id, wait.SerializeToString())
    again = await ended(actor, wait)
    return again.state, again.message


async def queue_of(hub):
    return [waiter.user for waiter in (await hub.admin.leases.ListWaiters()).waiters]


async def test_a_request_that_is_repeated_on_two_replicas_queues_once_and_is_confirmed(hub, alice, bob):
    in_the_way = await book(alice, "bed-a")
    other = await hub.connect(await hub.start(Service.ORCHESTRATOR))
    elsewhere = Actor(hub.channels | {Service.ORCHESTRATOR: other}, bob.token)
    tries = await asyncio.gather(*(leave_waiting(each, request_id="night") for each in (bob, elsewhere) * 2))
    wait = await leave_waiting(bob, request_id="night")
    assert ({each.wait_id for each in tries}, wait.waiter.position) == ({wait.wait_id}, 1)
    assert await queue_of(hub) == ["bob"]
    with pytest.raises(errors.RequestIdReused):
        await leave_waiting(bob, "bed-b", request_id="night")
    for call in (alice.orchestrator.GetWait, alice.orchestrator.CancelWait):
        with pytest.raises(errors.NotAvailableToYou):
            await call(wait_id=wait.wait_id)
    assert not (await alice.orchestrator.ListWaits()).waits

    await release(alice, in_the_way)
    granted = await ended(elsewhere, wait)
    found = await bob.orchestrator.GetRun(run_id=wait.wait_id)
    assert (granted.state, granted.bed, granted.lease_id) == (api.WAIT_STATE_GRANTED, "bed-a", found.lease.lease_id)
    assert (await bob.orchestrator.CancelWait(wait_id=wait.wait_id)).wait == granted
    assert await leave_waiting(bob, request_id="night") == granted
    assert (await current(bob, found.lease)).state == LEASE_STATE_ACTIVE


@pytest.mark.parametrize("asked", [{"name": "bed-c"}, {"name": "", "need": {"router": 1}}], ids=["bed", "need"])
async def test_requests_made_only_once_share_one_place_and_never_stand_behind_their_own_grant(hub, alice, bob, asked):
    other = await hub.connect(await hub.start(Service.ORCHESTRATOR))
    elsewhere = Actor(hub.channels | {Service.ORCHESTRATOR: other}, bob.token)

    async def the_one_that_counts():
        tries = (
            leave_waiting(each, only_once=True, note=str(n), **asked) for n, each in enumerate((bob, elsewhere) * 2)
        )
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        [wait] = [each for each in outcomes if not isinstance(each, errors.LeaseStateConflict)]
        return wait

    in_the_way = await book(alice, asked["name"] or "bed-b")
    wait = await the_one_that_counts()
    assert await queue_of(hub) == ["bob"]
    with pytest.raises(errors.LeaseStateConflict, match="already waiting") as refusal:
        await leave_waiting(bob, only_once=True, timeout=2 * HOUR, **asked)
    assert refusal.value.metadata["wait_id"] == wait.wait_id
    await release(alice, in_the_way)
    granted = await ended(bob, wait)
    with pytest.raises(errors.LeaseStateConflict, match=f"You have {granted.bed} already"):
        await leave_waiting(bob, only_once=True, **asked)
    await bob.leases.ReleaseLease(lease_id=granted.lease_id)
    assert not (await hub.admin.leases.ListLeases()).leases

    assert (await the_one_that_counts()).state == api.WAIT_STATE_GRANTED
    assert await queue_of(hub) == []


async def test_only_once_allows_a_repeat_another_purpose_and_a_place_behind_a_script(hub):
    mia = await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])
    await change(mia, acquire={"booking": booking_need("bed-c"), "tenure": HEARTBEAT})
    first, again = [await leave_waiting(mia, "bed-c", only_once=True, request_id="same") for _ in range(2)]
    await leave_waiting(mia, "bed-c", only_once=True, tenure=MAINTENANCE)
    with pytest.raises(errors.LeaseStateConflict, match="already waiting to do maintenance on bed-c"):
        await leave_waiting(mia, "BED-C", only_once=True, tenure=MAINTENANCE)
    assert (first.wait_id, await queue_of(hub)) == (again.wait_id, ["mia", "mia"])


async def test_what_waiting_cannot_help_is_refused_at_once_and_stores_nothing(hub, alice, bob):
    sql = await hub.sql()
    await book(alice, "bed-a")
    for error, asked in (
        (errors.NoMatchingBed, {"name": "", "need": {"load-balancer": 99}}),
        (errors.NotAvailableToYou, {"tenure": MAINTENANCE}),
        (errors.InvalidArgument, {"tenure": HEARTBEAT}),
        (errors.LeaseTermExceeded, {"duration": 999 * HOUR}),
        (errors.LimitExceeded, {"timeout": 999 * HOUR}),
    ):
        with pytest.raises(error):
            await leave_waiting(bob, **asked)
    await sql.execute("UPDATE leases.limits SET waiters = 1")
    only = await leave_waiting(bob)
    with pytest.raises(errors.LimitExceeded, match="too many waiters"):
        await leave_waiting(bob)
    assert [each.wait_id for each in (await bob.orchestrator.ListWaits()).waits] == [only.wait_id]


async def test_each_way_of_getting_no_bed_is_told_apart_and_leaves_the_queue(hub, alice, bob):
    gone, mia = await hub.add_user("gone"), await hub.add_user("mia", features=[FEATURE_BEDS, FEATURE_MAINTENANCE])
    held = await book(alice, "bed-a")
    timed = await leave_waiting(bob, timeout=timedelta(seconds=2))
    cancelled, by_request = await leave_waiting(bob), await leave_waiting(bob, request_id="mine")
    revoked, demoted = await leave_waiting(gone), await leave_waiting(mia, tenure=MAINTENANCE)
    assert (await current(alice, held.lease)).hand_over.maintainer == "mia"

    answer = await hub.admin.orchestrator.CancelWait(wait_id=cancelled.wait_id)
    assert (answer.wait.state, answer.wait.cancelled_by) == (api.WAIT_STATE_CANCELLED, "admin")
    await bob.orchestrator.CancelRun(request_id="mine")
    await hub.admin.identity.RevokeTokens(user="gone")
    await hub.admin.identity.UpdateUser(name="mia", assignment={"features": [FEATURE_BEDS]})
    endings = [await ended(hub.admin, each) for each in (timed, by_request, revoked, demoted)]
    assert [(each.state, each.reason) for each in endings] == [
        (api.WAIT_STATE_TIMED_OUT, reasons.REASON_LEASE_UNAVAILABLE),
        (api.WAIT_STATE_CANCELLED, reasons.REASON_LEASE_UNAVAILABLE),
        *[(api.WAIT_STATE_REFUSED, reasons.REASON_NOT_AVAILABLE_TO_YOU)] * 2,
    ]
    assert (await queue_of(hub), (await current(alice, held.lease)).HasField("hand_over")) == ([], False)
    assert [each.wait_id for each in (await bob.orchestrator.ListWaits(needs_attention=True)).waits] == [timed.wait_id]
    assert (await bob.orchestrator.CancelWait(wait_id=timed.wait_id)).wait.state == api.WAIT_STATE_TIMED_OUT
    assert not (await bob.orchestrator.ListWaits(needs_attention=True)).waits


async def test_a_bed_that_a_new_manifest_has_spoilt_is_not_granted(hub, alice, bob):
    await publish(hub, manifest_of(bed("bed-a", device("lb0"), device("c0", "client"))))
    in_the_way = await book(alice, "bed-a")
    wait = await leave_waiting(bob, "", need={"client": 1})
    await publish(hub, manifest_of(bed("bed-a", device("lb0"), device("c0", "server"))))
    await release(alice, in_the_way)
    refused = await ended(bob, wait)
    assert (refused.state, refused.reason) == (api.WAIT_STATE_REFUSED, reasons.REASON_MANIFEST_CHANGED)
    assert not (await hub.admin.leases.ListLeases()).leases
    assert await ended_again(hub, bob, wait) == (refused.state, refused.message)


async def test_a_wait_that_ran_out_or_was_cancelled_as_its_replica_died_gets_no_bed(hub, alice, bob):
    sql = await hub.sql()
    await book(alice, "bed-a")
    overdue, cancelled = await leave_waiting(bob), await leave_waiting(bob)
    overdue.deadline.seconds -= 7200
    lapse = "UPDATE orchestrator.waits SET claim = gen_random_uuid(), claimed_until = now(), {} = $2 WHERE wait_id = $1"
    await sql.execute(lapse.format("record"), overdue.wait_id, overdue.SerializeToString())
    await sql.execute(lapse.format("cancelled_by"), cancelled.wait_id, "bob")
    states = [(await ended(bob, each)).state for each in (overdue, cancelled)]
    assert (states, await queue_of(hub)) == ([api.WAIT_STATE_TIMED_OUT, api.WAIT_STATE_CANCELLED], [])
    assert (await ended_again(hub, bob, overdue))[0] == api.WAIT_STATE_TIMED_OUT


async def test_a_wait_gets_nothing_from_a_lab_that_a_restore_has_closed_until_it_reopens(hub, alice, bob):
    in_the_way = await book(alice, "bed-a")
    wait = await leave_waiting(bob)
    await close_lab(DatabaseSettings(database_url=hub.database_url))
    await release(alice, in_the_way)
    assert (await queue_of(hub), list((await hub.admin.leases.ListLeases()).leases)) == (["bob"], [])
    await hub.admin.leases.ReopenLab(reason="checked")
    assert (await ended(bob, wait)).state == api.WAIT_STATE_GRANTED


async def test_a_wait_is_deleted_a_week_after_its_end(hub, alice):
    granted, waiting = await leave_waiting(alice), await leave_waiting(alice)
    assert (granted.state, waiting.state) == (api.WAIT_STATE_GRANTED, api.WAIT_STATE_WAITING)
    sql = await hub.sql()
    await sql.execute("UPDATE orchestrator.waits SET ended_at = ended_at - interval '8 days'")
    async with connect(DatabaseSettings(database_url=hub.database_url), Service.ORCHESTRATOR) as database:
        await run_chore(WaitStore(database).delete_expired)
    assert [each.wait_id for each in (await alice.orchestrator.ListWaits()).waits] == [waiting.wait_id]


async def test_a_grant_that_comes_just_after_a_revocation_is_given_back(hub, alice, bob):
    in_the_way = await book(alice, "bed-a")
    wait = await leave_waiting(bob)
    await hub.admin.identity.RevokeTokens(user="bob")
    await release(alice, in_the_way)
    assert (await ended(hub.admin, wait)).state == api.WAIT_STATE_REFUSED
    assert not (await hub.admin.leases.ListLeases()).leases
