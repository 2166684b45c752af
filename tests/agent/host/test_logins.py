"""Real SSH tools through a login, to real OpenSSH."""

import asyncio
import filecmp
import json
import os
import pickle
import re
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import asyncssh
import pytest

from bedkeeper import Login
from bedkeeper.contexts import read_context
from bedkeeper.errors import NotFound
from bedkeeper_agent.logins.server import MOST_STRANGERS
from tests.support import booking as manifests
from tests.support.lab import BIN, CLEAN_ENV, Shell, paused
from tests.support.logins import connect, entry_of, run_on, serve
from tests.support.openssh import running_sshd
from tests.support.real_bed import running_real_bed
from tests.support.tools import PATH, UNPACKED, output_of, tool
from tests.support.waiting import eventually

BED = "login-bed"
ODD_NAME = 'x *"; ProxyCommand $(id) %h'


@pytest.fixture(scope="module")
def sshd():
    with running_sshd("Subsystem sftp internal-sftp\nAcceptEnv COLOUR\nLogLevel DEBUG1") as device:
        yield device


@pytest.fixture
def alice(lab, sshd, tmp_path):
    serve(lab, [{"name": BED, "devices": [entry_of(sshd)]}], {"lab-key": sshd.key.read_text()})
    return Shell(lab.alice.env | {"XDG_STATE_HOME": str(tmp_path / '100% "odd"'), "PATH": PATH})


@pytest.fixture
def login(alice):
    with alice.client() as client:
        return client.book(BED).login("LB0")


@contextmanager
def forwarding(shell, *arguments):
    with shell.start("forward", *arguments, stderr=subprocess.DEVNULL) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.terminate()


def test_a_lease_of_two_beds_has_a_login_to_each_beds_own_device(lab, sshd):
    script = (
        "import os, pathlib, bedkeeper.contexts as c\n"
        "bed = c.read_context(pathlib.Path(os.environ['BEDKEEPER_CONTEXT']))\n"
        "print(*(bed.on(name).login('lb0').username for name in bed.beds))"
    )
    with running_sshd("") as other:
        devices = {BED: entry_of(sshd), "second": entry_of(other)}
        devices["second"]["ssh"]["secret"] = "other-key"
        serve(
            lab,
            [{"name": name, "devices": [each]} for name, each in devices.items()],
            {"lab-key": sshd.key.read_text(), "other-key": other.key.read_text()},
        )
        with lab.alice.client() as client:
            booking = client.book(beds=list(devices))
            usernames = [booking.on(name).login("lb0").username for name in devices]
            assert [client.logins.ssh(f"{name}/lb0").username for name in devices] == usernames
            assert [run_on(booking.on(name).login("lb0"), "pwd").strip() for name in devices] == [
                str(sshd.home),
                str(other.home),
            ]
            client.release(booking)
        assert len(set(lab.alice.ok("exec", *devices, "--wait", "1m", "--", sys.executable, "-c", script).split())) == 2


def test_the_usual_tools_work_with_no_prompt_and_are_on_record(lab, alice, sshd, tmp_path):
    assert "You hold no lease" in alice("access", BED).stderr
    assert f"bedkeeper ssh {BED}/lb0" in alice.ok("book", BED)
    access = alice.json("access", BED)
    assert access == alice.json("access", BED)
    login = Login(**access["logins"]["lb0"])
    done = alice("ssh", f"{BED}/lb0", "--", "cat; echo oops >&2; exit 7", input="typed")
    assert (done.returncode, done.stdout, done.stderr) == (7, "typed", "oops\n")

    (config := tmp_path / "config").write_text(alice.ok("ssh-config", BED))
    kept = [path for path in tmp_path.rglob("*") if path.is_file() and path != config]
    assert [stat.S_IMODE(path.stat().st_mode) for path in kept] == [0o600] * 2
    host, options = f"{BED}-lb0", ("-F", config, "-oBatchMode=yes")
    (large := tmp_path / "large").write_bytes(os.urandom(40_000_000))
    output_of(tool("scp"), *options, large, f"{host}:large")
    output_of(tool("sftp"), *options, "-b-", host, input=f"get large {tmp_path}/back\n")
    assert filecmp.cmp(large, tmp_path / "back", shallow=False)
    # The device's user cannot reach the checkout.
    for path in (tool("rsync"), *UNPACKED.glob("lib/*/libpopt.so.*")):
        shutil.copy(path, sshd.home)
    rsync = (sshd.home / "rsync", "-e", f"{tool('ssh')} -F {config}", "--rsync-path=LD_LIBRARY_PATH=. ./rsync")
    output_of(*rsync, f"{host}:large", tmp_path / "synced", env={"LD_LIBRARY_PATH": sshd.home})
    assert filecmp.cmp(large, tmp_path / "synced", shallow=False)
    ansible = {"ANSIBLE_HOME": str(tmp_path), "ANSIBLE_SSH_ARGS": f"-F {config}", "ANSIBLE_PIPELINING": "1"}
    ping = (BIN / "ansible", "all", "-i", f"{host},", "-m", "ping", "-e", "ansible_python_interpreter=/usr/bin/python3")
    assert '"pong"' in output_of(*ping, env=CLEAN_ENV | ansible | {"PATH": PATH, "LC_ALL": "C.UTF-8"}, input="")

    key_line = sshd.key.read_text().splitlines()[2]
    run_on(login, f"true {login.password} {key_line} {'x' * 5000}")
    events = alice.json("sessions", f"{BED}/lb0", "--limit", "1000")["events"]
    details = [each["detail"] for each in events]
    assert {"cat; echo oops >&2; exit 7", "sftp", "127.0.0.1", f"true *** *** {'x' * 984}..."} <= set(details)
    assert {each["user"] for each in events} == {"alice"}
    assert "exit 7" in lab.admin.ok("sessions", BED, "--limit", "1000")
    assert lab.bob.json("sessions", BED)["events"] == []
    logs = "".join(path.read_text() for path in (lab.state / "logs").glob("*.log")) + lab.agent.output
    records = b"".join(path.read_bytes() for path in lab.agent.state.glob("logins.sqlite*")).decode("latin-1")
    assert key_line not in logs + records + json.dumps(access) + "".join(path.read_text() for path in kept)
    assert login.password not in logs


