"""The process that stands between `bedkeeper exec` and its command, so that the command never outlives the lease.

It is the process that the lease records. It kills the command and all that the command started when `exec` dies, or
stops reporting that the lease is held; and it exits only after them, so no lease is reclaimed under a live command.

It talks to `exec` in JSON. It receives "run", "ttl", "signal", "held_until" and "stop", and sends "exited" once.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from bedkeeper.holding.process_tree import CANNOT_RUN, adopt_orphans, die_with_parent, exit_code, stop_descendants
from bedkeeper.holding.ttl_clock import uptime

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

_TIME_TO_STOP = timedelta(seconds=3)
# Of a short TTL, so that one late heartbeat does not stop the command.
_SHARE_TO_STOP = 0.2
_POLL_INTERVAL = timedelta(milliseconds=50)


def guard(pipe: Connection) -> None:
    # Handlers, because an ignored signal would stay ignored in the command.
    for number in FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    adopt_orphans()
    try:
        with suppress(EOFError, ConnectionError):
            pipe.send_bytes(json.dumps(_run(pipe, json.loads(pipe.recv_bytes()))).encode())
            # Until the lease is released, or a waiter would reclaim it first.
            while pipe.recv_bytes():
                pass
    finally:
        stop_descendants(timedelta())


def _run(pipe: Connection, instructions: dict[str, Any]) -> dict[str, Any]:
    try:
        command = subprocess.Popen(
            instructions["run"],
            env=os.environ | instructions["env"],
            close_fds=False,
            preexec_fn=partial(_join_group, instructions["group"]),
        )
    except OSError as error:
        return {"exited": CANNOT_RUN, "error": error.strerror}
    grace = min(_TIME_TO_STOP.total_seconds(), _SHARE_TO_STOP * instructions["ttl"])
    while (code := exit_code(command)) is None:
        if pipe.poll(_POLL_INTERVAL.total_seconds()):
            instructions |= json.loads(pipe.recv_bytes())
        elif instructions.get("stop") or uptime() >= instructions["held_until"] - grace:
            _stop_by(instructions["held_until"])
            return {"exited": 128 + signal.SIGTERM, "stopped": True}
        if number := instructions.pop("signal", None):
            with suppress(ProcessLookupError):
                (os.kill if instructions["group"] else os.killpg)(command.pid, number)
    _stop_by(instructions["held_until"])
    return {"exited": code if code >= 0 else 128 - code}


def _join_group(group: int) -> None:
    os.setpgid(0, group)
    die_with_parent()


def _stop_by(held_until: float) -> None:
    """SIGKILL comes while the lab still keeps the bed from others, even if that cuts the clean-up short."""
    stop_descendants(min(_TIME_TO_STOP, timedelta(seconds=held_until - uptime())))


def main() -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    guard(Connection(descriptor))
