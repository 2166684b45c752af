"""The board in headless Chromium, in front of the Compose file's hub."""

import hashlib
import json
import re

from playwright.async_api import expect

from bedkeeper_simulation import devices
from tests.support.booking import bed, device, manifest_of, many_beds
from tests.support.compose import unknown_job
from tests.support.gateway import zipped
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))


async def send(page, button, **fields):
    form = page.locator("form").filter(has=page.get_by_role("button", name=button, exact=True))
    for name, value in fields.items():
        await form.locator(f"[name={name}]").fill(value)
    async with page.expect_navigation():
        await form.get_by_role("button").click()


async def says(page, *texts):
    for text in texts:
        await expect(page.locator("main")).to_contain_text(text)


async def test_the_board_follows_the_lab_and_a_search_books_the_best_match(compose, visit):
    page, waiter = await visit(compose.alice), await visit(compose.mia, "/bed?name=bed-c")
    await expect(row(page, "bed-c")).to_contain_text("free")
    await page.get_by_label("Labels").fill("half typed")
    await row(page, "bed-c").get_by_role("link").focus()
    with compose.bob.client() as bob:
        booking = bob.book("bed-c", duration="90m", note="soak test")
        await send(waiter, "Book", wait="5m")
        await says(waiter, "You are in the queue", "bed-c is held by bob")
        cells = ["held", "bob soak test", re.compile(r"\d+ (s|min)"), re.compile(r"1 h 2\d min"), "1", "Edge_10_6_0"]
        await expect(row(page, "bed-c").locator("td:nth-child(-n+7)")).to_have_text(cells)
        await expect(row(page, "bed-c").get_by_role("link")).to_be_focused()
        await expect(page.get_by_label("Labels")).to_have_value("half typed")
        bob.release(booking)
    await says(waiter, "Your lease")
    await expect(row(page, "bed-c")).to_contain_text("mia")

    await send(page, "Search", devices="oscilloscope", labels="")
    await expect(page.get_by_role("alert")).to_contain_text("oscilloscope")
    await send(page, "Search", devices="", where="site=>north")
    await expect(page.get_by_role("alert")).to_contain_text("malformed at character 6")
    await send(page, "Search", where="site in (south,east), build>=10.6")
    await expect(page.get_by_role("rowheader")).to_have_text(["bed-c"])
    await expect(page.locator("input[type=hidden][name=where]")).to_have_value("site in (south,east), build>=10.6")
    await send(page, "Search", build="Edge_10_6_2", devices="load-balancer=1, client", where="")
    await expect(page.get_by_role("rowheader")).to_have_text(["bed-a", "bed-c"])
    await expect(row(page, "bed-c")).to_contain_text("needs upgrade")
    await send(page, "Book", addresses="2")
    await says(page, "It is yours", "lb0, client0, 192.0.2.13, 192.0.2.14")


async def test_a_booking_is_made_extended_and_transferred_by_keyboard_alone(compose, visit):
    page = await visit(compose.alice)

    async def tab_to(target):
        for _ in range(40):
            await page.keyboard.press("Tab")
            if await target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {target}")

    async def enter(target, text=""):
        await tab_to(target)
        await page.keyboard.type(text)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")

    await enter(page.get_by_role("link", name="bed-a"))
    picture = page.locator("svg.topology")
    await expect(picture.locator("text.listener")).to_have_text(["192.0.2.10 listener", "2001:db8:a::10 listener"])
    await expect(picture.locator("text.blind")).to_have_text(["192.0.2.74 blind"])
    await enter(page.get_by_label("For", exact=True), "60")
    await says(page, "Nothing was changed", "The duration '60' has no unit")
    await enter(page.get_by_role("link", name="Back"))
    await tab_to(page.get_by_label("For", exact=True))
    await page.keyboard.press("Control+A")
    await page.keyboard.type("1h")
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await enter(page.get_by_label("Extend by"), "30m")
    await says(page, "The booking is extended", re.compile(r"Time left: 1 h 2\d min"), "% utilised")
    await enter(page.get_by_label("Transfer to"), "bob")
    await says(page, "bob\u2019s lease")
    await expect(page.get_by_role("button")).to_have_text(["Sign out", "Book"])

    page = await visit(compose.bob, "/bed?name=bed-a")
    await enter(page.get_by_role("button", name="Release"))
    await says(page, "The lease has ended", "released by bob")
    await enter(page.get_by_role("button", name="Sign out"))
    await says(page, "Sign in")


