"""The process that stands between `bedkeeper exec` and its command, so that the command never outlives the lease.

It is the process that the lease records. It kills the command and all that the command started when `exec` dies, or
stops reporting that the lease is held; and it exits only after them, so no lease is reclaimed under a live command.

It talks to `exec` in JSON. It receives "run", "ttl", "signal", "held_until" and "stop", and sends "group" and "exited".
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from bedkeeper.holding.process_tree import (
    CANNOT_RUN,
    adopt_orphans,
    adopt_orphans_in,
    die_with_parent,
    exit_code,
    stop_descendants,
)
from bedkeeper.holding.signals import FORWARDED
from bedkeeper.holding.ttl_clock import uptime

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

__all__ = ["Connection", "main", "receive"]

_TIME_TO_STOP = timedelta(seconds=3)
# Of a short TTL, so that one late heartbeat does not stop the command.
_SHARE_TO_STOP = 0.2
_POLL_INTERVAL = timedelta(milliseconds=50)
_IDLE_INTERVAL = timedelta(seconds=1)


def receive(pipe: Connection, timeout: timedelta) -> dict[str, Any]:
    """Empty if nothing comes."""
    try:
        if not pipe.poll(timeout.total_seconds()):
            return {}
    except InterruptedError:
        # On Windows, after a Ctrl-C that was handled. Every wait ends so until a sleep has reset Python's event.
        time.sleep(timeout.total_seconds())
        return {}
    return dict(json.loads(pipe.recv_bytes()))


def guard(pipe: Connection) -> None:
    # Handlers, because an ignored signal would stay ignored in the command.
    for number in FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    adopt_orphans()
    try:
        with suppress(EOFError, ConnectionError):
            while not (instructions := receive(pipe, _IDLE_INTERVAL)):
                pass
            pipe.send_bytes(json.dumps(_run(pipe, instructions)).encode())
            # Until the lease is released, or a waiter would reclaim it first.
            while True:
                receive(pipe, _IDLE_INTERVAL)
    finally:
        stop_descendants(timedelta())


def _run(pipe: Connection, instructions: dict[str, Any]) -> dict[str, Any]:
    try:
        command = _start(instructions["run"], os.environ | instructions["env"], instructions["group"])
    except OSError as error:
        return {"exited": CANNOT_RUN, "error": error.strerror}
    adopt_orphans_in(group := instructions["group"] or command.pid)
    pipe.send_bytes(json.dumps({"group": group}).encode())
    grace = min(_TIME_TO_STOP.total_seconds(), _SHARE_TO_STOP * instructions["ttl"])
    while (code := exit_code(command)) is None:
        if news := receive(pipe, _POLL_INTERVAL):
            instructions |= news
        elif instructions.get("stop") or uptime() >= instructions["held_until"] - grace:
            _stop_by(instructions["held_until"])
            return {"exited": 128 + signal.SIGTERM, "stopped": True}
        if sys.platform != "win32" and (number := instructions.pop("signal", None)):
            with suppress(ProcessLookupError):
                (os.kill if instructions["group"] else os.killpg)(command.pid, number)
    _stop_by(instructions["held_until"])
    return {"exited": code if code >= 0 else 128 - code}


def _start(command: list[str], env: dict[str, str], group: int) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        # Windows itself looks only for an .exe, and would miss npm.cmd.
        return subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]], env=env, close_fds=False)

    def prepare() -> None:
        os.setpgid(0, group)
        die_with_parent()

    return subprocess.Popen(command, env=env, close_fds=False, preexec_fn=prepare)


def _stop_by(held_until: float) -> None:
    """SIGKILL comes while the lab still keeps the bed from others, even if that cuts the clean-up short."""
    stop_descendants(min(_TIME_TO_STOP, timedelta(seconds=held_until - uptime())))


def main() -> None:
    descriptor = int(sys.argv[1])
    if sys.platform == "win32":
        os.set_handle_inheritable(descriptor, False)
    else:
        os.set_inheritable(descriptor, False)
    guard(Connection(descriptor))