async def test_channels_share_a_connection_and_pass_signals_and_refusals(login):
    async with connect(login, agent_forwarding=True) as connection:
        runs = await asyncio.gather(*(connection.run(f"echo $COLOUR {n}", env={"COLOUR": "red"}) for n in range(8)))
        assert [each.stdout for each in runs] == [f"red {n}\n" for n in range(8)]
        assert (await connection.run(input="echo $((6 * 7)); exit 3")).exit_status == 3
        process = await connection.create_process("echo started; exec sleep 60")
        await process.stdout.readline()
        process.send_signal("USR1")
        assert (await process.wait()).exit_signal[0] == "USR1"
        missing = await connection.run(subsystem="netconf")
        assert (missing.exit_status, "did not open the session" in missing.stderr) == (255, True)
        assert (await connection.run("echo $SSH_AUTH_SOCK$DISPLAY")).stdout == "\n"
        with pytest.raises(asyncssh.ChannelListenError):
            await connection.forward_remote_port("127.0.0.1", 0, "127.0.0.1", login.port)


async def test_a_slow_reader_at_either_end_costs_the_agent_little_memory(lab, login):
    agent, size = lab.agent.process, 200_000_000
    before, sizes = agent.memory_info().rss, []
    # A window that never fills, so only the socket holds the agent back.
    async with connect(login, encryption_algs=["aes128-gcm@openssh.com"], compression_algs=None) as connection:
        reading = await connection.create_process(f"head -c {size} /dev/zero", encoding=None, window=2**31 - 1)
        connection._transport.pause_reading()
        # The device's end has stalled once the agent has nothing to do.
        await eventually(lambda: agent.cpu_percent(0.3) < 10)
        sizes.append(agent.memory_info().rss)
        connection._transport.resume_reading()
        reading.close()
    async with connect(login, encryption_algs=["aes128-gcm@openssh.com"], compression_algs=None) as connection:
        slow = "for n in $(seq 40); do head -c 500000; sleep 0.01; done | wc -c"
        writing = await connection.create_process(slow, encoding=None)
        for _ in range(size // 1_000_000):
            if writing.channel.is_closing():
                break
            writing.stdin.write(bytes(1_000_000))
            await asyncio.gather(writing.stdin.drain(), return_exceptions=True)
            sizes.append(agent.memory_info().rss)
        assert await writing.stdout.read() == b"20000000\n"
    assert max(sizes) - before < 50_000_000


async def test_forwarding_reaches_the_device_and_no_other_spelling_of_a_host(login, sshd):
    with socket.create_server(("127.0.0.2", 0)) as outside:
        port = outside.getsockname()[1]
        async with connect(login) as connection:
            for host in ("localhost", "127.0.0.1", "lb0"):
                reader, writer = await connection.open_connection(host, sshd.port)
                assert (await reader.readline()).startswith(b"SSH-2.0-OpenSSH")
                writer.close()
            for host in ("127.0.0.2", "127.2", "2130706434", "0x7f000002", "::ffff:127.0.0.2", "127.0.0.2.", ""):
                with pytest.raises(asyncssh.ChannelOpenError, match="not on a device or an address of your lease"):
                    await connection.open_connection(host, port)
        outside.setblocking(False)
        with pytest.raises(BlockingIOError):
            outside.accept()
    assert set(re.findall(r"target (\S*) port", (sshd.home.parent / "log").read_text())) == {"localhost", "127.0.0.1"}


def test_wrong_passwords_and_idle_connections_keep_no_holder_out(login):
    for wrong in (replace(login, password="wrong"), replace(login, password=""), replace(login, username="admin")):
        with pytest.raises(asyncssh.PermissionDenied):
            run_on(wrong, "true")
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection((login.host, login.port), 60))
            for _ in range(MOST_STRANGERS + 20)
        ]
        assert run_on(login, "echo in") == "in\n"
        while idle[0].recv(4096):
            pass


