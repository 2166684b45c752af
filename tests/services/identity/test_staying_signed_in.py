"""The client's side of a sign-in, against a real provider."""

import asyncio
import re
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event

import pytest

from bedkeeper import Client, aio, errors
from bedkeeper.api.identity.v1.identity_service_pb2 import WhoAmIRequest
from bedkeeper.transport import remembered_labs
from bedkeeper.transport.bearers import SignedIn
from bedkeeper.transport.channels import Transport
from bedkeeper.transport.remembered_labs import RememberedLab, ShortToken
from bedkeeper_common.callers import Service
from tests.support.booking import LAB, publish
from tests.support.hub import running_hub
from tests.support.lab import BIN, Shell, read_until
from tests.support.provider import running_provider
from tests.support.token_clock import expire_short_tokens
from tests.support.waiting import wait_until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BEDKEEPER_CONFIG_DIR", str(tmp_path / "config"))
    for name in ("BEDKEEPER_TOKEN", "BEDKEEPER_ADDRESS", "BEDKEEPER_CA", "BEDKEEPER_ACT_FOR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "config"


@pytest.mark.whole_lab
async def test_a_command_a_wait_and_a_watch_outlive_their_tokens_and_end_with_the_sign_in(
    migrated_url, folder, monkeypatch
):
    shell = Shell({"BEDKEEPER_CONFIG_DIR": str(folder)})

    def sign_in():
        with shell.running("login", address) as login:
            provider.approve(re.search(r"http\S+", read_until(login, "in any browser"))[0], "id-1")
            assert "as dana" in login.communicate()[0]
        assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}

    def work():
        remembered, is_queued, is_watching = remembered_labs.recall(address), Event(), Event()
        script = f"echo started; read line; {BIN / 'bedkeeper'} whoami"
        with (
            Client() as lab,
            shell.running("exec", "bed-a", "--", "sh", "-c", script) as command,
        ):
            read_until(command, "started")
            events = lab.leases.watch(on_start=lambda _: is_watching.set())
            first_event = pool.submit(next, (each for each in events if "late" in str(each)))
            wait = pool.submit(lab.book, "bed-a", wait="5m", on_wait=lambda _: is_queued.set())
            assert is_queued.wait(60)
            assert is_watching.wait(60)

            # A watch with a token that nothing refreshes shows when the hub has cut theirs.
            token, is_open = shell.ok("token").strip(), Event()
            with Client(address, token) as stale:
                cut = pool.submit(list, stale.leases.watch(on_start=lambda _: is_open.set()))
                assert is_open.wait(60)
                expire_short_tokens(monkeypatch)
                with pytest.raises(errors.Unauthenticated, match=r"expired.*bedkeeper token"):
                    cut.result(60)
            with Client(address, shell.json("token")["token"]) as other_program:
                assert other_program.users.me().user.name == "dana"
            remembered_labs.remember(replace(remembered, address="127.0.0.1:1"))
            output = command.communicate("\n")[0]
            assert (command.returncode, output.split()[0]) == (0, "dana"), output
            assert wait.result(60).bed == "bed-a"
            lab.leases.lock("late")
            assert first_event.result(60)

            # As when this machine's clock has been set back.
            wrong = ShortToken(remembered.token_id, token, *[time.time() + 1e7] * 3)
            remembered_labs.save_token(remembered, wrong)
            with Client(address) as misled:
                assert misled.users.me().user.name == "dana"

            # With no call to prompt it.
            remembered_labs.save_token(remembered, replace(wrong, refresh_at=time.time() + 1))
            with closing(SignedIn(remembered, Transport())) as idle:
                idle.token()
                wait_until(lambda: idle.token() != token)

    def sign_out():
        with Client(address) as lab:
            is_watching = Event()
            watch = pool.submit(list, lab.leases.watch(on_start=lambda _: is_watching.set()))
            assert is_watching.wait(60)
            assert "dana is signed out" in shell.ok("logout", address)
            assert isinstance(watch.exception(60), errors.Unauthenticated)
            with pytest.raises(errors.Unauthenticated, match="bedkeeper login"):
                list(lab.leases.live())
        assert remembered_labs.recall(address) is None

    with ThreadPoolExecutor() as pool, running_provider() as provider:
        provider.set_account("id-1", "dana", "firmware")
        file = provider.sign_in_file(folder.parent)
        services = (Service.LEASES, Service.INVENTORY, Service.ORCHESTRATOR)
        async with running_hub(migrated_url, *services, sign_in_file=file) as hub:
            address = hub.addresses[Service.ORCHESTRATOR]
            await publish(hub, LAB)
            await asyncio.to_thread(sign_in)
            await asyncio.to_thread(work)
            remembered = remembered_labs.recall(address)
            remembered_labs.save_token(remembered, ShortToken(remembered.token_id, "spent", 0, 0, 0))
            async with aio.connect(address) as stubs:
                assert (await stubs.identity.WhoAmI(WhoAmIRequest())).user.name == "dana"
            await asyncio.to_thread(sign_out)


def test_with_the_hub_down_the_last_token_is_sent_and_logout_says_what_it_could_not_do(folder, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        lab = RememberedLab(f"127.0.0.1:{silent.getsockname()[1]}", "", False, "dana", "the-id", secret="s")
        remembered_labs.remember(lab)
        remembered_labs.save_token(lab, half_spent := ShortToken("the-id", "t", 0, time.time() + 1000, 0))
        bearer = SignedIn(lab, Transport())
        bearer.close()
        assert bearer.token() == "t"
        remembered_labs.save_token(lab, replace(half_spent, expires_at=0))
        bearer = SignedIn(lab, Transport())
        with monkeypatch.context() as patch:
            bearer.close()
            assert bearer.token() == "t"
            patch.setattr(bearer, "_refresh", lambda: pytest.fail("A heartbeat would wait for identity."))
            assert bearer.token() == "t"
        remembered_labs.save_token(lab, replace(half_spent, token="", expires_at=0))
        with pytest.raises(errors.Unavailable, match="could not be refreshed"):
            SignedIn(lab, Transport()).token()

        done = Shell({"BEDKEEPER_CONFIG_DIR": str(folder)})("logout")
        assert (done.returncode, "user revoke the-id" in done.stderr) == (5, True)
        remembered_labs.save_token(lab, half_spent)  # A refresh that was on its way.
        assert list(folder.iterdir()) == []
