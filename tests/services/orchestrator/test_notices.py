"""Notices, from the records that they follow from to a webhook and a mail server."""

import asyncio
import logging
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from bedkeeper import errors
from bedkeeper.api.orchestrator.v1 import notice_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper_common.callers import Service
from bedkeeper_common.cleaning import run_chore
from bedkeeper_common.database import connect
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_orchestrator.notices import collecting, delivering, sending
from bedkeeper_orchestrator.notices.store import NoticeStore
from tests.support.booking import LAB, LB, bed, book, booking_need, change, manifest_of, publish, release
from tests.support.hub import running_hub
from tests.support.joined import an_endpoint, invite, join
from tests.support.lab_hosts import joined, served_bed
from tests.support.leasing import HOUR, MAINTENANCE, pass_time
from tests.support.receivers import SECRET, running_mailbox, running_webhook
from tests.support.waiting import eventually

NASTY = "<b>smoke</b> @everyone\r\nBcc: eve@lab.test \x1b[2J"


@pytest.fixture
async def hub(migrated_url, monkeypatch):
    for module, name in ((collecting, "EVENT_PERIOD"), (collecting, "STATE_PERIOD"), (delivering, "PERIOD")):
        monkeypatch.setattr(module, name, timedelta(milliseconds=100))
    # A try that times out is repeated, though it may have arrived. These tests count arrivals, on any machine.
    monkeypatch.setattr(sending, "TRY_TIMEOUT", HOUR)
    monkeypatch.setattr(delivering, "CLAIM", 2 * HOUR)
    services = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)
    async with running_hub(migrated_url, *services, hide_holders=True) as hub:
        await publish(hub, LAB)
        yield hub


@pytest.fixture
def hook():
    with running_webhook() as hook:
        yield hook


@pytest.fixture
async def box():
    async with running_mailbox() as box:
        yield box


async def add_hook(hub, hook, name="hook", **fields):
    await hub.admin.notices.PutDestination(name=name, url=hook.url, secret=SECRET, **fields)


async def notices_of(actor, count=0, **fields):
    """Oldest first, once there are at least so many."""

    async def enough():
        found = (await actor.notices.ListNotices(**fields)).notices
        return len(found) >= count and [list(reversed(found))]

    return (await eventually(enough, f"{count} notices"))[0]


async def all_sent(sql):
    await eventually(lambda: sql.fetchval("SELECT NOT EXISTS (SELECT FROM orchestrator.deliveries)"), "the deliveries")


async def freeze(hub, reason="look"):
    await hub.admin.leases.FreezeKeys(keys=["bed/bed-c/lb0"], reason=reason)


async def test_each_notice_reaches_a_webhook_and_a_mail_server_once_from_two_replicas(
    hub, alice, bob, sql, hook, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "bedkeeper")
    await hub.start(Service.ORCHESTRATOR)
    async with running_mailbox() as box, running_mailbox() as html_box:
        await add_hook(hub, hook)
        await hub.admin.notices.PutDestination(name="mail", url=box.url)
        html = {"url": f"{html_box.url}&format=html", "kinds": [api.NOTICE_KIND_LEASE_FORCED_OUT]}
        await hub.admin.notices.PutDestination(name="html", **html)
        # First, since a notice's id follows from its event's time, and this moves the times of past events.
        await book(alice, "bed-b", duration=timedelta(minutes=20))
        await pass_time(sql, timedelta(minutes=16))
        await notices_of(alice, 1)
        first = await book(alice, "bed-a", duration=HOUR)
        await bob.orchestrator.StartWait(acquire=Acquire(booking=booking_need("bed-a"), wait={"timeout": 3 * HOUR}))
        await hub.admin.leases.ForceReleaseLease(lease_id=first.lease.lease_id, reason=NASTY)
        await notices_of(bob, 1)
        maintenance = Acquire(
            booking=booking_need("bed-a", for_maintenance=True), tenure=MAINTENANCE, wait={"timeout": 3 * HOUR}
        )
        await hub.admin.orchestrator.StartWait(acquire=maintenance)
        await freeze(hub)
        await hub.admin.orchestrator.ReportBed(bed="bed-d", reason="port 3 is dead")
        await sql.execute("""
            UPDATE identity.tokens SET issued_at = now() - interval '87 days', expires_at = now() + interval '3 days'
            WHERE subject = 'bob'
        """)
        await joined(hub, "rack-1", tmp_path)
        await sql.execute("UPDATE identity.agents SET is_serving = false")

        seen = {"alice": await notices_of(alice, 2), "bob": await notices_of(bob, 3)}
        seen["admin"] = await notices_of(hub.admin, 3)
        await all_sent(sql)

    assert sorted((each["data"]["user"], each["type"], each["data"]["beds"]) for each in hook.taken) == [
        ("", "notice.agent_gone", []),
        ("", "notice.bed_frozen", ["bed-c"]),
        ("", "notice.bed_unhealthy", ["bed-d"]),
        ("alice", "notice.booking_ending", ["bed-b"]),
        ("alice", "notice.lease_forced_out", ["bed-a"]),
        ("bob", "notice.maintenance_asks", ["bed-a"]),
        ("bob", "notice.token_expiring", []),
        ("bob", "notice.wait_granted", ["bed-a"]),
    ]
    assert sorted((mail.to, mail.parts["plain"].split()[-1]) for mail in box.mails) == sorted(
        ([f"{name}@lab.test"], notice.notice_id) for name, notices in seen.items() for notice in notices
    )
    assert seen["alice"][1].message == (
        "alice's lease on bed-a was forced out by admin (<b>smoke</b> @everyone  Bcc: eve@lab.test  [2J)."
    )
    [forced] = html_box.mails
    assert forced.subject == "Bedkeeper: lease forced out"
    assert "&lt;b&gt;smoke" in forced.parts["html"]
    assert "@everyone" not in forced.parts["html"]
    said = repr([vars(record) for record in caplog.records]) + str(await hub.admin.notices.ListDestinations())
    assert "PutDestination" in said
    assert not [secret for secret in (SECRET, "hook-path", "lab@lab.test") if secret in said]


