"""The usage page, in Chromium."""

from playwright.async_api import expect

from tests.support.board import MARKUP, enter, fits_a_phone, says, send


async def test_the_chart_has_the_commands_figures(compose, visit):
    with compose.user("tess", teams=["radio"]).client() as tess, compose.mia.client() as mia:
        tess.release(tess.book("bed-b"))
        mia.release(mia.book("bed-c", maintenance=True))
    page = await visit(compose.bob, "/usage")
    await enter(page, page.get_by_role("link", name="30 days"))
    report = compose.bob.json("report", "usage", "--since", "30d")
    for kind in ("bed", "user", "team"):
        chart, rows = page.locator(f"section[data-key={kind}]"), report[f"{kind}s"][:10]
        assert rows
        await expect(chart.get_by_role("rowheader")).to_have_text([row["name"] for row in rows])
        await expect(chart.locator(".share")).to_have_text([f"{row['utilisation']:.1%}" for row in rows])
        await expect(chart.locator("[data-label=Leases]")).to_have_text([str(row["leases"] or "") for row in rows])
        await expect(chart.locator(".hatched")).to_have_count(sum(bool(row["maintenance_s"]) for row in rows))
    await fits_a_phone(page)

    await page.get_by_role("link", name="Users", exact=True).click()
    await send(page, "Show", find="MIA")
    await expect(page.get_by_role("rowheader")).to_have_text(["mia"])
    await send(page, "Show", since=MARKUP)
    await says(page, "is not a duration")
    await expect(page.get_by_role("textbox", name="Period")).to_have_value(MARKUP)
    assert await page.locator("img").count() == 0
