"""The start page and the calendar, in headless Chromium."""

import re
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from tests.support.board import MARKUP, buttons, enter, fits_a_phone, make_stale, says, send, stops_saying
from tests.support.booking import bed
from tests.support.compose import unknown_job

HOUR, TOKYO, BERLIN = timedelta(hours=1), ZoneInfo("Asia/Tokyo"), ZoneInfo("Europe/Berlin")


@pytest.fixture(autouse=True)
def no_reservations_are_left(compose):
    yield
    compose.cancel_reservations()


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def test_mine_follows_what_happens_to_a_users_things(compose, visit):
    erin = compose.user("erin")
    page = await visit(erin, zone="Asia/Tokyo")
    await says(page, "Where to begin")
    await stops_saying(page, "admin")
    with erin.client() as lab, compose.bob.client() as bob, compose.mia.client() as mia:
        pair = lab.book(beds=["bed-b", "bed-c"], duration="1h", note=MARKUP)
        bob.leases.share(bob.book("bed-d"), "erin")
        wait = lab.waits.book("bed-d", wait="10m")
        reserved = lab.reservations.book("bed-a", at=datetime.now(UTC) + 30 * HOUR)
        ends = f"Ends {lab.leases.get(pair).expires_at.ToDatetime(TOKYO):%Y-%m-%d %H:%M}"
        await says(
            page,
            "bed-b, bed-c",
            "bed-c/lb0",
            ends,
            MARKUP,
            "bob\u2019s, shared with you",
            "number 1 in line",
            "reserved",
        )
        await stops_saying(page, "Where to begin")
        await expect(part(page, "Bookings").get_by_role("button")).to_have_text(["Extend", "Release"])
        await fits_a_phone(page)
        await enter(page, page.get_by_label("Extend by"), "1h")
        await says(page, re.compile(r"in (2 h|1 h 5\d min)"))

        lab.waits.cancel(wait)
        maintenance = mia.waits.book("bed-b", maintenance=True, wait="10m")
        await says(page, "mia is waiting to do maintenance")
        lab.leases.give_way(pair)
        await says(page, "It has yielded to maintenance")
        await make_stale(page)
        with compose.admin.client() as admin:
            admin.leases.force_release(pair, "smoke")
            admin.reservations.cancel(reserved)
        mia.release(mia.waits.booking(maintenance))
        await send(page, "Release")
        await says(page, "Nothing was changed", "forced out by admin")
    await page.go_back()
    await says(page, "cancelled by admin")
    await expect(part(page, "Notices")).to_contain_text(re.compile(r"ago\s+[\d :-]+ JST.*smoke", re.DOTALL))
    await stops_saying(page, "bed-c/lb0", "in line", "UTC")
    await expect(buttons(page)).to_have_count(0)


async def test_mine_cuts_long_lists_and_shows_admins_what_needs_them(compose, visit):
    page = await visit(compose.admin)
    await says(page, "Nothing needs an admin")
    job = unknown_job(compose)
    with compose.admin.client() as admin:
        for number in range(12):
            admin.leases.lock(f"licence-{number}")
        await expect(part(page, "Unknown jobs")).to_contain_text(job.job_id[:8])
        await expect(part(page, "Frozen beds")).to_contain_text("bed-a")
        await stops_saying(page, "Nothing needs an admin")
        await expect(page.get_by_role("article")).to_have_count(10)
        await fits_a_phone(page)
        await page.get_by_role("link", name="More bookings").click()
        await expect(page.get_by_role("article")).to_have_count(12)
    hers = await visit(compose.alice)
    await expect(part(hers, "Jobs")).to_contain_text(job.job_id[:8])
    await stops_saying(hers, "Frozen beds", "licence")


async def test_two_users_want_one_slot_and_an_admin_cancels_the_winners(compose, visit):
    start = datetime.combine(datetime.now(TOKYO).date() + timedelta(days=2), time(14), TOKYO)
    day = f"/calendar?day={start:%Y-%m-%d}"
    alice, bob, admin = [await visit(each, day, "Asia/Tokyo") for each in (compose.alice, compose.bob, compose.admin)]
    for page in (alice, bob):
        await says(page, "Asia/Tokyo")
        await part(page, "bed-c").locator("a.slot").nth(14).click()
        await expect(page.get_by_label("From")).to_have_value(f"{start:%Y-%m-%d} 14:00 Asia/Tokyo")
        await says(page, "It can be reserved from")
    await make_stale(bob)
    await send(alice, "Reserve", note=MARKUP)
    await says(alice, "14:00 to 16:00", "★ Reserved by you", MARKUP)
    with compose.alice.client() as lab:
        assert [each.starts_at.ToDatetime(UTC) for each in lab.reservations.all()] == [start]
    await fits_a_phone(alice)

    await send(bob, "Reserve", note="mine")
    await says(bob, "Nothing was changed", "16:00 JST, bed-c is reserved by alice", "earliest start")
    await expect(bob.get_by_label("Note")).to_have_value("mine")
    await send(bob, "Reserve", at=f"{start:%Y-%m-%d} 16:00")
    await says(bob, "16:00 to 18:00", "Reserved by alice")
    await expect(buttons(bob)).to_have_count(1)

    await expect(part(admin, "bed-c").locator("a.slot")).to_have_count(20)
    await part(admin, "bed-c").locator("summary").click()
    await send(admin, "Cancel reservation", within=admin.get_by_role("listitem").filter(has_text="alice"))
    await expect(admin.get_by_role("alert")).to_contain_text(re.compile("alice.s reservation of bed-c .* 14:00 JST"))
    await make_stale(alice)
    await send(admin, "Cancel reservation")
    await send(alice, "Cancel reservation")
    await says(alice, "Nothing was changed", "was cancelled by admin")
    await stops_saying(bob, "alice")


