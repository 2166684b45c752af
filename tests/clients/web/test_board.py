"""What all of the board's pages share, in headless Chromium in front of the Compose file's hub."""

import re
from unittest.mock import Mock

from playwright.async_api import expect

from bedkeeper_web import app
from tests.support.board import MARKUP, fits_a_phone, make_stale, says, send


async def test_a_refused_form_keeps_its_entries_and_gives_times_in_the_readers_zone(compose, visit):
    page = await visit(compose.alice, "/bed?name=bed-c", zone="Asia/Tokyo")
    await make_stale(page)
    with compose.bob.client() as bob:
        booking = bob.book("bed-c")
        await send(page, "Book", duration="45m", note=MARKUP)
        await says(page, "Nothing was changed", re.compile(r"held by bob.* [\d :-]+ JST"))
        assert "UTC" not in await page.locator("main").inner_text()
        await expect(page.get_by_label("Note")).to_have_value(MARKUP)
        await fits_a_phone(page)
        bob.release(booking)
        await send(page, "Book")
        assert [(each.holder, each.note) for each in bob.leases.live()] == [("alice", MARKUP)]
    await page.go_back()
    await expect(page.locator("h1")).to_have_text("bed-c")


async def test_a_question_is_asked_again_when_other_work_is_at_stake_and_is_true_after_back(compose, visit):
    with compose.alice.client() as alice, compose.admin.client() as admin:
        booking = alice.book("bed-b")
        page = await visit(compose.admin, "/bed?name=bed-b")
        await send(page, "Force release", reason="smoke")
        await expect(page.get_by_role("alert")).to_contain_text("alice")
        await make_stale(page)
        alice.leases.transfer(booking, "bob")
        await send(page, "Force release")
        assert [each.holder for each in admin.leases.live()] == ["bob"]
        await expect(page.get_by_role("alert")).to_contain_text("bob")
        await send(page, "Force release")
        assert admin.leases.get(booking).ending.reason == "smoke"
    await page.go_back()
    await says(page, "forced out by admin")
    await expect(page.get_by_role("button", name="Force release")).to_have_count(0)


async def test_a_live_page_keeps_what_is_typed_and_says_so_when_a_right_is_lost(compose, visit):
    page = await visit(compose.user("dora"), "/bed?name=bed-c")
    note = page.locator("[action='/book']").get_by_label("Note")
    await note.fill("half typed")
    with compose.bob.client() as bob:
        bob.book("bed-c", note="soak test")
    await says(page, "soak test")
    await expect(note).to_have_value("half typed")
    await expect(note).to_be_focused()
    with compose.admin.client() as admin:
        admin.users.update("dora", features=["instruments"])
    await says(page, re.compile("This cannot be shown|Sign in"))
    await expect(page.locator("#connection")).not_to_contain_text("Out of date")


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
    assert (await status("/freeze", own, reason="not an admin"), await status("/beds", own)) == (403, 404)
    with compose.alice.client() as alice:
        assert list(alice.leases.live()) == []
        assert [await status("/book", own), await status("/book", own)] == [303, 303]
        assert len(list(alice.leases.live())) == 1
    [cookie] = [each for each in await page.context.cookies() if each["name"] != "bedkeeper-zone"]
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Lax")
    assert compose.alice.env["BEDKEEPER_TOKEN"] not in await page.content()


async def test_the_address_of_each_form_gives_a_page(compose, visit):
    page = await visit(compose.admin)
    for name in (*app.create(Mock(), Mock()).state.actions, "sign-in", "sign-out"):
        answer = await page.request.get(f"/{name}")
        assert (name, answer.status < 500, "<h1>" in await answer.text()) == (name, True, True)
    assert (await page.goto("/withdraw")).status == 404
    await says(page, "The board has no page at this address")
    await page.get_by_role("link", name="Back").click()
    await expect(page.locator("h1")).to_have_text("Mine")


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
