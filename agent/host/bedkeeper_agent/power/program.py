"""A program that the lab host's admin has installed, run as `PROGRAM on|off|status [OUTLET]`."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO

from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.api.inventory.v1.assignment_pb2 import ProgramPower
from bedkeeper.contract.durations import format_duration
from bedkeeper.errors import CommandUnknown, DeviceUnavailable
from bedkeeper_agent.power.switch import TIME_TO_READ, TIME_TO_SWITCH, Switch, reading, unknown, word

FOLDER = "power-programs"
_POLL_PERIOD = timedelta(milliseconds=20)
_LONGEST_OUTPUT = 64 * 1024
_INHERITED = ("PATH", "HOME", "LANG")
# Kills the program and all that it has started when standard input closes, as it does however the agent ends. A restart
# clears the agent's pins, so nothing may outlive it.
_WITH_LIFELINE = 'exec 3<&0 </dev/null; { read -r _ <&3; kill -KILL 0; } & exec "$@" 3<&-'


class Program(Switch):
    def __init__(self, power: ProgramPower, state: Path) -> None:
        self._path = (state / FOLDER / power.name).absolute()
        self._outlet = [power.outlet] if power.outlet else []

    async def turn(self, on: bool, require_allowed: Callable[[], None]) -> None:
        require_allowed()
        await self._run(word(on), TIME_TO_SWITCH)

    async def read(self) -> PowerReading:
        if (state := (await self._run("status", TIME_TO_READ)).strip().lower()) in ("on", "off"):
            return reading(state == "on")
        return unknown(f"The program {self._path.name} printed neither on nor off.")

    async def _run(self, action: str, limit: timedelta) -> str:
        """Its errors are not passed on, since they may hold a password that only the program knows."""
        command = f"`{self._path.name} {action}`"
        with tempfile.TemporaryFile() as output, self._running(action, output) as process:
            for _ in range(limit // _POLL_PERIOD):
                if process.poll() is not None:
                    break
                await asyncio.sleep(_POLL_PERIOD.total_seconds())
            else:
                raise CommandUnknown(f"The program {command} was stopped after {format_duration(limit)}.")
            if process.returncode:
                raise CommandUnknown(f"The program {command} failed with the code {process.returncode}.")
            return os.pread(output.fileno(), _LONGEST_OUTPUT, 0).decode(errors="replace")

    @contextmanager
    def _running(self, action: str, output: IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
        if not (self._path.is_file() and os.access(self._path, os.X_OK)):
            raise DeviceUnavailable(
                f"The agent has no program {self._path.name}. An admin puts an executable file of that name in "
                f"{FOLDER}, in the agent's state folder."
            )
        with subprocess.Popen(
            ["/bin/sh", "-c", _WITH_LIFELINE, "sh", self._path, action, *self._outlet],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            cwd=self._path.parent,
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
