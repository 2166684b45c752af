"""A bed's page in headless Chromium, while the lab changes under it."""

import os
import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from bedkeeper import errors
from bedkeeper.contract.lease_words import event_words
from bedkeeper_common.settings import DatabaseSettings
from bedkeeper_leases.closing import close_lab
from tests.support.agent import running_agent
from tests.support.board import MARKUP, PHONE, buttons, enter, fits_a_phone, make_stale, says, send, stops_saying
from tests.support.booking import bed, device
from tests.support.compose import unknown_job

RELAY = '#!/bin/sh\nif [ "$1" = status ]; then exec cat state; fi\necho "$1" | tee -a calls > state\n'


def card(page, heading):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=heading, exact=True))


async def test_a_technician_waits_until_the_holder_yields_and_the_holder_until_it_resumes(compose, visit):
    with compose.alice.client() as alice:
        booking = alice.book("bed-b", duration="90m", addresses=1, note=MARKUP)
        holder, mia = (
            await visit(compose.alice, "/bed?name=bed-b"),
            await visit(compose.mia, "/bed?name=bed-b", "Asia/Tokyo"),
        )
        await says(holder, "Your lease", MARKUP, re.compile(r"Addresses\s*198\.51\.100\.\d+/24"))
        second_tab = await mia.context.new_page()
        await second_tab.goto("/bed?name=bed-b")
        await make_stale(second_tab)
        await send(mia, "Request maintenance", wait="10m", note="new cable")
        await says(mia, "Do not touch yet", re.compile(r"alice holds it until [\d :-]+ JST"), "which is sooner")
        assert "UTC" not in await mia.locator("main").inner_text()
        await send(second_tab, "Request maintenance")
        await says(second_tab, "Nothing was changed")
        assert len(list(alice.leases.queue())) == 1

        await says(holder, "mia is waiting to do maintenance")
        await enter(holder, holder.get_by_role("button", name="Yield"))
        await says(holder, "It has yielded to maintenance", "Do not touch it", "mia\u2019s maintenance")
        await expect(buttons(holder)).to_have_text(["Extend", "Share", "Release"])
        await says(mia, "Safe now", "Your maintenance")
        await stops_saying(mia, "Do not touch yet")
        await fits_a_phone(mia)
        await make_stale(mia)
        await expect(mia.get_by_role("heading", name="Safe now")).to_be_hidden()
        await send(mia, "Release")
        await stops_saying(holder, "It has yielded", "mia\u2019s maintenance")
        await mia.go_back()
        await says(mia, "alice\u2019s lease")
        await stops_saying(mia, "Safe now")
        alice.release(booking)
    await stops_saying(holder, "Your lease")
    assert await holder.locator("img").count() == 0


async def test_a_stale_page_does_nothing_but_what_it_said(compose, visit):
    page, admins = await visit(compose.alice, "/bed?name=bed-c"), await visit(compose.admin, "/bed?name=bed-c")

    async def refused(page, button, change, why, **fields):
        await page.goto("/bed?name=bed-c")
        await page.get_by_role("button", name=button, exact=True).wait_for()
        await page.evaluate("() => { window.fetch = () => new Promise(() => {}) }")
        changed = change()
        await send(page, button, **fields)
        await says(page, "Nothing was changed", why)
        await expect(buttons(page)).to_have_count(0)
        return changed

    with compose.alice.client() as alice, compose.mia.client() as mia, compose.admin.client() as admin:
        first = alice.book("bed-c")
        wait = mia.waits.book("bed-c", maintenance=True, wait="5m")
        await refused(page, "Yield", lambda: mia.waits.cancel(wait), "Nobody is asking for bed-c any more")
        second = await refused(
            page, "Release", lambda: alice.release(first) and alice.book("bed-c"), "released by alice"
        )
        await refused(page, "Extend", lambda: alice.leases.transfer(second, "mia"), "mia holds it")
        third = await refused(
            admins,
            "Force release",
            lambda: mia.release(second.lease_id) and alice.book("bed-c"),
            "ended already",
            reason="x",
        )
        assert [each.lease_id for each in admin.leases.live()] == [third.lease_id]

        await admins.goto("/bed?name=bed-c")
        await send(admins, "Freeze", reason="smoke")
        await says(admins, "alice keeps the lease on bed-c, but can no longer use it")
        await send(admins, "Freeze")
        await page.goto("/bed?name=bed-c")
        await says(page, re.compile("Frozen by admin at .*: smoke"), "An admin can thaw it", "Do not touch it")
        await expect(page.get_by_role("button", name="Thaw")).to_have_count(0)
        await refused(
            admins, "Thaw", lambda: admin.thaw("bed-c", "aired") and admin.freeze("bed-c", "fire"), ": fire", reason="x"
        )
        await admins.goto("/bed?name=bed-c")
        await send(admins, "Thaw", reason="put out")
        await stops_saying(page, "Do not touch it")

        alice.report("bed-c", "it hums")
        await refused(
            admins, "Check now", lambda: alice.report("bed-c", "it sparks"), "did not show: reported: it sparks"
        )
        await admins.goto("/bed?name=bed-c")
        await send(admins, "Check now")
        assert not admin.bed("bed-c").status.health.reason

        alice.release(third)
        with alice.hold("bed-c"):
            await admins.goto("/request-maintenance?bed=bed-c")
            await says(admins, "The lease of alice on bed-c is forced out unless it yields")
            await page.goto("/bed?name=bed-c")
            await send(page, "Release")
            await says(page, f"That interrupts the process {os.getpid()} on")


