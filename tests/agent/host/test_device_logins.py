"""The agent's secrets and pinned host keys, against real OpenSSH."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import asyncssh
import pytest

from bedkeeper import errors
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.host_keys import HostKeyPins
from bedkeeper_agent.secret_store import SecretStore, secret_in
from bedkeeper_common.ports import LOOPBACK
from tests.support.booking import AGENT_LAB
from tests.support.openssh import new_key, running_sshd
from tests.support.postgres import reachable_folder

SECRET_COMMAND = [Path(sys.executable).with_name("bedkeeperd"), "agent", "secret"]
KEY = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()


def assigned(port, name="lb0", **ssh):
    login = {"host": LOOPBACK, "port": port, "user": "admin", "secret": "lab-key"} | ssh
    return AssignedDevice(facts={"name": name}, path=f"bed/bed-a/{name}", ssh=login)


async def why_not(logins, device):
    with pytest.raises(errors.DeviceUnavailable) as raised:
        await logins.connect(device)
    return raised.value.message


async def home_of(logins, device):
    async with await logins.connect(device) as connection:
        return Path((await connection.run("pwd")).stdout.strip())


@pytest.mark.parametrize("secret", [" pä ss ", "x", KEY], ids=["password", "one letter", "key"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_is_read_however_it_was_saved(secret, encoding):
    for ending in ("", "\n", "\r\n", "\n\n"):
        text = secret.rstrip("\n").replace("\n", ending[:-1].strip("\n") + "\n") + ending
        assert secret_in(text.encode(encoding)) == secret


def test_what_is_no_secret_is_refused_with_its_cause(tmp_path):
    for content, words in {
        b"\n": "empty",
        b"admin\nhunter2\n": "one line",
        b"hunter2\xff": "not text",
        new_key(tmp_path / "key").encode(): "public key",
        KEY[:150].encode(): "cut short",
        b"PuTTY-User-Key-File-3: ssh-ed25519\nhunter2": "puttygen",
        b"x" * 70_000: "64 KiB",
    }.items():
        with pytest.raises(errors.InvalidArgument, match=words) as raised:
            secret_in(content)
        assert "hunter2" not in raised.value.message
    with pytest.raises(errors.InvalidArgument, match="name is"):
        SecretStore(tmp_path).put("../key", "x")


def test_the_command_stores_replaces_lists_and_removes_for_the_agents_user():
    with reachable_folder() as state:
        os.chown(state, owner := os.getuid() or 65534, -1)

        def secret(*words, given=""):
            done = subprocess.run(
                [*SECRET_COMMAND, "--state", state, *words], input=given, text=True, capture_output=True
            )
            return done.stdout + done.stderr

        assert secret("Lab-Key", given=KEY).startswith("Stored the private key")
        assert secret("--list") == "lab-key\tprivate key\n"
        terminal, its_end = pty.openpty()
        command = [*SECRET_COMMAND, "lab-key", "--state", state]
        with subprocess.Popen(command, stdin=its_end, stdout=its_end, stderr=its_end, start_new_session=True):
            os.close(its_end)
            shown = b""
            for expected, typed in ((b"command): ", b"hunter2\n"), (b"Again: ", b"hunter2\n"), (b"Replaced", b"")):
                while expected not in shown:
                    shown += os.read(terminal, 1000)
                os.write(terminal, typed)
        os.close(terminal)
        assert (b"hunter2" in shown, SecretStore(state).get("lab-key")) == (False, "hunter2")
        stats = [each.stat() for each in sorted(state.rglob("*"))]
        assert [(each.st_uid, each.st_mode & 0o777) for each in stats] == [(owner, 0o700), (owner, 0o600)]
        assert (secret("lab-key", "--remove"), SecretStore(state).names()) == ("Removed the secret lab-key.\n", [])


async def test_nothing_is_sent_until_an_admin_has_pinned_the_endpoints_key(tmp_path):
    logins, secrets = DeviceLogins(tmp_path), SecretStore(tmp_path)
    with running_sshd() as sshd:
        device, folder = assigned(sshd.port), sshd.key.parent
        assert "`bedkeeper bed connect bed-a`" in await why_not(logins, device)
        pinned = await logins.pin_host_key(device)
        assert (pinned.key, pinned.is_new, (await logins.pin_host_key(device)).is_new) == (sshd.host_key, True, False)
        assert "bedkeeperd agent secret lab-key" in await why_not(logins, device)
        secrets.put("lab-key", KEY)
        assert "Permission denied" in await why_not(logins, device)
        secrets.put("lab-key", sshd.key.read_text())
        assert await home_of(logins, device) == await home_of(logins, assigned(sshd.port, "renamed")) == sshd.home

        secrets.put("other", "hunter2")
        for moved in (assigned(sshd.port, host="localhost"), assigned(sshd.port, "rtr0", secret="other")):
            assert "no pinned host key" in await why_not(logins, moved)
        assert "is a private key" in await why_not(logins, assigned(sshd.port, enable_secret="lab-key"))

        locked = asyncssh.read_private_key(sshd.key).export_private_key(
            passphrase="phrase", rounds=1, ignore_few_rounds=True
        )
        secrets.put("lab-key", secret_in(locked))
        assert "passphrase_secret" in await why_not(logins, device)
        device = assigned(sshd.port, passphrase_secret="other")
        assert "does not open" in await why_not(logins, device)
        secrets.put("other", "phrase")
        assert await home_of(logins, device) == sshd.home

        # As after a reinstall, with a key of the same type and then of another.
        pins = HostKeyPins(tmp_path)
        for kind in ("ssh-ed25519", "ecdsa-sha2-nistp256"):
            pins.put(pins.get(LOOPBACK, sshd.port).model_copy(update={"key": new_key(tmp_path / "old", kind)}))
            accepted = (folder / "log").read_text().count("Accepted")
            advice = "`bedkeeper bed connect bed-a --accept-host-key lb0`"
            assert advice in await why_not(logins, device)
            with pytest.raises(errors.DeviceUnavailable, match=advice):
                await logins.pin_host_key(device)
            assert (folder / "log").read_text().count("Accepted") == accepted
            assert (await logins.pin_host_key(device, accept_changed=True)).is_new
            assert await home_of(logins, device) == sshd.home


async def test_a_device_with_only_old_algorithms_works_only_where_the_manifest_allows_them(tmp_path):
    logins = DeviceLogins(tmp_path)
    with running_sshd("KexAlgorithms diffie-hellman-group1-sha1\nCiphers aes128-cbc\nMACs hmac-md5") as sshd:
        SecretStore(tmp_path).put("lab-key", sshd.key.read_text())
        strict, allowed = assigned(sshd.port), assigned(sshd.port, old_algorithms=True)
        with pytest.raises(errors.DeviceUnavailable, match=r"key exchange with lb0 failed.*old_algorithms"):
            await logins.pin_host_key(strict)
        await logins.pin_host_key(allowed)
        assert await home_of(logins, allowed) == sshd.home
        said = await why_not(logins, strict)
        assert ("old_algorithms" in said, "host key" in said) == (True, False)


class PasswordOnly(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return password == "pw"


async def test_a_dsa_host_key_3des_and_a_password_beside_a_key(tmp_path):
    """OpenSSH has dropped DSA, so asyncssh is the device here."""
    options = {"server_host_keys": [asyncssh.generate_private_key("ssh-dss")], "encryption_algs": ["3des-cbc"]}
    logins, secrets = DeviceLogins(tmp_path), SecretStore(tmp_path)
    secrets.put("lab-key", KEY)
    secrets.put("pw", "pw")
    async with await asyncssh.create_server(PasswordOnly, LOOPBACK, 0, **options) as server:
        device = assigned(server.get_port(), old_algorithms=True, password_secret="pw")
        assert (await logins.pin_host_key(device)).key.startswith("ssh-dss ")
        async with await logins.connect(device) as connection:
            assert connection.get_extra_info("send_cipher") == "3des-cbc"
        assert "Permission denied" in await why_not(logins, assigned(server.get_port(), old_algorithms=True))


def test_bed_show_says_what_the_agent_offers(lab, tmp_path):
    (manifest := tmp_path / "lab.yaml").write_bytes(AGENT_LAB.replace(b"rack-", b"absent-"))
    lab.admin.ok("doc", "put", "beds", manifest)
    shown = lab.alice.ok("bed", "show", "bed-a")
    assert all(words in shown for words in ("absent-1", "ssh, console, power", "ssh, power by absent-2"))
    assert "lab.example" not in shown
