"""A company's service acts for the people whom an admin has named."""

import asyncio

import pytest

from bedkeeper import errors
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_JOBS, ROLE_USER
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_REFUSED
from bedkeeper.contract.statuses import ACT_FOR
from bedkeeper_common.callers import Service
from tests.support.booking import book, booking_need, release
from tests.support.hub import APIS, Api, running_hub
from tests.support.leasing import HOUR, acquire, give_back, queue_up
from tests.support.waiting import eventually


async def allow(hub, name, *people):
    await hub.admin.identity.UpdateUser(name=name, acts_for={"names": people})
    await hub.refresh_trust()


@pytest.fixture
async def portal(hub, alice, bob):
    portal = await hub.add_user("portal")
    await allow(hub, "portal", "Alice")
    return portal


async def test_what_is_booked_is_the_persons_and_the_record_names_both(hub, portal, alice, bob):
    for_alice = portal.as_person("ALICE")
    booked = await book(for_alice, "bed-a", request_id="one")
    assert (
        (booked.run.owner, booked.run.acted_by) == (booked.lease.holder, booked.lease.acted_by) == ("alice", "portal")
    )
    assert (await book(alice, "bed-a", request_id="one")).lease == booked.lease
    with pytest.raises(errors.NotAvailableToYou):
        await release(portal, booked)

    await alice.leases.TransferLease(lease_id=booked.lease.lease_id, to_user="bob")
    await give_back(bob, booked.lease)
    lock = await acquire(bob, "lock/a")
    waiting = await queue_up(for_alice, "lock/a")
    await give_back(bob, lock)
    granted = await waiting.granted()
    await give_back(for_alice, granted)

    async def story(lease):
        events = sorted((await hub.admin.leases.ListEvents(lease_id=lease.lease_id)).events, key=lambda e: e.sequence)
        return [(event.actor, event.acted_by, event.lease.acted_by) for event in events]

    acted = ("alice", "portal", "portal")
    assert await story(booked.lease) == [acted, acted, ("alice", "", ""), ("bob", "", "")]
    assert set(await story(granted)) == {acted}
    usage = await hub.admin.leases.GetUsage(within=HOUR)
    assert {row.name: row.acted_by for row in usage.users} == {"alice": ["portal"], "bob": []}


async def test_a_call_that_names_two_people_is_made_for_neither(hub, portal):
    await allow(hub, "portal", "alice", "bob")
    headers = [("authorization", f"Bearer {portal.token}"), (ACT_FOR, "alice"), (ACT_FOR, "bob")]
    service, name = APIS["identity"]
    with pytest.raises(errors.NotAvailableToYou, match="alice,bob"):
        await Api(hub.channels[service], name, headers).WhoAmI()


async def test_it_gives_no_right_that_either_lacks_and_does_not_chain(hub, portal, alice):
    await allow(hub, "portal", "alice", "admin")
    await allow(hub, "alice", "bob")
    me = (await portal.as_person("admin").identity.WhoAmI()).user
    assert (me.name, me.role, me.features, me.acted_by) == ("admin", ROLE_USER, [FEATURE_BEDS, FEATURE_JOBS], "portal")
    assert not (await portal.as_person("alice").identity.ListTokens()).tokens
    dispatch = await hub.service(Service.DISPATCH)
    for call in (
        portal.as_person("admin").identity.CreateUser(name="eve"),
        portal.as_person("alice").identity.RevokeTokens(user="alice"),
        portal.identity.UpdateUser(name="portal", acts_for={"names": ["bob"]}),
        book(portal.as_person("bob")),
        book(portal.as_person("nobody")),
        book(hub.admin.as_person("alice")),
        dispatch.as_person("alice").identity.GetTrust(),
    ):
        with pytest.raises(errors.NotAvailableToYou):
            await call
    with pytest.raises(errors.InvalidArgument, match="is empty"):
        await book(portal.as_person(""))
    with pytest.raises(errors.NotFound, match="no user alcie"):
        await allow(hub, "portal", "alcie")

    # A long list goes into no token, which must fit in a header.
    sql = await hub.sql()
    await sql.execute("INSERT INTO identity.users SELECT 'person' || n, 1, '{}', 0, 1 FROM generate_series(1, 3000) n")
    await allow(hub, "portal", "alice", *(f"person{n}" for n in range(1, 3001)))
    renewed = hub.with_token((await hub.admin.identity.IssueToken(user="portal")).token)
    await book(renewed, "bed-a")
    await hub.admin.identity.UpdateUser(name="portal", assignment={"features": [FEATURE_JOBS]})
    await hub.refresh_trust()
    with pytest.raises(errors.NotAvailableToYou):
        await acquire(renewed.as_person("alice"), "lock/a")


@pytest.mark.parametrize("revoked", [None, "portal", "alice"])
async def test_it_ends_with_the_right_or_with_the_tokens_of_either(hub, portal, bob, revoked):
    for_alice = portal.as_person("alice")
    await book(bob, "bed-a")
    await acquire(bob, "lock/a")
    held = await acquire(for_alice, "lock/b", tenure=leases.Tenure(term=leases.TERM_HEARTBEAT))
    stream = await queue_up(for_alice, "lock/a")
    wanted = Acquire(booking=booking_need("bed-a"), wait={"timeout": HOUR})
    wait = (await for_alice.orchestrator.StartWait(acquire=wanted)).wait
    assert (wait.owner, wait.acted_by) == ("alice", "portal")

    await (hub.admin.identity.RevokeTokens(user=revoked) if revoked else allow(hub, "portal"))

    refused = errors.Unauthenticated if revoked == "portal" else errors.NotAvailableToYou
    with pytest.raises(refused):
        await asyncio.wait_for(stream.task, 60)
    with pytest.raises(refused):
        await for_alice.leases.Heartbeat(lease_id=held.lease_id)

    async def is_refused():
        return (await hub.admin.orchestrator.GetWait(wait_id=wait.wait_id)).wait.state == WAIT_STATE_REFUSED

    await eventually(is_refused, "the wait to be refused")


async def test_a_lab_that_hides_holders_hides_who_acted_for_them(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, hide_holders=True) as hub:
        portal, alice, bob = [await hub.add_user(name) for name in ("portal", "alice", "bob")]
        await allow(hub, "portal", "alice")
        lease = await acquire(portal.as_person("alice"), "lock/a")
        for viewer, sees in ((alice, True), (bob, False)):
            for read in (viewer.leases.GetLease, viewer.leases.ListEvents):
                assert ("portal" in str(await read(lease_id=lease.lease_id))) == sees
