"""The list of beds, its search and its booking, in headless Chromium in front of the Compose file's hub."""

import asyncio
import re

from playwright.async_api import expect

from bedkeeper_simulation import devices
from tests.support.board import MARKUP, enter, fits_a_phone, make_stale, row, says, send, stops_saying
from tests.support.booking import bed, device, manifest_of
from tests.support.waiting import eventually

SOUTH = "/beds?labels=site%3Dsouth"


def best_match(page):
    return page.locator("section.best")


async def test_the_list_follows_the_lab_and_filters_and_pages_cover_all_of_it(compose, visit):
    name = "<b>&x=1#?.."
    odd = bed(name, device("<i>lb", build=MARKUP), labels={"a": MARKUP})
    page = await visit(compose.alice, "/beds", zone="Asia/Tokyo")
    with compose.admin.client() as admin, compose.bob.client() as bob:
        usual = admin.documents.get("beds").content
        try:
            racks = [bed(f"rack-{number}", device("lb0")) for number in range(1, 121)]
            admin.documents.put("beds", manifest_of(odd, *racks))
            await page.get_by_label("Labels").fill("half typed")
            bob.book(name, duration="90m", note=MARKUP)
            bob.book("rack-110")
            await expect(row(page, name)).to_contain_text(re.compile(r"held\s+bob for.*JST\s*1 h \d+ min left", re.S))
            await expect(row(page, name)).to_contain_text(MARKUP)
            await expect(page.get_by_label("Labels")).to_have_value("half typed")
            await expect(page.get_by_role("rowheader")).to_have_text([name, *(f"rack-{n}" for n in range(1, 50))])
            assert await page.locator("img, b, i").count() == 0
            await fits_a_phone(page)
            for link, first in (("Next", 50), ("Next", 100), ("Previous", 50)):
                await page.get_by_role("link", name=f"{link} page").click()
                await expect(page.get_by_role("rowheader").first).to_have_text(f"rack-{first}")

            await enter(page, page.get_by_label("Holder"), "bob")
            await expect(page.get_by_role("rowheader")).to_have_text([name, "rack-110"])
            await page.locator("[name=state]").select_option("free")
            await send(page, "Search", holder="", name="K-11")
            free = [f"rack-{number}" for number in (11, *range(111, 120))]
            await expect(page.get_by_role("rowheader")).to_have_text(free)
            listed = compose.alice.json("bed", "list", "--name", "K-11", "--state", "free")
            assert [each["bed"] for each in listed["beds"]] == free
            bob.book("rack-11")
            await expect(page.get_by_role("rowheader")).to_have_text(free[1:])
            await page.locator("[name=health]").select_option("unhealthy")
            await send(page, "Search")
            await says(page, "No bed passes these filters")
        finally:
            compose.release_everything()
            admin.documents.put("beds", usual)


async def test_a_row_shows_drift_and_a_lost_right_is_not_an_empty_lab(compose, visit):
    lb0 = compose.gateway.bed.device("lb0")
    with compose.admin.client() as admin:
        try:
            devices.edit(lb0, build="Edge_9")
            admin.jobs.wait(admin.jobs.observe("bed-a"))
            page = await visit(compose.user("fay"), "/beds")
            await expect(row(page, "bed-a")).to_contain_text(re.compile(r"Edge_9\s*drift\s*declared Edge_10_6_2"))
        finally:
            devices.edit(lb0, build="Edge_10_6_2")
            admin.jobs.wait(admin.jobs.observe("bed-a"))
        admin.users.update("fay", features=[])
    await says(page, "You do not have the beds feature")


async def test_a_search_points_at_a_slip_and_carries_through_to_a_booking(compose, visit):
    page = await visit(compose.alice, "/beds?devices=oscilloscope")
    await expect(page.get_by_role("alert")).to_contain_text("has no oscilloscope")
    await send(page, "Search", devices="", where="site=>north")
    await expect(page.get_by_role("alert")).to_contain_text("malformed at character 6")
    await expect(page.locator("mark")).to_have_text(">")
    await send(page, "Search", devices="load-balancer, client", build="Edge_10_6_2", where="site in (north,south)")
    await expect(page.get_by_role("rowheader")).to_have_text(["bed-a", "bed-c"])
    await fits_a_phone(page)
    with compose.alice.client() as alice:

        def booked():
            [lease] = alice.leases.live()
            need = alice.run(lease.run_id).run.parameters.bed_booking.acquire.booking.need
            assert (need.build, list(need.where)) == ("Edge_10_6_2", ["site in (north,south)"])
            alice.release(lease)
            return sorted(key.removeprefix("bed/") for key in lease.keys)

        await send(page, "Book as it is", row(page, "bed-c"))
        assert booked() == ["bed-c/client0", "bed-c/lb0"]
        await page.go_back()
        await send(page, "Book", best_match(page), addresses="1")
        assert booked()[:2] == ["bed-a/client0", "bed-a/lb0"]
        await page.go_back()
        await page.get_by_role("link", name="bed-c").click()
        await send(page, "Book")
        await says(page, "Nothing was changed", "use “Take another build”")
        await send(page, "Book", allow_upgrade=True)
        assert booked() == ["bed-c/client0", "bed-c/lb0"]