async def test_maintenance_waits_and_an_admin_forces_freezes_and_thaws_with_reasons(compose, visit):
    mia, admin = (
        await visit(compose.mia, "/bed?name=bed-b"),
        await visit(compose.admin, "/bed?name=bed-b"),
    )
    with compose.alice.client() as alice:
        booking = alice.book("bed-b")
        await send(mia, "Request maintenance", wait="10m")
        await send(mia, "Withdraw")
        assert (list(alice.leases.queue()), alice.leases.get(booking).HasField("hand_over")) == ([], False)
        await send(mia, "Request maintenance", wait="10m", note="new cable")
        await says(admin, "mia is waiting to do maintenance")
        await send(admin, "Force release", reason=" ")
        await says(admin, "Give a reason")
        await admin.go_back()
        await send(admin, "Force release", reason="alice is away")
        assert alice.leases.get(booking).ending.reason == "alice is away"
        await says(mia, "Your maintenance", "forced out by admin (alice is away)")
        await send(mia, "Release")
        await send(admin, "Freeze", reason="smoke")
        await says(admin, "frozen: smoke")
        await send(admin, "Thaw", reason="aired")
        assert [event.reason for event in alice.leases.history(key_prefix="bed/bed-b/")][:2] == ["aired", "smoke"]
        await eventually(lambda: any("alice is away" in each.message for each in alice.notices.all()), "the notice")
    await says(await visit(compose.alice), "alice's lease on bed-b was forced out by admin (alice is away).")


async def test_a_job_shows_its_verdicts_and_evidence_as_text_and_an_admin_disposes_of_an_unknown(compose, visit):
    suite = f"import pytest\n@pytest.mark.parametrize('x', [{MARKUP!r}])\ndef test_it(x):\n    print(x)\n    assert 0"
    with compose.alice.client() as alice:
        job = alice.jobs.wait(alice.jobs.submit(zipped({"test_it.py": suite}), "bed-a"))
    page = await visit(compose.alice, "/bed?name=bed-a")
    await page.get_by_role("link", name=job.job_id[:8]).click()
    await says(page, "It ran: 1 fail", f"test_it[{MARKUP}]", *(step.summary for step in job.steps))
    for link, text in ((job.cases[0].evidence[:12], '"result": "FAIL"'), ("Each case", MARKUP)):
        await page.goto(f"/job?id={job.job_id}")
        assert await page.locator("img").count() == 0
        await page.get_by_role("link", name=link).first.click()
        await says(page, text)
        assert await page.locator("img").count() == 0
    raw = await page.request.get(f"/evidence?job={job.job_id}&digest={job.cases[0].evidence}&download=yes")
    assert hashlib.sha256(await raw.body()).hexdigest() == job.cases[0].evidence

    suite = "import pytest\n@pytest.mark.parametrize('n', range(7))\ndef test_it(n): print('word ' * 40_000)"
    with compose.alice.client() as alice:
        job = alice.jobs.wait(alice.jobs.submit(zipped({"test_it.py": suite}), "bed-a"))
    await page.goto(f"/logs?job={job.job_id}")
    await page.get_by_role("link", name="2", exact=True).click()
    await expect(page.locator("main h2")).to_have_text(["test_it.py::test_it[6]"])

    job = unknown_job(compose)
    page = await visit(compose.bob)
    assert (await page.goto(f"/job?id={job.job_id}")).status == 403
    page = await visit(compose.admin, "/bed?name=bed-a")
    await page.get_by_role("link", name="the unknown job").click()
    await says(page, "Unknown for", "no verdict")
    await send(page, "Dispose", reason="nobody touched it")
    await says(page, "admin disposed of it", "Thawed bed-a")


