"""`login --with-token`, `logout`, and the end of a token."""

import asyncio
import stat
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from bedkeeper import Client, errors
from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.transport import remembered_labs
from bedkeeper.transport.channels import Transport
from bedkeeper.transport.target import find_target
from bedkeeper_common.callers import Service
from bedkeeper_launcher import tokens
from bedkeeper_launcher.admin_env import AdminEnvRenewal
from bedkeeper_launcher.hub import Hub
from bedkeeper_launcher.plan import Plan
from bedkeeper_launcher.state import StateDirectory
from tests.support.hub import running_hub
from tests.support.lab import CLEAN_ENV, Shell


@pytest.fixture
async def hub(migrated_url):
    async with running_hub(migrated_url, Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR) as hub:
        yield hub


def test_no_test_can_reach_the_developers_own_folder():
    assert str(remembered_labs.folder()) == CLEAN_ENV["BEDKEEPER_CONFIG_DIR"]
    with pytest.raises(errors.InvalidArgument, match="Cannot write"):
        remembered_labs.remember(remembered_labs.RememberedLab("127.0.0.1:1", "", False, "ada", "id", token="t"))


async def test_a_token_is_remembered_for_its_own_address_and_warns_near_its_end(hub, sql, tmp_path, monkeypatch):
    address, folder = hub.addresses[Service.ORCHESTRATOR], tmp_path / "config"
    ada = await hub.admin.identity.CreateUser(name="ada", token_lifetime=timedelta(days=2))
    shell = Shell({"BEDKEEPER_CONFIG_DIR": str(folder)})
    monkeypatch.setenv("BEDKEEPER_CONFIG_DIR", str(folder))
    for name in ("BEDKEEPER_TOKEN", "BEDKEEPER_ADDRESS", "BEDKEEPER_CA", "BEDKEEPER_ACT_FOR"):
        monkeypatch.delenv(name, raising=False)

    def sign_in():
        assert "not issued by this lab" in shell("login", address, "--with-token", input="nonsense").stderr
        assert shell("login", address, "--with-token").returncode == 2
        assert not folder.exists()
        assert "as ada" in shell.ok("login", address, "--with-token", input=f"{ada.token}\r\n")
        assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}
        me = shell("whoami")
        assert (me.stdout.split()[0], me.stderr) == ("ada", "")
        assert Shell(shell.env | {"BEDKEEPER_TOKEN": hub.admin.token}).json("whoami")["name"] == "admin"
        with Client() as lab:
            assert lab.users.me().user.name == "ada"
        other = hub.addresses[Service.IDENTITY]
        with pytest.raises(errors.Unauthenticated, match="No token is set"):
            Client(other)
        with pytest.raises(errors.InvalidArgument, match="one address"):
            Client(endpoints={"identity": other})

    def sign_out():
        assert "Your token expires in " in shell("whoami").stderr
        assert ada.token_info.token_id in shell.ok("logout")
        assert list(folder.iterdir()) == []
        assert "not signed in" in shell.ok("logout", address)
        with pytest.raises(errors.Unauthenticated, match="bedkeeper login"):
            Client(address)

    await asyncio.to_thread(sign_in)
    await sql.execute("UPDATE identity.tokens SET issued_at = now() - interval '88 days' WHERE subject = 'ada'")
    await asyncio.to_thread(sign_out)


def test_a_remembered_ca_is_for_its_own_lab_and_a_damaged_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("BEDKEEPER_CONFIG_DIR", str(tmp_path))
    for name in ("BEDKEEPER_TOKEN", "BEDKEEPER_ADDRESS", "BEDKEEPER_CA", "BEDKEEPER_INSECURE"):
        monkeypatch.setenv(name, "")
    remembered_labs.remember(remembered_labs.RememberedLab("127.0.0.1:1", "/ca", True, "ada", "id", token="t"))
    assert find_target(None, None, None, None).transport == Transport(Path("/ca"), insecure=True)
    assert find_target("127.0.0.1:2", "other", None, None).transport == Transport()
    monkeypatch.setenv("BEDKEEPER_INSECURE", "false")
    assert not find_target(None, None, None, None).transport.insecure
    next(tmp_path.glob("lab-*")).write_text("[]")
    with pytest.raises(errors.InvalidArgument, match="is damaged"):
        Client()


async def test_up_renews_admin_env_at_half_life_and_gives_back_no_right(hub, tmp_path):
    state, reports, day = StateDirectory(tmp_path), [], timedelta(days=1)
    up = Hub(Plan(state=tmp_path), state, {"orchestrator": 1, "board": 2}, "first", hub.database_url, [], None)
    renewal, now = AdminEnvRenewal(up, reports.append), datetime.now(UTC)
    boss = await hub.add_user("boss", admin=True)

    async def token_after(days):
        await asyncio.to_thread(renewal.renew_if_due, now + days * day)
        return up.admin_token

    assert await token_after(44) == "first"
    up.database_url += "_gone"
    assert await token_after(46) == "first"
    assert "could not be renewed" in reports.pop()
    up.database_url = hub.database_url
    second = await token_after(47)
    assert f"BEDKEEPER_TOKEN={second}\n" in state.admin_env.read_text()
    assert (await hub.with_token(second).identity.ListChanges()).changes[0].by == "bedkeeperd:up"
    assert await token_after(48) == second
    await boss.identity.UpdateUser(name="admin", role=api.ROLE_USER)
    assert (await hub.with_token(await token_after(93)).identity.WhoAmI()).user.role == api.ROLE_USER
    await boss.identity.DisableUser(name="admin")
    assert await token_after(140) == ""
    assert await asyncio.to_thread(tokens.for_admin_env, hub.database_url) == ""
