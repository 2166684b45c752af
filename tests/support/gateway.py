"""A real gateway process in front of simulated devices, and a plain JSON-RPC client for it."""

import asyncio
import base64
import io
import json
import ssl
import threading
import urllib.request
import zipfile
from contextlib import AsyncExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import psutil

from bedkeeper_common.ports import Ports
from bedkeeper_gateway.server import auth
from bedkeeper_gateway.state_directory import StateDirectory
from bedkeeper_gateway.tasks.spec_and_status import is_running
from bedkeeper_simulation import devices
from bedkeeper_simulation.bed import BED_A, SimulatedBed
from tests.support.forking import start_server
from tests.support.lab import CLEAN_ENV, refuse_in_quick_run, run_warm
from tests.support.postgres import reachable_folder
from tests.support.waiting import wait_until

PASSING = {"test_it.py": "def test_passes(): pass"}
# It runs until the test creates the file "go" beside its bundle.
WAITING = {
    "test_it.py": """
import os, time
def test_waits():
    open("../waiting", "w").write(str(os.getpid()))
    while not os.path.exists("../go"):
        time.sleep(0.02)
"""
}
TIDY = """
import subprocess, time, pytest

@pytest.fixture
def tidy():
    yield
    print("put back")

def test_first(): pass

def test_hangs(tidy):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    open("../waiting", "w").write("yes")
    time.sleep(600)
"""
# The real program, with its clock and its start of a runner under the control of files in the working directory.
_STEERABLE = """
import os, pathlib, time
from bedkeeper_launcher.cli import main
from bedkeeper_gateway.tasks import launching

def order(name):
    return pathlib.Path(name).read_text() if os.path.exists(name) else ""

def crash_if(moment):
    if order("crash") == moment:
        os.remove("crash")
        os.kill(os.getpid(), 9)

def spawn(*arguments, real=launching.spawn):
    crash_if("before the runner")
    real(*arguments)
    crash_if("after the runner")

def stage(*arguments, real=launching._stage):
    crash_if("before staging")
    return real(*arguments)

launching.spawn, launching._stage = spawn, stage
held_back = f'while [ -e {os.getcwd()}/slow ]; do sleep 0.05; done; exec "$@"'
launching.RUNNER = ("/bin/sh", "-c", held_back, "-", *launching.RUNNER)
time.time = lambda real=time.time: real() + float(order("clock") or 0)
main()
"""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def opener_trusting(ca):
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name if isinstance(name, zipfile.ZipInfo) else zipfile.ZipInfo(name), content, 8)
    return buffer.getvalue()