async def test_drift_odd_names_and_a_thousand_beds(compose, visit):
    page, lb0 = await visit(compose.admin), compose.gateway.bed.device("lb0")
    with compose.admin.client() as admin:
        usual = admin.documents.get("beds").content
        try:
            devices.edit(lb0, build="Edge_9")
            admin.jobs.wait(admin.jobs.observe("bed-a"))
            await expect(row(page, "bed-a")).to_contain_text("Edge_9 drift")
            await send(page, "Search", devices="load-balancer")
            await expect(row(page, "bed-a")).to_contain_text("Edge_9 drift")

            await page.goto("/")
            devices.edit(lb0, install="waits")
            upgrade = admin.jobs.upgrade("bed-a", build="Edge_10_6_2")
            await expect(row(page, "bed-a")).to_contain_text("unknown")
            await says(await visit(compose.admin, "/bed?name=bed-a"), "build unknown")
            devices.edit(lb0, install="works")
            assert admin.jobs.wait(upgrade).succeeded
            await expect(row(page, "bed-a")).not_to_contain_text(re.compile("unknown|drift"))

            name = "<b>&x=1#?.."
            odd = bed(name, device("<i>lb", build=MARKUP, ipv4=["192.0.2.1/24"]), labels={"a": MARKUP})
            admin.documents.put("beds", manifest_of(odd, *json.loads(many_beds(1000))["beds"]))
            admin.book(name, note=MARKUP)
            await expect(page.locator("tbody tr")).to_have_count(200)
            await page.evaluate("window.before = new Set(document.querySelectorAll('tbody tr'))")
            admin.book("bed-00198")
            await expect(page.locator("tbody tr").last).to_contain_text("held")
            assert (
                await page.evaluate("[...document.querySelectorAll('tbody tr')].filter(r => !before.has(r)).length")
                == 1
            )
            assert await page.locator("img, b, i").count() == 0
            await page.get_by_role("link", name="Next page").click()
            await expect(page.locator("tbody tr").first).to_contain_text("bed-00199")
            admin.book("bed-00199", note="on the second page")
            await expect(page.locator("tbody tr").first).to_contain_text("on the second page")
            await page.get_by_role("link", name="First page").click()
            await page.get_by_role("link", name=name).click()
            await expect(page.locator("h1")).to_have_text(name)
            await says(page, MARKUP, "<i>lb")
            assert await page.locator("img, b, i").count() == 0
        finally:
            compose.release_everything()
            admin.documents.put("beds", usual)
            devices.edit(lb0, build="Edge_10_6_2", install="works")
            admin.jobs.wait(admin.jobs.observe("bed-a"))


async def test_forms_from_elsewhere_are_refused_and_a_form_sent_twice_counts_once(compose, board, visit):
    page = await visit(compose.alice, "/bed?name=bed-c")
    form = {
        name: await page.locator(f"[action='/book'] [name={name}]").input_value()
        for name in ("seal", "request_id", "bed")
    }
    own = {"Origin": board}

    async def status(path, headers, **fields):
        return (await page.request.post(path, form=form | fields, headers=headers, max_redirects=0)).status

    # A page on another port is the same site to a browser, which therefore sends the cookie.
    other = await page.context.new_page()
    inputs = "".join(f'<input name="{name}" value="{value}">' for name, value in form.items())
    html = f'<form method="post" action="{board}/book">{inputs}<button>Go</button></form>'
    await other.route("https://127.0.0.1:2/", lambda route: route.fulfill(body=html, content_type="text/html"))
    await other.goto("https://127.0.0.1:2/")
    await other.get_by_role("button").click()
    await says(other, "This form did not come from the board")
    for headers in ({}, {"Origin": "null"}, {"Origin": "https://other.example"}):
        assert await status("/book", headers) == 403
        assert await status("/sign-in", headers, token=compose.bob.env["BEDKEEPER_TOKEN"]) == 403
    assert (await status("/book", own, seal="0" * 64), await status("/book", own, note="x" * 70_000)) == (403, 400)
    assert ((await page.request.get("/book")).status, await status("/freeze", own, reason="not an admin")) == (405, 403)
    with compose.alice.client() as alice:
        assert list(alice.leases.live()) == []
        assert [await status("/book", own), await status("/book", own)] == [303, 303]
        assert len(list(alice.leases.live())) == 1
    [cookie] = await page.context.cookies()
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Lax")
    assert compose.alice.env["BEDKEEPER_TOKEN"] not in await page.content()


async def test_a_page_says_when_it_is_out_of_date_and_a_bad_token_gets_nowhere(compose, visit):
    page = await visit(None, "/bed?name=bed-a")
    await send(page, "Sign in", token="made-up")
    await says(page, "The token was not issued by this lab")
    page = await visit(compose.user("carol"))
    await page.context.set_offline(True)
    await expect(page.locator("#connection")).to_contain_text("Out of date")
    await page.context.set_offline(False)
    await expect(page.locator("#connection")).to_have_text("Live")
    compose.admin.ok("user", "revoke", "carol")
    await says(page, "The token has been revoked")
