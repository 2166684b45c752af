"""Using the board's pages in a browser."""

from playwright.async_api import expect

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"
PHONE = {"width": 360, "height": 740}


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))


def buttons(page):
    """Those of the page's forms."""
    return page.locator("main form[method=post] button")


async def send(page, button, within=None, **fields):
    named = page.get_by_role("button", name=button, exact=True)
    form = (within or page).locator("form").filter(has=named)
    for name, value in fields.items():
        control = form.locator(f"[name={name}]")
        await (control.set_checked(value) if isinstance(value, bool) else control.fill(value))
    async with page.expect_navigation():
        await form.locator(named).click()


async def says(page, *texts):
    for text in texts:
        await expect(page.locator("main")).to_contain_text(text)


async def stops_saying(page, *texts):
    for text in texts:
        await expect(page.locator("main")).not_to_contain_text(text)


async def make_stale(page):
    """The page hears nothing more until it is left, but its forms still work."""
    await page.evaluate("() => { window.fetch = () => new Promise(() => {}) }")
    await page.evaluate("dispatchEvent(new Event('online'))")
    await expect(page.locator("#connection")).to_contain_text("Out of date")


async def enter(page, target, text=""):
    """By keyboard alone: tabs to the target, types over what it holds, and presses Enter."""
    for _ in range(80):
        await page.keyboard.press("Tab")
        if await target.evaluate("element => element === document.activeElement"):
            await page.keyboard.type(text)
            async with page.expect_navigation():
                return await page.keyboard.press("Enter")
    raise AssertionError(f"Tab never reaches {target}")


async def fits_a_phone(page):
    """Nothing is off the screen, apart from a picture's own scrolling."""
    usual = page.viewport_size
    await page.set_viewport_size(PHONE)
    off_screen = await page.evaluate(
        """[...document.querySelectorAll("body *:not(.picture *)")]
            .filter((each) => each.getBoundingClientRect().right > innerWidth + 1)
            .map((each) => each.outerHTML.slice(0, 80))"""
    )
    await page.set_viewport_size(usual)
    assert off_screen == []
