"""Reservations, and all that they meet. The hub starts them by itself once `pass_time` has made them due."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper import aio, errors
from bedkeeper.api.leases.v1 import reservation_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.contract.reservation_words import reservation_status
from bedkeeper_common.callers import Service
from bedkeeper_orchestrator import reservations
from bedkeeper_orchestrator.notices import collecting
from tests.services.orchestrator.test_fitness import FAILED, rack  # noqa: F401 (a fixture)
from tests.services.orchestrator.test_lost_grants import before_the_first_confirmation
from tests.services.orchestrator.test_new_manifests import give_way, maintain
from tests.services.orchestrator.test_notices import notices_of
from tests.support.booking import LB, bed, book, booking_need, change, device, manifest_of, publish, release
from tests.support.hub import Actor, running_hub
from tests.support.leasing import HOUR, MAINTENANCE, SECOND, acquire, any_of, current, pass_time, queue_up
from tests.support.policies import DEMO, SOAK, done, lab_of, member, set_policy, waiting
from tests.support.waiting import eventually

MINUTE = timedelta(minutes=1)
A, SUBNET = "bed/a/lb0", "198.51.100.0/24"
BY_HEARTBEAT = {"term": "TERM_HEARTBEAT", "ttl": 10 * MINUTE}


def addressed(name, number, *more):
    return bed(name, device("lb0", ipv4=[f"198.51.100.{number}/24"]), *more)


@pytest.fixture
def settings():
    return {}


@pytest.fixture
async def hub(migrated_url, monkeypatch, settings):
    monkeypatch.setattr(reservations, "_POLL_PERIOD", timedelta(milliseconds=150))
    monkeypatch.setattr(reservations, "_REPLAN_PERIOD", timedelta(milliseconds=500))
    monkeypatch.setattr(collecting, "STATE_PERIOD", timedelta(seconds=1))
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR, **settings) as hub:
        await publish(hub, manifest_of(addressed("a", 10), addressed("b", 20)))
        yield hub
        assert not (await hub.admin.leases.AuditLeases()).ListFields()


async def reserve(actor, name="", start=HOUR, duration=HOUR, request_id="", tenure=None, **wanted):
    starts_at = start if isinstance(start, datetime) else datetime.now(UTC).replace(microsecond=0) + start
    wish = Acquire(booking=booking_need(name, **wanted), duration=duration, tenure=tenure, note="demo")
    return (await actor.orchestrator.Reserve(acquire=wish, starts_at=starts_at, request_id=request_id)).reservation


async def read(actor, reservation):
    return (await actor.leases.GetReservation(reservation_id=reservation.reservation_id)).reservation


async def cancel(actor, reservation):
    return (await actor.leases.CancelReservation(reservation_id=reservation.reservation_id)).reservation


async def once(actor, reservation, condition):
    async def holds():
        return condition(await read(actor, reservation))

    await eventually(holds, "a change to the reservation")
    return await read(actor, reservation)


async def started(actor, reservation):
    return await once(actor, reservation, lambda now: now.state == api.RESERVATION_STATE_STARTED)


async def late(actor, reservation, words):
    now = await once(actor, reservation, lambda now: words in now.late_reason)
    assert now.state == api.RESERVATION_STATE_PENDING


async def hold(actor, name="", **tenure):
    return await change(actor, acquire=Acquire(booking=booking_need(name, need=LB), tenure=BY_HEARTBEAT | tenure))


async def test_a_reservation_keeps_its_span_and_becomes_a_booking(hub, alice, bob, sql):
    before = await book(bob, "b", addresses={SUBNET: 1})
    mine = await reserve(alice, "a", addresses={SUBNET: 2}, request_id="once")
    starts_at, ends_at = mine.starts_at.ToDatetime(UTC), mine.ends_at.ToDatetime(UTC)
    assert await reserve(alice, "a", starts_at, addresses={SUBNET: 2}, request_id="once") == mine
    with pytest.raises(errors.RequestIdReused):
        await reserve(alice, "b", starts_at, request_id="once")
    assert not {*mine.keys} & {*before.lease.keys}
    with pytest.raises(errors.LeaseUnavailable, match="earliest start") as refused:
        await reserve(bob, "b", starts_at)
    assert (
        timedelta()
        <= datetime.fromisoformat(refused.value.metadata["earliest_start"]) - (before.lease.expires_at.ToDatetime(UTC))
        < SECOND
    )
    await release(bob, before)

    # The hour between these two is too short for the third.
    after = await reserve(bob, "a", ends_at + HOUR)
    with pytest.raises(errors.LeaseUnavailable) as refused:
        await reserve(bob, "a", starts_at + MINUTE, 2 * HOUR)
    assert datetime.fromisoformat(refused.value.metadata["earliest_start"]) == ends_at + 2 * HOUR

    elsewhere = await book(bob, need=LB, addresses={SUBNET: 3})
    assert elsewhere.lease.label == "b"
    assert not {*mine.keys} & {*elsewhere.lease.keys}
    with pytest.raises(errors.LeaseUnavailable, match=r"reserved by alice .* You could have 59 min") as refused:
        await book(bob, "a")
    assert refused.value.metadata["could_have"] == "3540s"
    await release(bob, elsewhere)
    short = await book(bob, "a", duration=30 * MINUTE)
    with pytest.raises(errors.LeaseUnavailable, match="could gain 29 min"):
        await change(bob, extend={"lease_id": short.lease.lease_id, "duration": HOUR})
    await change(bob, extend={"lease_id": short.lease.lease_id, "duration": 29 * MINUTE})
    assert not (await alice.leases.ListLeases(holder="alice")).leases

    await pass_time(sql, HOUR)
    begun = await started(alice, mine)
    booked = await alice.orchestrator.GetRun(run_id=begun.run_id)
    assert (begun.keys, begun.late_reason, begun.moved_from) == (mine.keys, "", [])
    assert (booked.lease.holder, booked.lease.note, booked.lease.expires_at) == ("alice", "demo", begun.ends_at)
    assert booked.lease.reservation_id == booked.run.reservation_id == mine.reservation_id
    assert len(booked.run.result.booking.addresses) == 2
    assert (await alice.orchestrator.ReplayRun(run_id=begun.run_id)).identical
    with pytest.raises(errors.LeaseStateConflict, match=begun.lease_id):
        await cancel(alice, mine)
    with pytest.raises(errors.NotAvailableToYou):
        await cancel(alice, after)

    first = await bob.leases.ListReservations(include_closed=True, key_prefixes=["bed/a/"], page_size=1)
    rest = await bob.leases.ListReservations(
        include_closed=True, key_prefixes=["bed/a/"], page_token=first.next_page_token
    )
    assert [each.holder for each in (*first.reservations, *rest.reservations)] == ["alice", "bob"]
    assert [each.holder for each in (await bob.leases.ListReservations()).reservations] == ["bob"]
    assert not (await bob.leases.ListReservations(key_prefixes=["bed/b/"])).reservations
    assert (await cancel(hub.admin, after)).cancelled_by == "admin"


@pytest.mark.parametrize("settings", [{"user_reservations": 2, "hide_holders": True}])
async def test_racing_requests_get_one_reservation_and_limits_hold(hub, alice, bob):
    leases = await hub.start(Service.LEASES, user_reservations=2)
    other = await hub.connect(await hub.start(Service.ORCHESTRATOR, leases_address=leases))
    racers = [alice, Actor({Service.ORCHESTRATOR: other}, bob.token)] * 10
    noon = datetime.now(UTC) + HOUR
    results = await asyncio.gather(*(reserve(each, "a", noon) for each in racers), return_exceptions=True)
    (won,) = [each for each in results if not isinstance(each, errors.LeaseUnavailable)]
    hidden = await read(bob if won.holder == "alice" else alice, won)
    assert (hidden.label, hidden.holder, hidden.note) == ("a", "", "")
    await cancel(hub.admin, won)

    both = await reserve(alice, start=noon, need=LB, bed_count=2, addresses={SUBNET: 1})
    assert ([part.label for part in both.parts], len(both.keys)) == (["a", "b"], 4)
    for error, wish in (
        (errors.InvalidArgument, {"start": -MINUTE}),
        (errors.InvalidArgument, {"tenure": {"term": "TERM_HEARTBEAT"}, "duration": None}),
        (errors.LimitExceeded, {"start": timedelta(days=91)}),
        (errors.LeaseTermExceeded, {"start": 5 * HOUR, "duration": 9 * HOUR}),
        (errors.NotAvailableToYou, {"start": 5 * HOUR, "tenure": MAINTENANCE}),
    ):
        with pytest.raises(error):
            await reserve(alice, "a", **wish)
    await reserve(alice, "a", noon + HOUR)
    with pytest.raises(errors.LimitExceeded, match="BEDKEEPER_USER_RESERVATIONS"):
        await reserve(alice, "b", noon + HOUR)
    # Both replicas try to start it.
    await pass_time(await hub.sql(), HOUR)
    assert (await started(alice, both)).parts == both.parts
    assert len((await alice.leases.ListLeases()).leases) == 1


async def test_a_heartbeat_holder_avoids_a_reservation_or_ends_before_it(hub, alice, bob, sql):
    first, second = await reserve(alice, "a", 30 * MINUTE), await reserve(alice, "a", 3 * HOUR)
    earlier = (await hold(bob)).lease
    assert (earlier.label, earlier.HasField("must_end_by")) == ("b", False)
    later = await reserve(alice, "b", 20 * MINUTE)
    with pytest.raises(errors.LeaseUnavailable, match="could have 19 min"):
        await hold(bob, "a", needed_for=HOUR)
    told = (await hold(bob, "a")).lease
    assert told.must_end_by == first.starts_at
    await cancel(alice, first)
    assert (await current(bob, told)).must_end_by == second.starts_at

    await bob.leases.ReleaseLease(lease_id=told.lease_id)
    third = await reserve(alice, "a", 25 * MINUTE)
    told = (await hold(bob, "a")).lease
    for _ in range(2):
        for lease in (earlier, told):
            await bob.leases.Heartbeat(lease_id=lease.lease_id)
        await pass_time(sql, 9 * MINUTE)
    with pytest.raises(errors.LeaseExpired, match="for a reservation"):
        await bob.leases.Heartbeat(lease_id=told.lease_id)
    await bob.leases.Heartbeat(lease_id=earlier.lease_id)
    await pass_time(sql, 7 * MINUTE)
    assert not (await started(alice, third)).late_reason
    await late(alice, later, "held by bob")
    await bob.leases.Heartbeat(lease_id=earlier.lease_id)
    await bob.leases.ReleaseLease(lease_id=earlier.lease_id)
    begun = await started(alice, later)
    assert (await alice.leases.GetLease(lease_id=begun.lease_id)).lease.expires_at == begun.ends_at


async def test_a_job_needs_its_bed_for_its_time_limit(hub, alice, bob):
    await publish(hub, manifest_of(bed("a", executor="gateway")))
    mine, dispatch = await reserve(alice, "a", 30 * MINUTE), await hub.service(Service.DISPATCH, bob)

    async def lease_for(workflow, **order):
        job = {"lease_for_job_id": "1", "acquire": {"booking": {"bed": "a"}}, "order": order}
        stream = dispatch.orchestrator.FollowRun(start={"parameters": {workflow: job}})
        return [each.answer async for each in stream][-1].lease

    with pytest.raises(errors.LeaseUnavailable, match="could have 28 min"):
        await lease_for("bed_job")
    await bob.leases.ReleaseLease(lease_id=(await lease_for("bed_observe")).lease_id)
    assert (await lease_for("bed_job", time_limit=28 * MINUTE)).must_end_by == mine.starts_at


async def test_a_short_request_takes_the_gap_while_a_long_one_waits(hub, alice, bob, sql):
    for_bob = await hub.service(Service.ORCHESTRATOR, bob)
    mine, blocker = await reserve(alice, "a"), await acquire(for_bob, A, duration=10 * MINUTE)
    long = await queue_up(for_bob, A, duration=2 * HOUR, timeout=9 * HOUR)
    assert "reserved" in long.place.reason
    short = await queue_up(for_bob, A, duration=10 * MINUTE)
    await for_bob.leases.ReleaseLease(lease_id=blocker.lease_id)
    await for_bob.leases.ReleaseLease(lease_id=(await short.granted()).lease_id)
    await acquire(for_bob, A, duration=10 * MINUTE)

    # This one fits at first. Its earmark goes when it no longer does.
    await acquire(for_bob, "bed/b/lb0", duration=5 * HOUR)
    wide = await queue_up(for_bob, alternatives=any_of([A, "bed/b/lb0"]), duration=40 * MINUTE, timeout=9 * HOUR)
    await pass_time(sql, 15 * MINUTE)
    with pytest.raises(errors.LeaseUnavailable, match="earmarked"):
        await acquire(for_bob, A, duration=MINUTE)
    await pass_time(sql, 10 * MINUTE)
    await acquire(for_bob, A, duration=MINUTE)

    await pass_time(sql, 35 * MINUTE)
    await started(alice, mine)
    await pass_time(sql, HOUR)
    assert A in (await long.granted()).keys
    await wide.leave()


async def test_an_unfit_bed_moves_a_reservation_or_makes_it_late(hub, alice, bob, sql, rack):  # noqa: F811
    mine = await reserve(alice, "a")
    with pytest.raises(errors.LeaseUnavailable, match="could have 54 min"):
        await book(bob, "a")
    with pytest.raises(errors.LeaseUnavailable) as refused:
        await reserve(bob, "a", mine.ends_at.ToDatetime(UTC))
    assert datetime.fromisoformat(refused.value.metadata["earliest_start"]) == mine.ends_at.ToDatetime(UTC) + 5 * MINUTE
    await book(bob, "a", duration=54 * MINUTE)
    await pass_time(sql, HOUR)
    await late(alice, mine, "cleaning")
    claim = await rack.claim("a")
    await rack.report(claim)
    await release(alice, await alice.orchestrator.GetRun(run_id=(await started(alice, mine)).run_id))
    await rack.see_to("a")

    any_bed, named = await reserve(alice, need=LB), await reserve(alice, "a", 3 * HOUR)
    assert any_bed.label == "a"
    with pytest.raises(errors.LeaseUnavailable, match="reserved"):
        await acquire(await hub.service(Service.ORCHESTRATOR, hub.admin), A, tenure=MAINTENANCE)
    await rack.see_to("a", FAILED, reason="no link")
    # Maintenance may go ahead of a reservation that could not start without it.
    mending = await change(hub.admin, acquire=Acquire(booking=booking_need("a"), tenure=MAINTENANCE, duration=8 * HOUR))
    await pass_time(sql, HOUR)
    moved = await started(alice, any_bed)
    assert (moved.label, moved.moved_from) == ("b", ["a"])
    await pass_time(sql, 2 * HOUR)
    await late(alice, named, "under maintenance")
    await release(hub.admin, mending)
    await pass_time(sql, HOUR)
    assert (await read(alice, named)).state == api.RESERVATION_STATE_MISSED


async def test_a_reservation_follows_manifests_freezes_and_rights(hub, alice, bob, sql):
    whole, any_bed = await reserve(alice, "a"), await reserve(bob, need=LB)
    assert any_bed.label == "b"
    dropped = await reserve(alice, "b", 9 * HOUR, request_id="once")
    grown = addressed("a", 10, device("c0", "client"))
    await publish(hub, manifest_of(grown, addressed("b", 20), addressed("c", 30), addressed("d", 40)))
    with pytest.raises(errors.LeaseUnavailable, match="reserved"):
        await book(bob, "a", need={"client": 1})
    carol = await hub.add_user("carol")
    gone, upkeep = (
        await reserve(carol, "d", duration=2 * HOUR),
        await reserve(hub.admin, "c", 2 * HOUR, tenure=MAINTENANCE),
    )
    await publish(hub, manifest_of(grown, addressed("c", 30), addressed("d", 40)))
    assert await reserve(alice, "b", dropped.starts_at.ToDatetime(UTC), request_id="once") == dropped
    await hub.admin.leases.FreezeKeys(keys=[A], reason="smoke")
    await hub.admin.identity.UpdateUser(name="carol", assignment={"features": []})
    await hub.refresh_trust()

    await pass_time(sql, HOUR)
    assert (await started(bob, any_bed)).label == "c"
    await late(hub.admin, gone, "no longer has")
    await late(alice, whole, "smoke")
    await hub.admin.leases.ThawKeys(keys=[A], reason="mended")
    assert {*(await started(alice, whole)).keys} == {A, "bed/a/c0"}
    await pass_time(sql, HOUR)
    lease = (await alice.leases.GetLease(lease_id=(await started(alice, upkeep)).lease_id)).lease
    assert lease.purpose == MAINTENANCE.purpose


async def test_dropping_or_renaming_a_reserved_bed_warns_the_admin_and_tells_the_holder(hub, alice, sql):
    mine = await reserve(alice, "a")
    await reserve(alice, "b")
    renamed = manifest_of(addressed("a2", 10), addressed("b", 20))
    for content, dry_run in ((manifest_of(addressed("b", 20)), True), (renamed, False)):
        [warning] = (await publish(hub, content, dry_run=dry_run)).warnings
        assert "alice has reserved a from" in warning.message
        assert f"bedkeeper reservation cancel {mine.reservation_id}" in warning.fix
    await pass_time(sql, HOUR)
    await late(alice, mine, "renamed or dropped")
    await publish(hub, manifest_of(addressed("a", 10), addressed("b", 20)))
    await started(alice, mine)


async def test_a_rename_keeps_a_reservation_from_no_bed_but_its_own(hub, alice, bob):
    named, by_need = await reserve(alice, "a"), await reserve(bob, need=LB)
    await publish(hub, manifest_of(addressed("a2", 10), bed("b", device("lb1")), addressed("c", 30)))
    lost = await once(alice, named, lambda now: not now.keys)
    assert reservation_status(lost).startswith("no slot (Something that it names has been renamed")
    async with aio.Client(hub.addresses[Service.ORCHESTRATOR], token=alice.token) as lab:
        assert [each.reservation_id async for each in lab.reservations.all(mine=True)] == [lost.reservation_id]
    assert not (await once(bob, by_need, lambda now: now.keys == ["bed/b/lb1"])).moved_from
    for name in ("a2", "c"):
        await book(bob, name, duration=3 * HOUR)


async def test_a_reservation_that_a_pool_shuts_out_moves_or_gives_up_its_slot(hub, alice, bob, sql):
    await publish(hub, lab_of(a="demo", b="ci"))
    sam = await member(hub, "sam", "sales")
    by_need, named = await reserve(bob), await reserve(alice, "a", 3 * HOUR)
    kept = await reserve(sam, "a", 5 * HOUR), await reserve(hub.admin, "a", 7 * HOUR)
    await set_policy(hub, pools=[DEMO], limits=[{"user": "alice", "beds": 1}])
    assert reservation_status(await once(bob, by_need, lambda now: now.label == "b")) == "reserved, moved from a"
    assert "pool demo" in (await once(alice, named, lambda now: not now.keys)).late_reason
    assert [await read(hub.admin, each) for each in kept] == [*kept]
    await release(sam, await book(sam, "a", duration=4 * HOUR))
    await cancel(alice, await reserve(alice, "b", 3 * HOUR))
    with pytest.raises(errors.LeaseUnavailable, match="reserved by bob"):
        await book(sam, "b", duration=2 * HOUR)
    [lost], [moved] = await notices_of(alice, 1), await notices_of(bob, 1)
    assert re.search(r"has lost its slot\. .* pool demo", lost.message)
    assert moved.message.endswith("has moved to b.")

    # Teams count as pools do, and a slot comes back only if it is still free.
    theirs = await reserve(sam, "a", 3 * HOUR)
    await hub.admin.identity.UpdateUser(name="alice", teams={"names": ["sales"]})
    await hub.refresh_trust()
    await late(alice, named, "booked or reserved in that span")
    await hub.admin.identity.UpdateUser(name="sam", teams={})
    await hub.refresh_trust()
    await once(sam, theirs, lambda now: not now.keys)
    assert reservation_status(await once(alice, named, lambda now: now.keys)) == "reserved"
    await pass_time(sql, 3 * HOUR)
    assert not (await started(alice, named)).late_reason


async def test_a_refusal_promises_no_free_time_that_a_reservation_takes(alice, bob):
    ends = (await book(bob, "a", duration=HOUR)).lease.expires_at.ToDatetime(UTC)
    await reserve(bob, "a", ends + 20 * MINUTE)
    with pytest.raises(errors.LeaseUnavailable, match="earliest free time") as refused:
        await book(alice, "a", duration=20 * MINUTE)
    assert datetime.fromisoformat(refused.value.metadata["free_at"]) == ends
    with pytest.raises(
        errors.LeaseUnavailable, match=r"held by bob\. .* leaves 20 min before a reservation"
    ) as refused:
        await book(alice, "a", duration=30 * MINUTE)
    assert "free_at" not in refused.value.metadata

    await reserve(bob, "a", ends, 10 * MINUTE)
    with pytest.raises(errors.LeaseUnavailable, match="leaves no time before a reservation") as refused:
        await book(alice, "a", duration=MINUTE)
    assert datetime.fromisoformat(refused.value.metadata["reserved_until"]) == ends + 10 * MINUTE
    with pytest.raises(errors.LeaseUnavailable, match="You already hold"):
        await book(bob, "a", duration=MINUTE)


async def test_a_reservation_that_has_started_takes_the_new_name_of_its_bed(hub, alice, sql):
    mine = await reserve(alice, "a")
    await pass_time(sql, HOUR)
    lease = (await alice.leases.GetLease(lease_id=(await started(alice, mine)).lease_id)).lease
    maintenance = asyncio.create_task(maintain(hub))
    await give_way(alice, lease)
    await maintenance
    await publish(hub, manifest_of(addressed("z", 10), addressed("b", 20)))
    assert (await read(alice, mine)).label == "z"


async def test_a_start_that_is_cut_short_keeps_the_next_try_out_for_seconds_only(alice, sql, monkeypatch):
    async def crash(*_):
        raise errors.OutcomeUnknown("The hub has died.")

    before_the_first_confirmation(monkeypatch, crash)
    reservation = await reserve(alice, "a")
    await pass_time(sql, HOUR)
    await eventually(lambda: sql.fetchval("SELECT count(*) FROM leases.leases"))
    first = "SELECT confirm_by - granted_at FROM leases.leases ORDER BY serial LIMIT 1"
    assert await sql.fetchval(first) == timedelta(seconds=5)
    await pass_time(sql, timedelta(seconds=5))
    await started(alice, reservation)


async def test_a_hub_that_was_down_across_a_start_makes_up_for_it(migrated_url):
    services = Service.LEASES, Service.INVENTORY
    async with running_hub(migrated_url, *services, Service.ORCHESTRATOR) as hub:
        await publish(hub, manifest_of(addressed("a", 10)))
        mine = await reserve(hub.admin, "a")
    async with running_hub(migrated_url, *services) as hub:
        sql, dying = await hub.sql(), await hub.service(Service.ORCHESTRATOR, hub.admin)
        try_once = {"alternatives": any_of(A), "run_id": "cut short", "reservation_id": mine.reservation_id}
        with pytest.raises(errors.LeaseStateConflict, match="not due"):
            await acquire(dying, **try_once)
        await pass_time(sql, HOUR + MINUTE)
        unconfirmed = await acquire(dying, **try_once)
        await pass_time(sql, 2 * MINUTE)
        await hub.start(Service.ORCHESTRATOR)
        begun = await started(hub.admin, mine)
        assert begun.lease_id != unconfirmed.lease_id
        assert (await hub.admin.orchestrator.GetRun(run_id=begun.run_id)).lease.expires_at == begun.ends_at


async def test_reservations_count_against_a_limit_where_they_overlap_and_keep_to_pools(hub, alice, bob, sql):
    await publish(hub, lab_of(a="demo", b="ci", c="ci", d="soak"))
    by_need, by_name = await reserve(bob, start=9 * HOUR), await reserve(bob, "a", start=10.25 * HOUR)
    assert by_need.label == "a"
    await set_policy(hub, pools=[DEMO, SOAK], limits=[{"user": "*", "beds": 1}])
    await once(bob, by_need, lambda now: now.moved_from)
    for start in (HOUR, 9 * HOUR):
        with pytest.raises(errors.NotAvailableToYou, match="pool demo"):
            await reserve(alice, "a", start=start)
    await cancel(alice, await reserve(alice, "d", duration=72 * HOUR))

    racing = [reserve(alice, start=2 * HOUR) for _ in range(6)]
    [mine] = [each for each in await asyncio.gather(*racing, return_exceptions=True) if not isinstance(each, Exception)]
    assert mine.label == "b"
    with pytest.raises(errors.QuotaExceeded, match=r"and have 1 at .* UTC: b\."):
        await book(alice, "c", duration=3 * HOUR)
    short = await book(alice, "c", duration=HOUR)
    with pytest.raises(errors.QuotaExceeded):
        await reserve(alice, "d", start=HOUR / 2)
    with pytest.raises(errors.QuotaExceeded):
        await change(alice, extend={"lease_id": short.lease.lease_id, "duration": 2 * HOUR})
    await release(alice, short)
    gift = await book(bob, "c", duration=3 * HOUR)
    with pytest.raises(errors.QuotaExceeded):
        await bob.leases.TransferLease(lease_id=gift.lease.lease_id, to_user="alice")
    await release(bob, gift)
    waiter = await waiting(hub, alice, "c", duration=3 * HOUR)
    await cancel(alice, mine)
    await release(alice, await done(waiter))

    # A heartbeat lease has no end to compare, so the limit is checked again at the start.
    held = await hold(alice, "c", ttl=2 * HOUR)
    mine = await reserve(alice, "b", start=2.5 * HOUR)
    await pass_time(sql, 1.5 * HOUR)
    await alice.leases.Heartbeat(lease_id=held.lease.lease_id)
    await pass_time(sql, 1.25 * HOUR)
    await late(alice, mine, "You may hold 1 bed")
    await release(alice, held)
    await started(alice, mine)

    await pass_time(sql, 6.5 * HOUR)
    assert (await started(bob, by_need)).label in "bc"
    await pass_time(sql, 1.25 * HOUR)
    await late(bob, by_name, "pool demo")