def in_seconds(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def request_for(bundle=PASSING, **arguments):
    payload = base64.b64encode(bundle if isinstance(bundle, bytes) else zipped(bundle)).decode()
    fields = {"bundle_b64": payload, "request_id": str(uuid4()), "not_after": in_seconds(600)} | arguments
    return {name: value for name, value in fields.items() if value is not None}


def words(results):
    return {case["case_id"].rpartition("::")[2]: case["result"] for case in results.get("cases", [])}


def processes_of(files):
    """All that a task's runner has started. Their own idea of their ids may be a namespace's."""
    return psutil.Process(int(files.start_marker.read_text())).children(recursive=True)


class Caller:
    def __init__(self, url, key, actor=None):
        self.url = url
        self.headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self.headers |= {auth.ACTOR_HEADER: actor} if actor is not None else {}
        self.lease = {}

    def rpc(self, method, **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        with _DIRECT.open(urllib.request.Request(self.url, body, self.headers), timeout=120) as response:
            return json.load(response)["result"]

    def __call__(self, tool, **arguments):
        result = self.rpc("tools/call", name=tool, arguments=arguments)
        answer = result["structuredContent"]
        assert (json.loads(result["content"][0]["text"]), result.get("isError", False)) == (answer, not answer["ok"])
        return answer

    def take_lease(self):
        answer = self("lease_acquire")
        self.lease = {"lease_id": answer["lease_id"], "token": answer["token"]}
        return self

    def leased(self, tool, **arguments):
        return self(tool, **self.lease | arguments)

    def submit(self, bundle=PASSING, **arguments):
        return self.leased("case_submit", **request_for(bundle, **arguments))

    def results(self, receipt):
        assert receipt["ok"], receipt
        wait_until(lambda: self("case_status", task_id=receipt["task_id"])["state"] != "running", interval=0.05)
        return self("case_results", task_id=receipt["task_id"])

    def run(self, bundle=PASSING, **arguments):
        return self.results(self.submit(bundle, **arguments))


class Gateway:
    def __init__(self, folder, port):
        refuse_in_quick_run()
        self.bed = SimulatedBed(folder)
        self.folder = folder
        self.layout = StateDirectory(folder / "state")
        self.port = port
        self.url = f"http://127.0.0.1:{port}/mcp"
        self.key = self.bed.run_key.read_text()
        self.opener = _DIRECT
        self.process = None
        self.env = {}

    def use_tls(self, certificate, key):
        self.bed.config.write_text(f'tls_cert = "{certificate}"\ntls_key = "{key}"\n{self.bed.config.read_text()}')
        self.url, self.opener = self.url.replace("http:", "https:"), opener_trusting(certificate)

    def start(self):
        command = ["gateway", "serve", "--config", self.bed.config]
        env = CLEAN_ENV | {"A_SECRET_OF_THE_GATEWAY": "1"} | self.env
        self.process = start_server(command, env, self.folder / "gateway.out", cwd=self.folder, script=_STEERABLE)

        def answers():
            assert self.process.poll() is None, self.log
            with self.opener.open(self.url.replace("/mcp", "/healthz")) as response:
                return response.read()

        wait_until(answers, "the gateway", ignoring=OSError, timeout=150, interval=0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "gateway.out").read_text()

    def steer(self, name, value=""):
        """Sets "crash", "slow" or "clock". None unsets it."""
        path = self.folder / name
        if value is None:
            path.unlink(missing_ok=True)
        else:
            path.with_suffix(".new").write_text(str(value))
            path.with_suffix(".new").replace(path)

    def caller(self, actor=None, key=None):
        return Caller(self.url, key or self.key, actor)

    def command(self, *arguments):
        return run_warm("bedkeeperd", "gateway", *arguments, "--config", self.bed.config, env=self.env)

    def runner_starts(self):
        """Counted on disk."""
        return len(list(self.layout.tasks.glob("*/started")))

    def waiting_task(self):
        """The files of the WAITING bundle that is running, once it has begun."""

        def find():
            marks = [each for each in self.layout.work.glob("*/waiting") if not (each.parent / "go").exists()]
            files = [self.layout.task(each.parent.name) for each in marks if each.read_text()]
            return next((each for each in files if is_running(each)), None)

        return wait_until(find, "a waiting task")

    def let_go(self):
        for folder in self.layout.work.iterdir():
            (folder / "go").touch()

    def audit_lines(self):
        return [json.loads(line) for line in self.layout.audit_log.read_text().splitlines()]


@contextmanager
def serving_devices(paths):
    """On a thread of their own, so that blocking tests can use them."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(stack.enter_async_context(devices.serving(paths)), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def running_gateway(more_config="", *, name="bed-a", wanted=BED_A, tls=None, env=()):
    with reachable_folder() as folder, Ports() as ports:
        gateway = Gateway(folder, SimulatedBed(folder).write(name, ports, wanted))
        with gateway.bed.config.open("a") as config:
            config.write(more_config)
        gateway.env |= env
        if tls:
            gateway.use_tls(*tls)
        with serving_devices(list(folder.glob("*.json"))):
            try:
                gateway.start()
                yield gateway
            finally:
                gateway.kill()
                for task in gateway.layout.tasks.iterdir():
                    gateway.layout.task(task.name).cancel_request.touch()
                    wait_until(lambda task=task: not is_running(gateway.layout.task(task.name)))
