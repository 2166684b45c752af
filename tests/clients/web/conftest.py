import pytest
from playwright.async_api import async_playwright, expect

from tests.support.booking import LAB, manifest_of
from tests.support.tools import tool

expect.set_options(timeout=60_000)
# Chromium would otherwise try to call home.
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
async def browser():
    program = tool("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, "--no-proxy-server"])
        yield browser
        await browser.close()


@pytest.fixture
def board(compose):
    return f"https://{compose.address('board')}"


@pytest.fixture
def publish(compose):
    with compose.admin.client() as admin:
        yield lambda *beds, **top: admin.documents.put("beds", manifest_of(*beds, **top))
        compose.release_everything()
        admin.documents.put("beds", LAB)


@pytest.fixture
async def visit(compose, board, browser):
    """Opens a page as someone. No page may ask another host for anything, raise an error or break its policy."""
    contexts, trouble = [], []

    async def open_page(shell, path="/", zone="UTC"):
        contexts.append(await browser.new_context(base_url=board, ignore_https_errors=True, timezone_id=zone))
        page = await contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("request", lambda request: request.url.startswith("https://127.0.0.1:") or trouble.append(request.url))
        page.on("pageerror", trouble.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and trouble.append(line.text))
        await page.goto(path)
        if shell:
            await page.get_by_label("Token").fill(shell.env["BEDKEEPER_TOKEN"])
            await page.keyboard.press("Enter")
            await page.get_by_role("button", name="Sign out").wait_for()
        return page

    yield open_page
    for context in contexts:
        await context.close()
    assert trouble == []