async def test_only_dispose_frees_the_bed_of_an_unknown_job_and_an_override_is_not_called_safe(compose, visit):
    job = unknown_job(compose)
    mia, page = await visit(compose.mia, "/bed?name=bed-a"), await visit(compose.admin, "/bed?name=bed-a")
    await says(mia, "A thaw does not free the bed")
    await expect(buttons(mia)).to_have_text(["Book", "Report as broken"])
    await expect(buttons(page)).to_have_text(["Dispose", "Book", "Override", "Report as broken"])
    await expect(page.locator("svg text.listener")).to_have_text(["192.0.2.10 listener", "2001:db8:a::10 listener"])
    await expect(page.locator("svg text.blind")).to_have_text(["192.0.2.74 blind"])
    await send(page, "Override", reason="to look")
    await says(page, f"The job {job.job_id[:8]} of alice will give no verdicts")
    await send(page, "Override")
    await says(page, "Your maintenance", "Do not touch yet", "A job may be running on lb0")
    await send(page, "Dispose", reason="nobody touched it")
    await send(page, "Dispose")
    await says(page, "Safe now", "Do not touch chamber")


async def test_a_shared_device_is_held_through_its_bed_and_the_history_is_the_commands(compose, publish, visit):
    name = "<b>&x=1#?.."
    beds = (bed(each, device("<i>lb", build=MARKUP), uses=["scope"]) for each in ("rack-7", name))
    publish(*beds, shared=[device("scope", "oscilloscope")])
    with compose.alice.client() as alice, compose.admin.client() as admin:
        booking = alice.book("rack-7")
        reservation = alice.reservations.book(name, at=datetime.now(UTC) + timedelta(days=1), note=MARKUP)
        page = await visit(compose.alice, "/bed?name=rack-7")
        await says(page, "Your lease")
        await page.get_by_role("row").filter(has_text=MARKUP).filter(has_text="reserved").wait_for()
        await expect(page.get_by_role("link", name="Its calendar")).to_have_attribute("href", "/calendar?bed=rack-7")
        await page.goto(f"/bed?{urlencode({'name': name})}")
        alice.reservations.cancel(reservation)
        await says(page, name, "<i>lb", "scope is held through rack-7", "by you")
        await expect(buttons(page)).to_have_text(["Book"])
        assert await page.locator("img, b, i").count() == 0

        await card(page, "Shared devices").get_by_role("link").click()
        await enter(page, page.get_by_label("Extend by"), "30m")
        await says(page, re.compile(r"in 2 h 2\d min"))
        await enter(page, page.get_by_label("Transfer to"), "bob")
        await says(page, "bob\u2019s lease")
        for number in range(17):
            admin.freeze("rack-7", f"fault {number}")
            admin.thaw("rack-7", MARKUP)
        admin.leases.force_release(booking, "over")
        told = [event_words(each) for each in alice.leases.history(key_prefix="bed/rack-7/")]
    assert told[0] == "forced out by admin (over)"
    await says(page, told[0])
    assert [each.partition(",")[0] for each in await page.locator(".timeline title").all_text_contents()] == [
        "alice",
        "bob",
    ]
    await page.set_viewport_size(PHONE)
    labels = [await each.bounding_box() for each in await page.locator(".timeline text:visible").all()]
    assert len(labels) == 3
    assert all(one["x"] + one["width"] < other["x"] for one, other in pairwise(labels))
    await page.get_by_role("link", name="Whole history").click()
    await expect(page.locator("[data-label=Event]")).to_contain_text(told[:50])
    await fits_a_phone(page)
    await page.get_by_role("link", name="Older events").click()
    await expect(page.locator("[data-label=Event]")).to_contain_text(told[50:])
    holders = await page.locator("[data-label=Holder]").all_inner_texts()
    assert (holders[-1], "bob" in holders, await page.locator("img").count()) == ("alice", True, 0)