async def test_an_agent_is_gone_once_when_it_stops_and_not_while_it_starts(hub):
    agents = hub.with_token("").agents

    async def starts_or_stops(secret):
        await agents.AnnounceAgent(agent_secret=secret, endpoint=an_endpoint(), is_serving=False)

    await agents.JoinAgent(code_secret=await invite(hub, "new"), agent_secret=bytes(32), endpoint=an_endpoint())
    await starts_or_stops(bytes(32))
    restarted, last = await join(hub, "restarted"), await join(hub, "last")
    await starts_or_stops(restarted.secret)
    await notices_of(hub.admin, 1)
    await starts_or_stops(restarted.secret)
    await starts_or_stops(last.secret)

    async def named():
        names = [notice.agent for notice in await notices_of(hub.admin)]
        return "last" in names and names

    assert await eventually(named, "the last agent's notice") == ["restarted", "last"]


async def test_extending_a_booking_moves_its_warning_and_a_muted_kind_is_not_sent(hub, alice, bob, sql, hook):
    await add_hook(hub, hook, kinds=[api.NOTICE_KIND_BOOKING_ENDING])
    assert (await bob.notices.MuteNotices(mute=[api.NOTICE_KIND_BOOKING_ENDING])).muted
    booked, _ = await book(alice, "bed-a", duration=HOUR), await book(bob, "bed-b", duration=HOUR)
    await book(alice, "bed-d", duration=2 * HOUR + timedelta(minutes=30))
    await freeze(hub)
    await pass_time(sql, timedelta(minutes=50))
    [warning] = await notices_of(alice, 1, current_within=timedelta(microseconds=1))
    extended = await change(alice, extend={"lease_id": booked.lease.lease_id, "duration": HOUR})
    assert extended.lease.expires_at.seconds - warning.due_at.seconds == HOUR.total_seconds()

    async def is_withdrawn():
        return not await notices_of(alice, current_within=HOUR)

    await eventually(is_withdrawn)
    await pass_time(sql, timedelta(minutes=58))
    old, new = await notices_of(alice, 2)
    assert (old.is_outdated, new.is_outdated, new.lease_id) == (True, False, booked.lease.lease_id)
    assert new.due_at == (await alice.leases.GetLease(lease_id=new.lease_id)).lease.expires_at
    await notices_of(hub.admin, 1)
    await all_sent(sql)
    assert [each["data"]["notice_id"] for each in hook.taken] == [old.notice_id, new.notice_id]
    assert await notices_of(bob) == []

    await sql.execute("UPDATE orchestrator.notices SET created_at = now() - interval '31 days'")
    async with connect(DatabaseSettings(database_url=hub.database_url), Service.ORCHESTRATOR) as database:
        await run_chore(NoticeStore(database).delete_old)
    assert await notices_of(alice) == [new], "one that stands is kept, or it would be sent again"


