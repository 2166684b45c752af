"""A whole lab as real processes, started by the real launcher, and the real command to talk to it."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil

from bedkeeper import Client
from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_FREE_IN_RECORDS
from bedkeeper.errors import Unavailable
from bedkeeper.transport.channels import Transport
from bedkeeper_common.ports import Ports
from tests.support.booking import LAB
from tests.support.forking import can_fork, run_forked, start_server
from tests.support.postgres import reachable_folder
from tests.support.waiting import wait_until

BIN = Path(sys.executable).parent
# The developer's own lab and collector must not hear from a test.
CLEAN_ENV = {
    name: value
    for name, value in os.environ.items()
    if name in ("BEDKEEPER_POSTGRES_BIN", "BEDKEEPER_CONFIG_DIR")
    or not name.startswith(("BEDKEEPER_", "GRPC_", "OTEL_", "PYTEST_"))
}


def run(program, *arguments, env=(), **options):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, env=CLEAN_ENV | dict(env), capture_output=True, text=True, **options)


def run_warm(program, *arguments, env=(), **options):
    """`run`, in a forked process where that makes no difference."""
    if options or not can_fork(program, whole := CLEAN_ENV | dict(env)):
        return run(program, *arguments, env=env, **options)
    return run_forked(program, arguments, whole)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


@contextmanager
def ended(process):
    """Kills a process that a test started, if the test leaves it running."""
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def read_until(process, text):
    """The process's output up to the line that holds `text`."""
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"It ended without printing {text!r}:\n{seen}"
        seen += line
    return seen


@dataclass
class Shell:
    """Someone's terminal."""

    env: dict

    def __call__(self, *arguments, **options):
        return run_warm("bedkeeper", *arguments, env=self.env, **options)

    def ok(self, *arguments, **options):
        done = self(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.ok(*arguments, "--json"))

    def start(self, *arguments, program="bedkeeper", **options):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([BIN / program, *map(str, arguments)], env=CLEAN_ENV | self.env, **piped | options)

    def running(self, *arguments, **options):
        """`start`, for a `with` block."""
        return ended(self.start(*arguments, **{"stdin": subprocess.PIPE} | options))

    def python(self, script, *arguments):
        return self.running("-u", "-c", script, *arguments, program="python")

    def client(self, **options):
        ca = self.env.get("BEDKEEPER_CA", "")
        return Client(self.env["BEDKEEPER_ADDRESS"], self.env["BEDKEEPER_TOKEN"], ca=ca, **options)


class Administered:
    """What its `admin`, a Shell, does for a test."""

    def user(self, name, **rights):
        with self.admin.client() as lab:
            return Shell(self.admin.env | {"BEDKEEPER_TOKEN": lab.users.add(name, **rights).token})

    def await_recovery(self):
        with self.admin.client() as lab:
            wait_until(lambda: lab.users.me() and lab.beds(), "the lab to recover", ignoring=Unavailable)

    def cancel_reservations(self):
        with self.admin.client() as lab:
            for reservation in list(lab.reservations.all()):
                lab.reservations.cancel(reservation)

    def release_everything(self):
        with self.admin.client() as lab:
            while leases := list(lab.leases.live()):
                for lease in leases:
                    lab.leases.force_release(lease, "the test is over")
            for row in lab.beds().beds:
                if row.availability != AVAILABILITY_FREE_IN_RECORDS:
                    lab.thaw(row.bed, "the test is over", force=True)


def refuse_in_quick_run():
    """Keeps `make quick` quick as tests are added."""
    assert "QUICK_TESTS" not in os.environ, "This test starts a lab or a gateway. Mark it with pytest.mark.whole_lab."


class Lab(Administered):
    def __init__(self, state, arguments, env, program="bedkeeperd"):
        refuse_in_quick_run()
        self.state = state
        self._program = BIN / program
        self._arguments = ["up", "--state", state, "--port", "0", "--no-board", *map(str, arguments)]
        self._env = CLEAN_ENV | dict(env)
        self._output = state.with_suffix(".out")
        self.launcher = None

    def start(self):
        self._output.write_text("")
        self.launcher = start_server(self._arguments, self._env, self._output, program=self._program)
        wait_until(lambda: self.launcher.poll() is not None or "is up" in self.output, "the lab to start")
        assert self.launcher.poll() is None, self.output
        exports = shlex.split((self.state / "admin.env").read_text())
        self.admin = Shell(dict(word.split("=", 1) for word in exports if word != "export"))

    def stop(self):
        self.launcher.terminate()
        return self.launcher.wait(60)

    @property
    def output(self):
        return self._output.read_text()

    def log(self, service):
        return (self.state / "logs" / f"{service}.log").read_text()

    def processes(self):
        return psutil.Process(self.launcher.pid).children(recursive=True)

    def service(self, name):
        def find():
            children = psutil.Process(self.launcher.pid).children()
            return next((each for each in children if command_of(each)[-2:] == ["serve", name]), None)

        return wait_until(find, f"the {name} service")

    def address_of(self, name):
        return self.service(name).environ()["BEDKEEPER_LISTEN"]

    def kill(self, name):
        process = self.service(name)
        process.kill()
        wait_until(lambda: is_gone(process))

    @contextmanager
    def replica(self, name, **settings):
        """One more process of a service. Gives its address and the process."""
        with Ports() as ports:
            address = f"127.0.0.1:{ports.any()}"
            env = self.service(name).environ() | {"BEDKEEPER_LISTEN": address} | settings
            quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with ended(subprocess.Popen([BIN / "bedkeeperd", "serve", name], env=env, **quiet)) as process:
                with Transport().channel(address) as channel:
                    grpc.channel_ready_future(channel).result(60)
                yield address, process


@contextmanager
def running_lab(*arguments, env=()):
    """With the sample beds, and a private cluster unless the arguments give a --database-url."""
    with reachable_folder() as folder:
        lab = Lab(folder / "state", arguments, env)
        try:
            lab.start()
            if "--demo" not in arguments:
                with lab.admin.client() as client:
                    client.documents.put("beds", LAB)
            yield lab
        finally:
            lab.stop()
