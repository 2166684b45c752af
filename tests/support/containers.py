"""Runs what a container would run, as a plain process on loopback.

Only two things in its command, its settings and its mounted files are rewritten: a host and port become a port on
loopback, and a path under one of its mounts becomes the path that is mounted there.
"""

import re
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from bedkeeper_common.ports import Ports
from tests.support.forking import start_server
from tests.support.lab import BIN, CLEAN_ENV, Administered, Shell
from tests.support.waiting import wait_until

_ADDRESS = re.compile(r"\b([\w.-]+):(\d+)\b")


@dataclass
class Container:
    name: str
    arguments: list
    env: dict
    # From the path inside to the path here.
    mounts: dict = field(default_factory=dict)
    replicas: int = 1
    program: Path | str = BIN / "bedkeeperd"


class Process:
    def __init__(self, name, command, env, log):
        self.name, self.command, self.env, self.log_file = name, command, env, log
        self.popen = None

    def start(self):
        self.log_file.touch()
        self._log_start = self.log_file.stat().st_size
        self.popen = start_server(self.command[1:], CLEAN_ENV | self.env, self.log_file, program=self.command[0])
        return self

    @property
    def log(self):
        """Since its last start."""
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def await_words(self, words='"serving"'):
        wait_until(lambda: self.popen.poll() is not None or words in self.log, self.name, timeout=150, interval=0.1)
        assert words in self.log, self.log

    def kill(self):
        if self.popen:
            self.popen.kill()
            self.popen.wait()


class Deployment(ExitStack, Administered):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.containers, self.processes = {}, defaultdict(list)
        # From a host and a port that others call, to a container and the port that it listens on.
        self.routes = {}
        self._ports = defaultdict(self.enter_context(Ports()).any)

    def port(self, name, port, replica=0):
        return self._ports[name, int(port), replica]

    def address(self, name, port=7400):
        """Of all its replicas."""
        return ",".join(f"127.0.0.1:{self.port(name, port, n)}" for n in range(self.containers[name].replicas))

    def rewritten(self, text, container, replica=0):
        def address(found):
            host, port = found[1], int(found[2])
            if host == "0.0.0.0":
                return f"127.0.0.1:{self.port(container.name, port, replica)}"
            name, port = self.routes.get((host, port), (host, port))
            return self.address(name, port) if name in self.containers else found[0]

        text = _ADDRESS.sub(address, text)
        mounted = "|".join(map(re.escape, sorted(container.mounts, key=len, reverse=True)))
        return re.sub(rf"(?<![\w/.-])({mounted})\b", lambda m: str(container.mounts[m[1]]), text) if mounted else text

    def process(self, container, replica=0, **env):
        """Not yet started. It is killed when the deployment ends."""
        process = Process(
            container.name,
            [container.program, *(self.rewritten(word, container, replica) for word in container.arguments)],
            {name: self.rewritten(value, container, replica) for name, value in container.env.items()} | env,
            self.folder / f"{container.name}-{replica}.log",
        )
        self.callback(process.kill)
        return process

    def start(self, name, **env):
        container = self.containers[name]
        self.processes[name] = [self.process(container, n, **env).start() for n in range(container.replicas)]
        return self.processes[name]

    def run(self, container, *arguments):
        """Gives the output of a command in the container, or of its own."""
        process = self.process(container)
        command = [process.command[0], *arguments] if arguments else process.command
        return subprocess.run(command, env=CLEAN_ENV | process.env, capture_output=True, text=True)

    def sign_in(self, token, ca=""):
        settings = {"ADDRESS": self.address("orchestrator"), "TOKEN": token.strip(), "CA": str(ca)}
        self.admin = Shell({f"BEDKEEPER_{name}": value for name, value in settings.items()})