async def test_a_reservation_is_told_of_when_it_is_near_has_moved_is_late_and_was_missed(
    hub, alice, bob, sql, hook, box
):
    await add_hook(hub, hook)
    kinds = [api.NOTICE_KIND_RESERVATION_NEAR, api.NOTICE_KIND_RESERVATION_MOVED, api.NOTICE_KIND_RESERVATION_LATE]
    await hub.admin.notices.PutDestination(name="mail", url=box.url, kinds=kinds)

    async def reserve(actor, name="", start=HOUR, **wanted):
        acquire = Acquire(booking=booking_need(name, **wanted), duration=HOUR)
        return (await actor.orchestrator.Reserve(acquire=acquire, starts_at=datetime.now(UTC) + start)).reservation

    await publish(hub, manifest_of(*map(bed, "xyz")))
    named, by_need = await reserve(alice, "x"), await reserve(bob, need=LB)
    await reserve(alice, "x", start=9 * HOUR)
    await pass_time(sql, timedelta(minutes=50))
    [near], _ = await notices_of(alice, 1), await notices_of(bob, 1)
    assert (near.kind, near.reservation_id) == (api.NOTICE_KIND_RESERVATION_NEAR, named.reservation_id)
    await hub.admin.leases.FreezeKeys(keys=[*named.keys, *by_need.keys], reason="smoke")
    await pass_time(sql, timedelta(minutes=11))
    (_, late), (_, moved) = await notices_of(alice, 2), await notices_of(bob, 2)
    assert (late.kind, "is late" in late.message, "smoke" in late.message) == (
        api.NOTICE_KIND_RESERVATION_LATE,
        True,
        True,
    )
    granted = (await bob.leases.GetLease(lease_id=moved.lease_id)).lease.label
    assert moved.message == f"bob's reservation of {by_need.label} has moved, and has started on {granted}."
    await pass_time(sql, timedelta(minutes=59))
    assert "has ended without starting" in (await notices_of(alice, 3))[2].message
    await all_sent(sql)
    assert sorted(each["type"] for each in hook.taken if each["data"]["reservation_id"]) == [
        f"notice.reservation_{kind}" for kind in ("late", "late", "moved", "near", "near")
    ]
    told = [*await notices_of(alice), *await notices_of(bob)]
    assert sorted((mail.to, mail.parts["plain"].split()[-1]) for mail in box.mails) == sorted(
        ([f"{notice.user}@lab.test"], notice.notice_id) for notice in told
    )


async def test_a_holder_hears_what_was_done_without_them_and_is_given_no_false_deadline(hub, alice, bob, sql):
    for actor, start in ((alice, 5 * HOUR), (hub.admin, 7 * HOUR)):
        acquire = Acquire(booking=booking_need("bed-a"), duration=HOUR)
        reserved = await alice.orchestrator.Reserve(acquire=acquire, starts_at=datetime.now(UTC) + start)
        await actor.leases.CancelReservation(reservation_id=reserved.reservation.reservation_id)
    [cancelled] = await notices_of(alice, 1)
    assert (cancelled.kind, cancelled.reservation_id) == (
        api.NOTICE_KIND_RESERVATION_CANCELLED,
        reserved.reservation.reservation_id,
    )
    assert cancelled.message.endswith("UTC was cancelled by admin.")

    await book(bob, "bed-b", duration=3 * HOUR)
    for name in ("bed-b", "bed-c"):
        need = booking_need(name, for_maintenance=True)
        acquire = Acquire(booking=need, tenure=MAINTENANCE, duration=HOUR, wait={"timeout": 3 * HOUR})
        await hub.admin.orchestrator.StartWait(acquire=acquire)
    [asks] = await notices_of(bob, 1)
    assert (asks.message.endswith("Yield or release it when you can."), asks.HasField("due_at")) == (True, False)

    async def has_bed():
        return await sql.fetchval("SELECT count(*) FROM leases.leases WHERE label = 'bed-c' AND confirm_by IS NULL")

    async def expired():
        return [each for each in await notices_of(hub.admin) if each.kind == api.NOTICE_KIND_MAINTENANCE_EXPIRED]

    await eventually(has_bed)
    await pass_time(sql, timedelta(minutes=61))
    assert [(each.user, each.beds) for each in await eventually(expired)] == [("admin", ["bed-c"])]
    assert await notices_of(alice) == [cancelled]


