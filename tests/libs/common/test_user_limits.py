"""One user's calls wait for each other or are refused, and never stand in front of another user's."""

import asyncio
import logging
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.orchestrator.v1.run_pb2 import Parameters
from bedkeeper.errors import Unauthenticated, Unavailable
from bedkeeper_common.callers import Caller, Load, Service
from bedkeeper_common.settings import ServerSettings
from bedkeeper_common.user_limits import CallLimits, StorageLimit
from bedkeeper_orchestrator.dependencies import Dependencies
from tests.support.booking import LAB, book, booking_need, publish, release, search
from tests.support.hub import running_hub
from tests.support.waiting import eventually

ADA = Caller(User(name="ada"))
SERVICES = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)


def limits_with(**settings):
    return CallLimits(ServerSettings(listen="127.0.0.1:0", **settings))


async def test_the_defaults_leave_room_for_a_large_ci_account():
    limits = limits_with()
    async with AsyncExitStack() as stack:
        for load in [Load.WAITING] * 3000 + [Load.ORDINARY] * 32:
            assert not await stack.enter_async_context(limits.admit(ADA, load))

        async def call():
            async with limits.admit(ADA, Load.ORDINARY) as has_waited:
                await asyncio.sleep(0)
                return has_waited

        assert Counter(await asyncio.gather(*(call() for _ in range(900)))) == {False: 32, True: 868}


async def test_heartbeats_and_nested_calls_pass_a_user_who_is_at_every_limit():
    limits = limits_with(user_calls=1, user_streams=1, user_running_calls=1)
    async with limits.admit(ADA, Load.ORDINARY), limits.admit(ADA, Load.WAITING):
        for load, setting in ((Load.EXPENSIVE, "BEDKEEPER_USER_CALLS"), (Load.WAITING, "BEDKEEPER_USER_STREAMS")):
            with pytest.raises(Unavailable, match=setting):
                await limits.admit(ADA, load).__aenter__()
            async with limits.admit(Caller(ADA.user, Service.ORCHESTRATOR), load) as has_waited:
                assert not has_waited
        async with limits.admit(ADA, Load.UNLIMITED) as has_waited:
            assert not has_waited


async def test_a_call_that_is_given_up_before_its_turn_stops_counting():
    limits = limits_with(user_calls=2, user_running_calls=1)
    async with limits.admit(ADA, Load.ORDINARY):
        for _ in range(3):
            waiting = asyncio.create_task(limits.admit(ADA, Load.ORDINARY).__aenter__())
            await asyncio.sleep(0)
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting


async def test_stored_bytes_are_measured_once_for_many_calls():
    measured = []

    async def measure(user):
        measured.append(user)
        await asyncio.sleep(0)
        return 90

    limit = StorageLimit(100, measure)
    assert not any(await asyncio.gather(*(limit.is_reached("ada") for _ in range(50))))
    assert measured == ["ada"]
    limit.add("ada", 10)
    assert (await limit.is_reached("ada"), await limit.is_reached("bob")) == (True, False)


async def test_a_flood_of_searches_runs_two_at_a_time_and_holds_up_nobody(migrated_url, monkeypatch):
    running, go_on, lease_view = [], asyncio.Event(), Dependencies.lease_view

    async def held_view(deps, prefixes, caller, *detail):
        if caller.name == "ada":
            running.append(caller)
            await go_on.wait()
        return await lease_view(deps, prefixes, caller, *detail)

    monkeypatch.setattr(Dependencies, "lease_view", held_view)
    async with running_hub(migrated_url, *SERVICES, user_calls=20) as hub:
        await publish(hub, LAB)
        ada, bob = await hub.add_user("ada"), await hub.add_user("bob")
        searches = [asyncio.create_task(search(ada)) for _ in range(25)]
        await eventually(lambda: sum(each.done() for each in searches) == 5)
        assert {each.exception().metadata["limit"] for each in searches if each.done()} == {"BEDKEEPER_USER_CALLS"}
        assert (await book(bob, "bed-a")).lease.holder == "bob"
        assert (await search(bob)).result.search.beds
        assert len(running) == 2

        # Those that wait for a turn are judged again when they get it.
        await hub.admin.identity.RevokeTokens(user="ada")
        await hub.refresh_trust()
        go_on.set()
        ends = await asyncio.gather(*searches, return_exceptions=True)
        assert (len(running), sum(isinstance(end, Unauthenticated) for end in ends)) == (2, 18)


async def test_waiters_hold_no_turn_and_have_a_limit_of_their_own(migrated_url):
    async with running_hub(migrated_url, *SERVICES, user_running_calls=1, user_streams=3) as hub:
        await publish(hub, LAB)
        ada = await hub.add_user("ada")
        held = await book(ada, "bed-a")
        parameters = Parameters(bed_booking={"acquire": {"booking": booking_need("bed-a"), "wait": {}}})
        waits = [ada.orchestrator.FollowRun(start={"parameters": parameters}) for _ in range(4)]
        for wait in waits[:3]:
            assert (await anext(wait)).HasField("waiter")
        with pytest.raises(Unavailable, match="3 open watches and waits"):
            await anext(waits[3])
        assert len((await hub.admin.leases.ListWaiters()).waiters) == 3

        await release(ada, held)
        assert [news async for news in waits[0]][-1].answer.lease.holder == "ada"
        for wait in waits:
            await wait.aclose()


async def test_polls_are_not_logged(migrated_url, caplog):
    caplog.set_level(logging.INFO, "bedkeeper")
    async with running_hub(migrated_url, Service.LEASES) as hub:
        await hub.refresh_trust()
        await hub.admin.identity.WhoAmI()
        await eventually(lambda: any(record.message == "call" for record in caplog.records))
    logged = [record.fields["method"] for record in caplog.records if record.message == "call"]
    assert logged == ["IdentityService/WhoAmI"]


async def test_a_user_with_too_many_calls_in_flight_keeps_a_lease(migrated_url, caplog):
    caplog.set_level(logging.INFO, "bedkeeper")
    async with running_hub(migrated_url, Service.LEASES, user_calls=1) as hub:
        ada = await hub.add_user("ada")
        lease = (await ada.leases.AcquireLease(keys={"keys": ["lock/a"]}, tenure={"term": "TERM_HEARTBEAT"})).lease
        sql = await hub.sql()
        async with sql.transaction():
            await sql.execute("LOCK leases.events")
            reads = [asyncio.create_task(ada.leases.ListEvents()) for _ in range(2)]
            [refused], _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            assert refused.exception().metadata["limit"] == "BEDKEEPER_USER_CALLS"
            await ada.leases.Heartbeat(lease_id=lease.lease_id)
            await ada.leases.CheckFence(lease_id=lease.lease_id)
        await asyncio.wait(reads)
    logged = {record.fields["method"] for record in caplog.records if record.message == "call"}
    assert logged & {"LeaseService/Heartbeat", "LeaseService/CheckFence"} == {"LeaseService/CheckFence"}
