"""Forks `bedkeeper` and `bedkeeperd` from warm processes, which spares most of their start-up."""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from importlib import import_module
from pathlib import Path
from uuid import uuid4

BEDKEEPERD = Path(sys.executable).with_name("bedkeeperd")
_IMPORTED_LATE = {
    "bedkeeper": ("bedkeeper.client", "importlib.metadata", "rich.console", "rich.table"),
    "bedkeeperd": ("bedkeeper_agent.main", "bedkeeper_gateway.server.http", "bedkeeper_launcher.up"),
}
# Python and its libraries read these variables as they start.
_READ_AT_START = ("PYTHON", "TZ", "LC_", "LD_", "OTEL_")


def can_fork(program, env):
    if program == "bedkeeperd" and "PYTEST_VERSION" not in os.environ:  # Benchmarks borrow this, and measure servers.
        return False
    return all(os.getenv(name) == value for name, value in env.items() if name.startswith(_READ_AT_START))


def run_forked(program, arguments, env):
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = _Forked(program, arguments, env, [out, err])
        try:
            code = process.wait()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, code, out.read_text(), err.read_text())


def start_server(arguments, env, log, *, cwd=None, script=None, program=BEDKEEPERD):
    """Gives a Popen or its like, whose output is added to `log`. A `script` runs in place of the command's `main`."""
    if program == BEDKEEPERD and can_fork("bedkeeperd", env):
        log.touch()
        return _Forked("bedkeeperd", arguments, env, [log, log], cwd, script)
    command = [sys.executable, "-c", script] if script else [program]
    with log.open("a") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen([*command, *map(str, arguments)], env=env, cwd=cwd, **streams)


class _Forked:
    def __init__(self, program, arguments, env, output, cwd=None, script=None):
        self._parent, self.returncode = _parent(program), None
        order = {"arguments": list(map(str, arguments)), "env": env, "output": list(map(str, output))}
        self.pid = self._parent.ask(order | {"cwd": cwd and str(cwd), "script": script})

    def poll(self):
        with self._parent.turn:
            if self.returncode is None:
                self.returncode = self._parent.ask({"reap": self.pid})
            return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(min(0.01 + waited / 10, 0.1))
        return self.returncode

    def send_signal(self, number):
        with self._parent.turn:
            if self.poll() is None:  # Until it is reaped, its id is nobody else's.
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Parent:
    def __init__(self, program):
        self.turn = threading.RLock()
        piped = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, "-P", __file__, program], **piped)
        atexit.register(self._process.communicate)

    def ask(self, order):
        with self.turn:
            print(json.dumps(order | {"id": (asked := uuid4().hex)}), file=self._process.stdin, flush=True)
            # A test that timed out may have left its answer unread.
            return next(answer for id_, answer in map(json.loads, self._process.stdout) if id_ == asked)


_parent = cache(_Parent)


def _warm_up(program):
    import typer

    gc.disable()
    main = import_module("bedkeeper.cli" if program == "bedkeeper" else "bedkeeper_launcher.cli").main
    for module in ("typer._adapters", *_IMPORTED_LATE[program]):
        import_module(module)
    if program == "bedkeeper":
        app = import_module("bedkeeper.cli.app")
        built = typer.main.get_command(app.commands(""))
        app.commands = lambda _: built
    else:
        launcher = import_module("bedkeeper_launcher.cli")
        launcher.app = typer.main.get_command(launcher.app)
    gc.freeze()
    gc.enable()
    return main


def _serve(program):
    main = _warm_up(program)
    for order in map(json.loads, sys.stdin):
        if "reap" in order:
            pid, status = os.waitpid(order["reap"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            for descriptor, path in enumerate([os.devnull, *order["output"]]):
                os.dup2(opened := os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
                os.close(opened)
            os.chdir(order["cwd"] or ".")
            os.environ.clear()
            os.environ.update(order["env"])
            sys.argv = [str(Path(sys.executable).with_name(program)), *order["arguments"]]
            sys.exit(exec(order["script"], {}) if order["script"] else main())
        print(json.dumps([order["id"], answer]), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
