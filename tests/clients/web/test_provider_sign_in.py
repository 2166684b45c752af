"""A browser, a terminal and a CI job sign in to one lab, through a real provider."""

import asyncio
import sys
from functools import partial

import pytest
from playwright.async_api import expect

from bedkeeper import Client
from bedkeeper.errors import Unauthenticated
from bedkeeper_common.callers import Service
from bedkeeper_common.http import serving_http
from bedkeeper_common.ports import Ports
from bedkeeper_common.settings import ServerSettings
from bedkeeper_web import app
from tests.support.booking import LAB, publish
from tests.support.hub import running_hub
from tests.support.lab import Shell, read_until
from tests.support.provider import running_provider
from tests.support.token_clock import expire_short_tokens


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture
def board():
    with Ports() as ports:
        yield f"http://127.0.0.1:{ports.any()}"


@pytest.fixture
async def hub(migrated_url, provider, board, tmp_path):
    provider.control(redirect=f"{board}/signed-in")
    file = provider.sign_in_file(tmp_path, board_url=board)
    services = (Service.LEASES, Service.INVENTORY, Service.GATEWAY_ADAPTER, Service.DISPATCH, Service.ORCHESTRATOR)
    async with running_hub(migrated_url, *services, sign_in_file=file) as hub:
        await publish(hub, LAB)
        address, settings = hub.addresses[Service.ORCHESTRATOR], ServerSettings(listen=board.removeprefix("http://"))
        with settings.transport.channel(address) as channel:
            async with serving_http(app.create(partial(Client, address), channel), settings.listen, settings):
                yield hub


async def test_each_signs_in_and_outlives_its_first_token(hub, alice, provider, board, browser, tmp_path, monkeypatch):
    address, asked = hub.addresses[Service.ORCHESTRATOR], []
    admin = Shell({"BEDKEEPER_ADDRESS": address, "BEDKEEPER_TOKEN": hub.admin.token})
    job, terminal = (Shell({"BEDKEEPER_CONFIG_DIR": str(tmp_path / name)}) for name in ("job", "terminal"))
    provider.set_account("id-1", "Alice", "firmware")
    await hub.add_user("ci")
    await asyncio.to_thread(job.ok, "login", address, "--with-id-token", input=provider.job_token())
    command = (sys.executable, "-uc", "print('began'); input()")

    with job.running("exec", "bed-a", "--", *command) as held, terminal.running("login", address) as login:
        await asyncio.to_thread(read_until, held, "began")
        context = await browser.new_context(base_url=board)
        await context.add_cookies([{"name": "person", "value": "id-1", "url": provider.issuer}])
        page = await context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        await page.goto("/bed?name=bed-a")
        await page.get_by_role("link", name="company account").click()
        await expect(page.get_by_role("alert")).to_contain_text("user alice already")
        await asyncio.to_thread(admin.ok, "user", "link", "alice", "id-1")
        await page.get_by_role("link", name="company account").click()
        await expect(page.locator("header")).to_contain_text("alice")
        assert page.url == f"{board}/bed?name=bed-a"
        seal = await page.locator("header [name=seal]").input_value()

        told = await asyncio.to_thread(login.stdout.readline)
        provider.approve(next(word for word in told.split() if word.startswith(provider.issuer)), "id-1")
        await asyncio.to_thread(read_until, login, "as alice")

        stranger = await browser.new_page()
        answer = await stranger.goto([url for url in asked if "/signed-in?" in url][-1])
        assert answer.status == 401
        await expect(stranger.get_by_role("alert")).to_contain_text("has not begun")

        cookies = {each["name"]: each["value"] for each in await context.cookies()}
        name = f"bedkeeper-{board.rpartition(':')[2]}"

        secret = cookies[f"{name}-sign-in"].partition(":")[2]

        await page.goto("about:blank")  # A live page would meet the expired token first.
        provider.control(fault="drop")
        expire_short_tokens(monkeypatch)
        with pytest.raises(Unauthenticated, match="expired"):
            await hub.with_token(cookies[name]).identity.WhoAmI()
        # By the board's clock too, the time to refresh has come.
        await context.add_cookies([{"name": f"{name}-sign-in", "value": f"1:{secret}", "url": board}])
        await page.goto("/bed?name=bed-a")
        await expect(page.locator("header")).to_contain_text("alice")
        assert await page.locator("header [name=seal]").input_value() == seal
        output, _ = await asyncio.to_thread(held.communicate, "\n")
        assert held.returncode == 0, output

    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert not [each for each in await context.cookies() if each["name"].startswith("bedkeeper") and each["httpOnly"]]
    with pytest.raises(Unauthenticated, match="ended"):
        await hub.with_token("").sign_in.RefreshSignIn(secret=secret)
    assert all(url.startswith((board, provider.issuer)) for url in asked)