async def test_the_best_match_takes_one_bed_however_often_its_form_is_sent(compose, board, visit):
    page = await visit(compose.alice, "/beds?devices=load-balancer")
    form = await best_match(page).locator("form").evaluate("form => Object.fromEntries(new FormData(form))")

    async def resend():
        answer = await page.request.post("/book", form=form, headers={"Origin": board}, max_redirects=0)
        return answer.headers["location"]

    click = best_match(page).get_by_role("button").dblclick()
    _, *went_to = await asyncio.gather(click, resend(), resend())
    await says(page, "Your lease")
    with compose.alice.client() as alice:
        went_to.append(await resend())
        [lease] = alice.leases.live()
    assert {*went_to, page.url.removeprefix(board)} == {f"/bed?name={lease.label}"}


async def test_two_tabs_share_one_place_that_outlasts_a_restart_and_a_stale_withdraw_releases_nothing(compose, visit):
    page = await visit(compose.alice, SOUTH)
    tab, stale = await page.context.new_page(), await page.context.new_page()
    await tab.goto(SOUTH)
    with compose.bob.client() as bob, compose.alice.client() as alice:
        booking = bob.book("bed-c")
        await asyncio.gather(*(send(each, "Book", best_match(each), wait="10m", note=MARKUP) for each in (page, tab)))
        assert [each.user for each in bob.leases.queue()] == ["alice"]
        assert sorted([await each.locator("h1").inner_text() for each in (page, tab)]) == [
            "Beds",
            "Nothing was changed",
        ]
        restarted = [*compose.processes["orchestrator"], *compose.processes["board"]]
        for process in restarted:
            process.kill()
        for process in [each.start() for each in restarted]:
            await asyncio.to_thread(process.await_words)
        await asyncio.to_thread(compose.await_recovery)
        await stale.goto(SOUTH)
        await says(
            stale, "number 1 in line for the best match (site=south)", "bed-c is held by bob", "gives up at", MARKUP
        )
        await fits_a_phone(stale)
        await make_stale(stale)
        await page.goto(SOUTH)
        bob.release(booking)
        await expect(row(page, "bed-c")).to_contain_text("Yours")
        await stops_saying(page, "in line")

        await send(stale, "Withdraw")
        await says(stale, "Nothing was changed", "This wait was granted bed-c", "yours until")
        await send(page, "Book", best_match(page), wait="5m")
        await says(page, "You have bed-c already")
        [lease] = alice.leases.live()
        alice.release(lease)
        assert (list(alice.leases.live()), list(alice.leases.queue())) == ([], [])


async def test_a_wait_is_withdrawn_by_keyboard_and_one_that_failed_says_why_until_it_is_dismissed(compose, visit):
    page = await visit(compose.mia, "/beds")
    with compose.bob.client() as bob, compose.mia.client() as mia:
        bob.book("bed-c")
        mia.waits.book("bed-c", wait="10m", maintenance=True)
        await says(page, "number 1 in line to do maintenance on bed-c", "Do not touch it yet")
        await expect(row(page, "bed-c")).to_contain_text("1 waiting")
        await enter(page, page.get_by_role("button", name="Withdraw"))
        assert list(bob.leases.queue()) == []

        wait = mia.waits.book("bed-c", wait="10m")
        await page.reload()
        await make_stale(page)
        with compose.admin.client() as admin:
            admin.waits.cancel(wait)
        await send(page, "Withdraw")
        await says(page, "had already ended", "cancelled by admin")

        wait = mia.waits.book("bed-c", wait="1s")
        await eventually(lambda: mia.waits.get(wait).message, "the wait's end")
    await page.goto("/beds")
    await says(page, "Your wait for bed-c ended with no bed", "held by bob")
    await send(page, "Dismiss")
    await stops_saying(page, "no bed")