def test_a_device_name_stays_text_and_a_new_manifest_cuts_a_session(lab, alice, sshd, tmp_path):
    serve(lab, [{"name": BED, "devices": [entry_of(sshd, ODD_NAME)]}], {})
    alice.ok("book", BED)
    (config := tmp_path / "config").write_text(alice.ok("ssh-config", BED))
    [host] = re.findall(r"(?m)^Host (.*)", config.read_text())
    assert host == f"{BED}-x_____ProxyCommand___id___h"
    assert output_of(tool("ssh"), "-F", config, host, "echo in") == "in\n"
    with alice.running("ssh", f"{BED}/{ODD_NAME}", "--", "echo started; cat") as session:
        assert session.stdout.readline() == "started\n"
        serve(lab, [{"name": BED, "devices": [{"name": ODD_NAME, "type": "load-balancer"}]}], {})
        assert "no longer gives this agent" in session.stdout.read()


async def test_a_slow_reader_gets_all_that_a_device_said_before_it_hung_up(lab, alice):
    said, hung_up = os.urandom(3_000_000), asyncio.Event()

    async def answer_and_hang_up(process):
        process.stdout.write(said)
        connection = process.channel.get_connection()
        process.exit(4)
        await process.wait_closed()
        connection.close()
        hung_up.set()

    class Anyone(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    options = {"server_host_keys": [asyncssh.generate_private_key("ssh-ed25519")], "encoding": None}
    async with asyncssh.listen(
        "127.0.0.1", 0, server_factory=Anyone, process_factory=answer_and_hang_up, **options
    ) as device:
        beds = [{"name": BED, "devices": [entry_of(SimpleNamespace(port=device.get_port()))]}]
        await asyncio.to_thread(serve, lab, beds, {})
        with alice.client() as client:
            booking = client.book(BED)
            login = booking.login("lb0")
        assert pickle.loads(pickle.dumps(booking)).lease_id == booking.lease_id
        async with connect(login) as connection:
            process = await connection.create_process("show all", encoding=None, window=32768)
            await hung_up.wait()
            await eventually(lambda: "disconnected" in alice.ok("sessions", BED, "--limit", "1"))
            process.stdin.write_eof()
            done = await process.wait()
            assert (done.stdout == said, done.exit_status) == (True, 4)
    done = alice("ssh", f"{BED}/lb0", "--", "true")
    assert (done.returncode, "Cannot log in to lb0" in done.stderr) == (255, True)


def test_a_shell_gets_a_login_to_a_shared_device_of_a_bed_with_no_agent(lab, alice, sshd, monkeypatch):
    shared = entry_of(sshd, "core", agent=lab.agent.name)
    with lab.admin.client() as admin:
        admin.documents.put("beds", manifests.manifest_of(manifests.bed("plain", uses=["core"]), shared=[shared]))
    for export in shlex.split(alice.ok("book", "plain", "--shell"))[1::2]:
        monkeypatch.setenv(*export.removesuffix(";").split("=", 1))
    context, logins = Path(os.environ["BEDKEEPER_CONTEXT"]), Path(os.environ["BEDKEEPER_LOGINS"])
    booking = read_context(context)
    assert run_on(booking.login("core"), "echo in") == "in\n"
    with pytest.raises(NotFound, match="no login to 'lb0'"):
        booking.login("lb0")
    assert stat.S_IMODE(logins.stat().st_mode) == 0o600
    context.unlink()
    shutil.rmtree(logins.parent)


SUITE = """
import asyncio, json, os, asyncssh
from dataclasses import asdict

def test_logs_in(bed):
    entry = json.load(open(os.environ["BEDKEEPER_LOGINS"]))["lb0"]
    assert entry == asdict(bed.login("lb0")) | {"private_key": entry["private_key"]}
    known = ([asyncssh.import_public_key(entry["host_key"])], [], [])

    async def run(**proof):
        where = entry["host"], entry["port"]
        async with asyncssh.connect(*where, username=entry["username"], known_hosts=known, **proof) as device:
            return (await device.run("echo $USER")).stdout

    assert asyncio.run(run(password=entry["password"])) == "admin\\n"
    assert asyncio.run(run(client_keys=[entry["private_key"]])) == "admin\\n"
"""


def test_one_suite_logs_in_under_exec_and_with_the_fixture(lab, alice, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    suite = (BIN / "pytest", "-q", "-p", "no:cacheprovider", tmp_path)
    assert "1 passed" in alice.ok("exec", BED, "--", *suite, cwd=tmp_path)
    assert "1 passed" in output_of(*suite, env=CLEAN_ENV | alice.env, cwd=tmp_path)
    with paused(lab.agent.process):
        done = alice("exec", BED, "--wait", "1m", "--", "sh", "-c", 'cat "$BEDKEEPER_LOGINS"')
    assert (done.returncode, done.stdout, "no logins to the devices of rack-1" in done.stderr) == (0, "{}", True)


def test_terminals_netmiko_and_haproxy_on_real_devices(lab):
    import netmiko

    alice = Shell(lab.alice.env | {"PATH": PATH})
    with running_real_bed("lb0", "server0", "client0") as bed, alice.client() as client:
        lb = bed["lb0"]
        devices = [lb.entry("lb-password"), bed["server0"].entry(), bed["client0"].entry()]
        serve(lab, [{"name": "real", "devices": devices}], {"lab-key": bed.key.read_text(), "lb-password": lb.password})
        booking = client.book("real", need=["load-balancer", "client"], addresses=1)
        login, [address] = booking.login("lb0"), booking.addresses
        assert set(alice.json("access", "real")["logins"]) == {"lb0", "client0"}
        assert "does not hold server0" in alice("ssh", "real/server0", "--", "true").stderr

        where = {"host": login.host, "port": login.port, "username": login.username, "password": login.password}
        with netmiko.ConnectHandler(device_type="linux", **where) as shell:
            assert shell.send_command("hostname").strip() == "lb0"

        async def use_terminal():
            async with connect(login) as connection:
                script = "trap 'stty size; exit 5' WINCH; echo $TERM $(stty size); while :; do sleep 0.05; done"
                process = await connection.create_process(script, term_type="vt220", term_size=(100, 30))
                assert await process.stdout.readline() == "vt220 30 100\r\n"
                process.change_terminal_size(132, 50)
                done = await process.wait()
                assert (done.stdout, done.exit_status) == ("50 132\r\n", 5)
                # The server is on the bed's own network, and not in the lease.
                for outside in (f"{bed.network}.30", "server0"):
                    with pytest.raises(asyncssh.ChannelOpenError, match="not on a device or an address of your"):
                        await connection.open_connection(outside, 80)

        asyncio.run(use_terminal())

        listen = f"printf 'frontend vip\\n bind {address}:81\\n default_backend web\\n' >> /etc/haproxy/haproxy.cfg"
        run_on(login, f"ip address add {address}/26 dev eth0 && {listen} && lb-reload")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for arguments in (("real/lb0", 80), ("real/client0", 81, "--to", address)):
            with forwarding(alice, *arguments) as port, direct.open(f"http://127.0.0.1:{port}/") as answer:
                assert answer.read() == b"hello from server0\n"
        assert "not an address of your lease" in alice("forward", "real/lb0", 80, "--to", f"{bed.network}.30").stderr
        assert lb.password not in lab.agent.output + alice.ok("access", "real") + alice.ok("sessions", "real")


def test_the_owner_gets_onto_a_bed_that_a_failed_command_has_kept(alice):
    assert alice("exec", BED, "--keep-on-failure", "1h", "--", "false").returncode == 1
    assert alice("ssh", f"{BED}/lb0", "--", "echo", "still mine").stdout == "still mine\n"


async def test_a_terminal_shows_a_notice_apart_from_the_device_s_output(lab, login):
    async with connect(login) as connection, connection.create_process("echo up; cat", term_type="xterm") as terminal:
        assert (await terminal.stdout.readline()).strip() == "up"
        wait = lab.admin.json("book", BED, "--maintenance", "--wait", "10m", "--detach")
        try:
            said = await terminal.stderr.readuntil("or release it")
        finally:
            lab.admin.ok("wait", "cancel", wait["wait_id"])
        assert f"bedkeeper: admin is waiting to maintain {BED}, which alice holds." in said
        terminal.stdin.write("still here\n")
        assert (await terminal.stdout.readline()).strip() == "still here"