async def test_a_dead_destination_delays_no_other_and_a_failed_try_is_repeated(hub, alice, sql, hook):
    with running_webhook() as hung, running_webhook() as broken:
        hung.answering.clear()
        broken.status = 302
        for name, each in (("hook", hook), ("hung", hung), ("broken", broken)):
            await add_hook(hub, each, name)
        await freeze(hub)
        await eventually(lambda: hung.tried and broken.tried)
        await release(alice, await book(alice, "bed-a"))
        await freeze(hub, "again")
        await eventually(lambda: len(hook.taken) == 2 and len(broken.tried) >= 2)
        listed = (await hub.admin.notices.ListDestinations()).destinations
        assert (listed[0].waiting, listed[0].failure, listed[2].waiting) == (2, "It answered HTTP 302.", 2)
        metrics = {each.name: each.samples for each in await hub.apps[Service.ORCHESTRATOR].read_state()}
        assert [each.value for each in metrics["bedkeeper_notices_waiting"] if "hung" in each.labels.values()] == [2]
        await hub.admin.notices.RemoveDestination(name="hung")
        broken.status = 200
        await all_sent(sql)
    assert sorted(map(str, broken.taken)) == sorted(map(str, hook.taken))


def test_tries_slow_down_and_end_after_three_days():
    pauses = [delivering.back_off(tries, HOUR).total_seconds() for tries in (1, 2, 3, 11, 5000)]
    assert pauses == [5, 10, 20, 3600, 3600]
    assert delivering.back_off(80, timedelta(days=3, seconds=1)) is None
    assert delivering.back_off(1, timedelta(days=9)), "the hub was off"


async def test_history_from_before_the_upgrade_is_not_news(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY) as hub:
        await freeze(hub, "old")
        await (await hub.sql()).execute("UPDATE orchestrator.notice_cursor SET since = now()")  # As the migration does.
        await freeze(hub, "new")
        await hub.start(Service.ORCHESTRATOR)
        assert [each.message for each in await notices_of(hub.admin, 1)] == ["bed-c was frozen by admin: new"]


async def test_a_wrong_destination_is_refused_without_quoting_it(hub, hook):
    for url, secret, words in (
        ("hunter2", "", "starts with a scheme"),
        (hook.url, "whsec_aHVudGVyMg==", "24 to 64"),
        ("http://127.0.0.1:hunter2/", SECRET, "host and port"),
        ("nosuchscheme://hunter2@127.0.0.1:1", "", "Apprise does not take"),
        ("json://127.0.0.1:1/hunter2", SECRET, "Only a webhook"),
    ):
        with pytest.raises(errors.InvalidArgument, match=words) as refusal:
            await hub.admin.notices.PutDestination(name="x", url=url, secret=secret)
        assert "hunter2" not in refusal.value.message
    assert not (await hub.admin.notices.ListDestinations()).destinations
    with pytest.raises(errors.NotFound):
        await hub.admin.notices.TestDestination(name="x")


async def test_an_agent_reads_only_the_notices_about_a_lease_on_its_own_device(hub, alice, sql, tmp_path):
    await publish(hub, manifest_of(served_bed("own", "rack-1"), served_bed("other", "rack-2")))
    rack = await joined(hub, "rack-1", tmp_path)
    own, other = [(await book(alice, name, duration=HOUR)).lease.lease_id for name in ("own", "other")]
    await sql.execute("""
        UPDATE identity.tokens SET issued_at = now() - interval '87 days', expires_at = now() + interval '3 days'
        WHERE subject = 'alice'
    """)
    await pass_time(sql, timedelta(minutes=50))
    await notices_of(alice, 3)
    assert len(await notices_of(alice, session_lease_id=own)) == 2

    async def read(lease_id):
        asked = {"user": "alice", "key": "bed/own/lb0", "current_within": HOUR}
        return [each.beds for each in (await rack.lab_host.ReadNotices(lease_id=lease_id, **asked)).notices]

    assert (await read(own), await read(other), await read("")) == ([["own"]], [], [])


async def test_the_hub_loads_no_library_for_destinations_until_one_needs_it():
    check = "import sys, bedkeeper_orchestrator.main; assert not {'apprise', 'httpx2'} & set(sys.modules)"
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", check], check=True)
