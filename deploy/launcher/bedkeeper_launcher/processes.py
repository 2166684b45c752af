"""A service's process, as the launcher keeps it."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from bedkeeper_common.launch_error import LaunchError
from bedkeeper_launcher.log_tail import last_lines
from bedkeeper_launcher.serving import EXIT_WITH_STDIN

_START_TIMEOUT, _STOP_TIMEOUT = timedelta(seconds=60), timedelta(seconds=15)
_POLL = timedelta(milliseconds=50)


class ServiceProcess:
    def __init__(self, name: str, settings: Mapping[str, str], log: Path, arguments: Sequence[str] = ()) -> None:
        self.name = name
        self._arguments = arguments or ("serve", name)
        self.log = log
        # Secrets go in the environment, since anyone can read a command line.
        self._environment = {**os.environ, **settings, EXIT_WITH_STDIN: "1"}
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        self._reap()
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                # -P: a folder in the operator's working directory must not stand in for a package.
                [sys.executable, "-P", "-m", "bedkeeper_launcher", *self._arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                # Ctrl-C must reach the launcher alone, or it would take the stopping services for dead ones.
                start_new_session=True,
            )

    def await_port(self, host: str, port: int) -> None:
        def is_listening() -> bool:
            with suppress(OSError), socket.create_connection((host, port), timeout=1):
                return True
            return False

        self._await(is_listening)

    def await_event(self, event: str) -> None:
        self._await(lambda: f'"{event}"'.encode() in self.log.read_bytes()[self._log_start :])

    def _await(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
        while self.running and time.monotonic() < deadline:
            if is_ready():
                return
            time.sleep(_POLL.total_seconds())
        raise LaunchError(f"{self.name} did not start. {self.log} ends with:\n{self.log_tail()}")

    def log_tail(self) -> str:
        return last_lines(self.log, since=self._log_start)

    def ask_to_stop(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def await_stop(self, deadline: float) -> None:
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))
        self._reap()

    def _reap(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()


def stop_all(processes: Sequence[ServiceProcess]) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT.total_seconds()
    for process in processes:
        process.ask_to_stop()
    for process in processes:
        process.await_stop(deadline)
