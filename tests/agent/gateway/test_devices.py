"""Logging in to devices, and telling that a command has failed."""

import asyncssh
import pytest

from bedkeeper import errors
from bedkeeper_common.ports import Ports
from bedkeeper_gateway import changing
from bedkeeper_gateway.config import read_config
from bedkeeper_gateway.devices.access import ConfiguredAccess
from bedkeeper_gateway.devices.replies import ErrorDetector
from bedkeeper_gateway.devices.ssh import logged_in, plain_login
from bedkeeper_gateway.server.refusals import Refusal
from bedkeeper_gateway.state_directory import TaskFiles
from bedkeeper_simulation import devices
from bedkeeper_simulation.bed import SimulatedBed
from tests.support.openssh import Sshd, new_key, running_sshd


@pytest.fixture(scope="module")
def sshd():
    with running_sshd() as device:
        yield device


def config_with(folder, lines, top=""):
    (folder / "gateway.toml").write_text(f'bed = "a"\n{top}\n[[devices]]\nname = "lb0"\ntype = "b"\n{lines}')
    return read_config(folder / "gateway.toml")


def login_with(folder, lines):
    return plain_login(config_with(folder, lines).devices[0])


async def refusal_of(login):
    with pytest.raises(Refusal) as raised:
        async with logged_in("lb0", login):
            pass
    assert not raised.value.reached_device
    return str(raised.value)


async def test_openssh_takes_its_key_however_it_was_saved_and_no_other(sshd, tmp_path):
    login = sshd.login.replace(str(sshd.key), "key")
    pem = asyncssh.read_private_key(sshd.key).export_private_key("pkcs8-pem")
    for content in (sshd.key.read_bytes(), b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n").strip()):
        (tmp_path / "key").write_bytes(content)
        async with logged_in("lb0", login_with(tmp_path, login)) as session:
            assert (await session.ask("pwd", timeout=None)).output == f"{sshd.home}\n"
    new_key(tmp_path / "key")
    assert "Permission denied" in await refusal_of(login_with(tmp_path, login))


async def test_a_failed_key_exchange_is_not_called_a_wrong_host_key(sshd, tmp_path):
    login = login_with(tmp_path, sshd.login)
    assert "does not have the pinned host key" in await refusal_of(login | {"host_key": new_key(tmp_path / "a")})
    other_type = new_key(tmp_path / "b", "ecdsa-sha2-nistp256")
    assert "host key of the pinned type" in await refusal_of(login | {"host_key": other_type})
    with running_sshd("KexAlgorithms diffie-hellman-group1-sha1") as old:
        said = await refusal_of(login_with(tmp_path, old.login))
    assert ("key exchange with lb0 failed" in said, "group1-sha1" in said, "host key" in said) == (True, True, False)


@pytest.mark.parametrize(("install", "code"), [("works", 0), ("is invalid", 1), ("fails", 1)])
async def test_a_change_stops_at_an_error_from_a_device_that_sends_no_exit_status(tmp_path, install, code):
    bed = SimulatedBed(tmp_path)
    with Ports() as ports:
        bed.write("a", ports)
        devices.edit(path := bed.device("lb0"), install=install, sends_exit_status=False)
        async with devices.serving([path]):
            logins = {"lb0": plain_login(read_config(bed.config).device("lb0"))}
            assert await changing.apply(logins, ["install R2", "clear sessions"]) == code
    assert ("clear sessions" in devices.commands_heard(path)) == (code == 0)


@pytest.mark.parametrize(
    ("pattern", "command", "code"),
    [
        ("", "seq 100000; echo % Invalid input", 1),
        ("", "echo Aborted: no room", 0),
        ("error_pattern = '^Aborted:'", "echo start; printf 'Aborted: no room'", 1),
        ("error_pattern = '(?!)'", "echo % Invalid input", 0),
        ("error_pattern = '^Aborted:'", r"printf '\033[31mAborted\033[0m: no room'", 1),
        ("error_pattern = '(?!)'", "false", 1),
    ],
)
async def test_a_devices_own_pattern_replaces_the_usual_ones_and_all_output_is_read(
    sshd, tmp_path, pattern, command, code
):
    assert await changing.apply({"lb0": login_with(tmp_path, f"{sshd.login}\n{pattern}")}, [command]) == code


@pytest.mark.parametrize(
    ("output", "with_no_status", "with_zero"),
    [
        ("% Invalid input detected at '^' marker.", True, True),
        ("ok\r\n% Incomplete command.\r\n", True, True),
        ('% Ambiguous command:  "sh"', True, True),
        ("%Error opening tftp://server/image (Timed out)", True, True),
        ("   ^\nsyntax error, expecting <command>.", True, True),
        ("error: syntax error, expecting <command>: foo", True, True),
        ("Unknown command: foo", True, True),
        ("\033[31m% Invalid input\033[0m", True, True),
        ("\033]0;lb0\007\033(B\033[2K\a% \033[1;38:5:9mInvalid\033[m input", True, True),
        ("\033[32mFailed: 0\033[0m", False, False),
        ("% The image is damaged", True, False),
        ("error: could not fetch the package", True, False),
        ("Command fail. Return code -61", True, False),
        ("% Warning: saving may take a while", False, False),
        ("%LINK-3-UPDOWN: Interface Gi0/1, changed state to up", False, False),
        ("0 input errors, 0 CRC\nErrors 0\nFailed: 0\n100% done", False, False),
    ],
)
def test_the_usual_errors_are_seen_wherever_the_output_is_cut(output, with_no_status, with_zero):
    for cut in range(len(output)):
        watch = ErrorDetector(None)
        watch.read(output[:cut].encode())
        watch.read(output[cut:].encode())
        assert (watch.has_failed(None), watch.has_failed(0), watch.has_failed(1)) == (with_no_status, with_zero, True)


def test_a_job_gets_a_private_key_only_if_the_admin_says_so(tmp_path):
    device, files = Sshd(tmp_path, 22, tmp_path / "key", new_key(tmp_path / "key")), TaskFiles(tmp_path, tmp_path)
    ConfiguredAccess(config_with(tmp_path, device.login)).give_logins(files, "run", {})
    assert ("private_key" in files.logins.read_text(), files.device_keys.exists()) == (False, False)
    ConfiguredAccess(config_with(tmp_path, device.login, "runner.share_keys = true")).give_logins(files, "run", {})
    assert [each.read_text() for each in files.device_keys.iterdir()] == [device.key.read_text()]
    files.remove_secrets()
    assert not files.device_keys.exists()


def test_a_login_that_cannot_work_is_refused_with_its_cause_and_no_secret(tmp_path):
    public = new_key(tmp_path / "key")
    secret = (tmp_path / "key").read_text()
    (tmp_path / "key.pub").write_text(public)
    asyncssh.read_private_key(tmp_path / "key").write_private_key(tmp_path / "locked", "pkcs8-pem", "hunter2")
    for lines, words in {
        "": "give a password or a private_key",
        'ssh.private_key = "gone"': "No such file",
        'ssh.private_key = "key.pub"': "not a private key",
        'ssh.private_key = "locked"': "no passphrase",
        f'ssh.private_key = """{secret}"""': "the name of a file",
        'ssh.private_key = "key"\nerror_pattern = "bad|"': "matches every line",
    }.items():
        with pytest.raises(errors.InvalidArgument, match=words) as raised:
            config_with(tmp_path, f'ssh.host = "h"\nssh.username = "u"\nssh.host_key = "{public}"\n{lines}')
        assert secret.splitlines()[2] not in raised.value.message
