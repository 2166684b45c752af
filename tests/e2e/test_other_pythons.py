"""The client, the command and the plugin on other Pythons and systems. `make pythons` tries them all."""

import hashlib
import json
import os
import signal
import socket
import tomllib
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from packaging.requirements import Requirement

from bedkeeper.resources.packing import pack
from bedkeeper_common.ports import Ports
from tests.support import pythons
from tests.support.lab import read_until
from tests.support.tools import ROOT

pytestmark = pytest.mark.timeout(400)

KINDS, SYSTEMS = [pythons.oldest], [pythons.as_on_macos]
if os.getenv("BEDKEEPER_TEST_ALL_PYTHONS"):
    KINDS += [pythons.newest, pythons.beside_snappi, pythons.beside_robotframework_browser, pythons.windows]
    SYSTEMS += [pythons.oldest, pythons.newest, pythons.windows]

PROGRAM = """
import asyncio, hashlib, importlib, pathlib, pkgutil, sys
import bedkeeper, bedkeeper.aio
from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import JobFile
from bedkeeper.errors import LeaseUnavailable
from bedkeeper.resources import job_files, packing

for module in pkgutil.walk_packages(bedkeeper.__path__, "bedkeeper."):
    # These are not for Windows, or need OpenTelemetry's SDK.
    if module.name.rpartition(".")[2] not in ("__main__", "orphans", "folders", "span_privacy", "sampling"):
        importlib.import_module(module.name)

with bedkeeper.Client() as lab:
    try:
        with lab.hold("bed-a", keep_on_failure="1h") as bed:
            bed.checkpoint()
            try:
                lab.book("bed-a")
            except LeaseUnavailable:
                raise ZeroDivisionError
    except ZeroDivisionError as failure:
        print(*failure.__notes__)
    lab.release("bed-a")

async def hold_until_cancelled():
    async with bedkeeper.aio.Client() as lab:
        async def hold():
            async with lab.hold("bed-a") as bed:
                await bed.fence()
                held.set()
                await asyncio.sleep(600)
        held, task = asyncio.Event(), asyncio.ensure_future(hold())
        await asyncio.wait([task, asyncio.ensure_future(held.wait())], return_when="FIRST_COMPLETED")
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and not [lease async for lease in lab.leases.live()]
asyncio.run(hold_until_cancelled())

print(hashlib.sha256(packing.pack(pathlib.Path("suite")).content).hexdigest())

job_files._Contents.read = lambda *_: [b"a\\nb"]
unfit = ["../x", "taken/x"] + ["..\\\\x", "C:x", "a:b", "nul", "a/COM1.txt", "dot."] * (sys.platform == "win32")
for repeat in range(2):
    digest = hashlib.sha256(b"a\\nb").hexdigest()
    files = [JobFile(path=path, size=3, sha256=digest) for path in ["taken", "a/b", *unfit]]
    job_files.save_files(None, "12345678", files, pathlib.Path("saved"))
    assert [file.path for file in files if file.problem] == unfit, files
"""

SUITE = """
import time

def test_holds(bed):
    bed.fence()

def test_is_cut_short(bed):
    print("sleeping on", bed.lease_id)
    time.sleep(600)
"""

# The command and an orphan of it each keep a connection open for as long as they live.
TREE = """
import os, socket, subprocess, sys, time
port, role = sys.argv[1:3]
if role == "starter":
    subprocess.Popen([sys.executable, __file__, port, "orphan", *sys.argv[3:]], start_new_session=len(sys.argv) == 3,
                     env={} if len(sys.argv) > 3 and sys.platform != "win32" else None)
    sys.exit()
connection = socket.create_connection(("127.0.0.1", int(port)))
connection.sendall(b"%d\\n" % os.getppid())
if role == "command":
    subprocess.run([sys.executable, __file__, port, "starter"])
    # This one shows no environment.
    subprocess.run([sys.executable, __file__, port, "starter", "bare"])
    print("ready")
    sys.exit(int(connection.recv(1) or 1))
connection.recv(1)
"""


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    made = {}
    with ExitStack() as stack:

        def python_of(kind):
            if kind not in made:
                made[kind] = stack.enter_context(kind(tmp_path_factory.mktemp(kind.__name__)))
            return made[kind]

        yield python_of