async def test_a_colleague_gets_the_commands_and_the_power_until_the_share_ends(compose, publish, visit):
    ssh = {"host": "127.0.0.1", "port": 1, "user": "admin", "secret": "never-stored"}
    ports = {"eth0": {"link": "uplink"}}
    switched = device("dut", "board", power={"program": "relay", "off_time": "0.1s"}, interfaces=ports)
    with running_agent(compose, "power-rack") as agent, compose.alice.client() as alice:
        (programs := agent.state / "power-programs").mkdir(exist_ok=True)
        (programs / "relay").write_text(RELAY)
        (programs / "relay").chmod(0o755)
        try:
            publish(
                bed("rack 9", switched, device("lb0", ssh=ssh, platform="linux", interfaces=ports), agent=agent.name)
            )
            alice.book("rack 9")
            holder, bob = await visit(compose.alice, "/bed?name=rack+9"), await visit(compose.bob, "/bed?name=rack+9")
            await says(bob, "It needs a lease of this bed", "dut eth0 to lb0 eth0")
            await send(holder, "Share", user="bob")
            await says(bob, "shared with you", "bedkeeper ssh 'rack 9/lb0'")
            await stops_saying(bob, "bedkeeper console")
            await fits_a_phone(holder)
            await send(bob, "Cycle")
            await says(bob, "switches rack 9/dut off and on again", "whatever alice may be doing")
            assert not (programs / "calls").exists()
            await send(bob, "Switch the power")
            await says(bob, "it was on")

            await send(holder, "Release")
            await says(holder, "whatever bob may be doing")
            await holder.get_by_role("link", name="Leave it as it is").click()
            await send(holder, "Unshare bob")
            await send(holder, "Unshare")
            await send(bob, "Off")
            await says(bob, "Nothing was changed", "neither yours nor shared with you")
            assert (programs / "calls").read_text().split() == ["off", "on"]
        finally:
            compose.release_everything()
            publish(bed("bed-a"))
            compose.admin.ok("agent", "remove", agent.name)


async def test_reopen_opens_one_bed_of_a_closed_lab_for_an_admin_and_only_once(compose, visit):
    await close_lab(DatabaseSettings(database_url=compose.database_url))
    with compose.admin.client() as admin, compose.alice.client() as alice:
        try:
            page, hers = await visit(compose.admin, "/bed?name=bed-c"), await visit(compose.alice, "/bed?name=bed-c")
            await says(hers, "restored from a snapshot", "An admin reopens it")
            await expect(hers.get_by_role("button", name="Reopen")).to_have_count(0)
            await send(page, "Reopen", reason="nobody is on it")
            await stops_saying(hers, "restored from a snapshot")
            await expect(page.get_by_role("button", name="Reopen")).to_have_count(0)
            await send(hers, "Book")
            await says(hers, "Your lease")
            with pytest.raises(errors.LeaseUnavailable, match="closed"):
                alice.book("bed-d")
            await page.goto("/bed?name=bed-d")
            await make_stale(page)
        finally:
            admin.reopen(reason="asked everyone")
    await send(page, "Reopen", reason="late")
    await says(page, "Nothing was changed", "reopened already")