async def test_the_calendar_is_worked_by_keyboard_and_keeps_its_filter(compose, visit):
    page = await visit(compose.alice, "/calendar?view=week&name=-b")
    await page.get_by_role("link", name="Later").click()
    await expect(page.get_by_role("heading", level=3)).to_have_text(["bed-b"])
    await expect(page.locator("a.slot")).to_have_count(28)
    await expect(page.locator(".strip a:not([tabindex='-1'])")).to_have_count(0)
    await fits_a_phone(page)
    await page.locator("summary").press("Enter")
    await enter(page, page.get_by_role("link", name="Reserve from"))
    await enter(page, page.get_by_label("For", exact=True), "3h")
    await says(page, "00:00 to 03:00", "Reserved by you")
    await page.go_back()
    await expect(page.get_by_role("status").filter(has_text="bed-b")).to_contain_text("is reserved by you")
    await page.goto(f"/calendar?day={datetime.now(UTC) + timedelta(days=405):%Y-%m-%d}")
    await says(page, "at the latest", "No slot to reserve")
    await expect(page.locator("a.slot")).to_have_count(0)


async def test_the_calendars_pages_keep_its_day_and_filter(compose, publish, visit):
    publish(bed("other"), *(bed(f"rack-{number}") for number in range(1, 33)))
    day = datetime.now(UTC).date() + timedelta(days=2)
    page = await visit(compose.alice, f"/calendar?name=rack&day={day}")

    async def follow(link, first, last, days_later=0):
        await page.get_by_role("link", name=link).click()
        await expect(page.get_by_role("heading", level=3)).to_have_text([f"rack-{n}" for n in range(first, last + 1)])
        await expect(page.get_by_role("heading", level=2)).to_contain_text(f"{day + timedelta(days=days_later)}")

    await follow("Next page", 16, 30)
    await follow("Next page", 31, 32)
    await expect(page.get_by_role("link", name="Next page")).to_have_count(0)
    await follow("Later", 31, 32, days_later=1)
    await follow("Previous page", 16, 30, days_later=1)
    await follow("Earlier", 16, 30)
    await follow("Previous page", 1, 15)
    await expect(page.get_by_role("link", name="Previous page")).to_have_count(0)


def next_day_of(hours, zone):
    """Its start, in UTC."""
    today = datetime.now(zone).date()
    starts = [datetime.combine(today + timedelta(days=n), time(), zone).astimezone(UTC) for n in range(1, 390)]
    return next(start for start, end in pairwise(starts) if end - start == hours * HOUR)


@pytest.mark.parametrize(
    ("hours", "change", "slot", "span"),
    [
        (23, "forward", 1, "01:00 CET to 04:00 CEST"),
        (25, "back", 2, "02:00 CEST to 03:00 CET"),
        (25, "back", 3, "02:00 CET to 04:00 CET"),
    ],
)
async def test_a_slot_is_the_hour_that_it_shows_on_a_day_when_the_clocks_change(
    compose, visit, hours, change, slot, span
):
    midnight = next_day_of(hours, BERLIN)
    page = await visit(compose.alice, f"/calendar?bed=bed-c&day={midnight.astimezone(BERLIN):%Y-%m-%d}", str(BERLIN))
    await says(page, f"The clocks go {change} by 1 h on Sunday")
    await expect(page.locator("a.slot")).to_have_count(hours)
    await page.locator("a.slot").nth(slot).click()
    await send(page, "Reserve", duration="2h")
    await says(page, span, "Reserved by you")
    with compose.alice.client() as lab:
        [made] = lab.reservations.all()
    assert made.starts_at.ToDatetime(UTC) == midnight + slot * HOUR
    assert made.ends_at.ToDatetime(UTC) == midnight + (slot + 2) * HOUR