@pytest.mark.parametrize("kind", KINDS)
def test_a_program_the_command_and_a_pytest_session_hold_a_bed(kind, install, lab, alice, tmp_path):
    python = install(kind)
    for folder in ("suite", "saved"):
        (tmp_path / folder).mkdir()
    (tmp_path / "suite/test_it.py").write_text(SUITE)
    (tmp_path / "program.py").write_text(PROGRAM)

    code, output = python.run(alice, "program.py", cwd=tmp_path)
    assert (code, "bed-a is kept as your booking" in output) == (0, True), output
    assert hashlib.sha256(pack(tmp_path / "suite").content).hexdigest() in output
    assert (tmp_path / "saved/a/b").read_bytes() == b"a\nb"

    code, output = python.run(alice, "-m", "bedkeeper", "facts", "bed-a", "--json", cwd=tmp_path)
    assert json.loads(output) == alice.json("facts", "bed-a")
    code, output = python.run(alice, "-m", "bedkeeper", "book", "*", "--for", "1h", "--json", cwd=tmp_path)
    assert (code, "*" in json.loads(output)["error"]["message"]) == (1, True), output
    code, output = python.run(alice, "-m", "bedkeeper", "book", "--no-such", cwd=tmp_path)
    assert (code, "No such option" in output) == (2, True), output

    session = ("-m", "pytest", "-s", "suite")
    code, output = python.run(
        alice, "-m", "bedkeeper", "exec", "bed-a", "--", python.program, *session, "-kholds", cwd=tmp_path
    )
    assert (code, "1 passed" in output) == (0, True), output
    with python.running(alice, *session, cwd=tmp_path) as running:
        lease_id = read_until(running, "sleeping on").split()[-1]
        lab.admin.ok("lease", "release", lease_id, "--force", "--reason", "smoke")
        output = running.communicate()[0]
    assert ("1 failed, 1 passed" in output, "since its bed was lost" in output) == (True, True), output


@contextmanager
def tree(python, shell, folder):
    """Gives `exec`, the command's connection and its parent's id. All of the tree must have ended with the block."""
    with Ports() as ports, socket.create_server(("127.0.0.1", port := ports.any())) as server, ExitStack() as stack:
        server.settimeout(120)
        command = ("exec", "bed-a", "--wait", "2m", "--", python.program, "tree.py", port, "command")
        running = stack.enter_context(python.running(shell, "-m", "bedkeeper", *command, cwd=folder))
        read_until(running, "ready")
        connections = [stack.enter_context(server.accept()[0]) for _ in range(3)]
        parents = [int(each.recv(100)) for each in connections]
        yield running, connections[0], parents[0]
        for each in connections:
            each.settimeout(30)
            with pytest.raises(ConnectionResetError):  # noqa: PT012 (Wine resets where Linux closes)
                if not each.recv(1):
                    raise ConnectionResetError


@pytest.mark.parametrize("kind", SYSTEMS)
def test_exec_stops_the_whole_tree_however_it_ends(kind, install, lab, alice, tmp_path):
    python = install(kind)
    (tmp_path / "tree.py").write_text(TREE)
    with tree(python, alice, tmp_path) as (running, command, _):
        command.sendall(b"7")
        assert running.wait() == 7
    with tree(python, alice, tmp_path) as (running, _, _):
        lab.admin.ok("lease", "release", "bed-a", "--force", "--reason", "smoke")
        assert running.wait() == 6
    with tree(python, alice, tmp_path) as (running, _, _):
        running.kill()
    if kind is not pythons.windows:  # There the command's parent is the python.exe of its environment.
        with tree(python, alice, tmp_path) as (running, _, guardian):
            os.kill(guardian, signal.SIGKILL)
            assert running.wait() == 5


INTERRUPTED = """
import sys, time
from bedkeeper import Client
try:
    print("ready")
    time.sleep(600)
except KeyboardInterrupt:
    with Client() as lab:
        sys.exit(7 if list(lab.leases.live()) else 0)
"""

TAKING_TURNS = """
import pathlib, subprocess, sys
from bedkeeper.pytest_plugin.context_lock import lock_context
count = pathlib.Path("count")
if len(sys.argv) == 1:
    count.write_text("0")
    for child in [subprocess.Popen([sys.executable, __file__, "child"]) for _ in range(3)]:
        assert child.wait() == 0
    sys.exit(print(count.read_text()))
for _ in range(200):
    with lock_context(count):
        count.write_text(str(int(count.read_text()) + 1))
"""

if pythons.windows in KINDS:

    def test_on_windows_ctrl_c_is_the_commands_and_workers_take_turns(install, alice, tmp_path):
        python = install(pythons.windows)
        (tmp_path / "interrupted.py").write_text(INTERRUPTED)
        command = ("-m", "bedkeeper", "exec", "--", python.program, "interrupted.py")
        with python.running(alice, *command, cwd=tmp_path) as running:
            read_until(running, "ready")
            # As a console tells each of its processes. Wine turns the signal into Ctrl-C.
            for process in psutil.process_iter(["name", "cwd"]):
                if process.info == {"name": "python.exe", "cwd": str(tmp_path)}:
                    process.send_signal(signal.SIGINT)
            output = running.communicate(timeout=60)[0]
        assert (running.returncode, "Traceback" in output) == (7, False), output

        (tmp_path / "turns.py").write_text(TAKING_TURNS)
        assert python.run(alice, "turns.py", cwd=tmp_path) == (0, "600\n")


def test_on_an_old_python_the_servers_extras_install_nothing_and_bedkeeperd_says_why(install, alice, tmp_path):
    python = install(pythons.oldest)
    code, output = python.run(alice, python.command[0].with_name("bedkeeperd"), "up", cwd=tmp_path)
    assert (code, "needs Python 3.11 or newer" in output) == (1, True), output
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    del extras["import"]  # That one is the client's.
    for needed in (Requirement(each) for extra in extras.values() for each in extra):
        assert needed.name == "bedkeeper" or (needed.marker and not needed.marker.evaluate({"python_version": "3.10"}))
