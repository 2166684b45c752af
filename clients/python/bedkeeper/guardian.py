"""The process that stands between `bedkeeper exec` and its command, so that the command never outlives the lease.

It is the process that the lease records. It kills the command and all that the command started when `exec` dies, or
stops reporting that the lease is held; and it exits only after them, so no lease is reclaimed under a live command.

It talks to `exec` in JSON messages. It hears "run", "signal", "held_until" and "stop", and says "exited" once.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import psutil

from bedkeeper.uptime import uptime

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
CANNOT_RUN = 126

_TIME_TO_STOP = timedelta(seconds=3)
_LOOK_EVERY = timedelta(milliseconds=50)
# From <linux/prctl.h>.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def guard(line: Connection) -> None:
    # Handlers, because an ignored signal would stay ignored in the command.
    for number in FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Orphans come here instead of to init, so a daemon that the command starts is still found.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        with suppress(EOFError, ConnectionError):
            line.send_bytes(json.dumps(_run(line, json.loads(line.recv_bytes()))).encode())
            # Until the lease is released, or a waiter would reclaim it first.
            while line.recv_bytes():
                pass
    finally:
        _stop_descendants(timedelta())


def _run(line: Connection, order: dict[str, Any]) -> dict[str, Any]:
    try:
        command = subprocess.Popen(
            order["run"],
            env=os.environ | order["env"],
            process_group=order["group"],
            close_fds=False,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        return {"exited": CANNOT_RUN, "error": error.strerror}
    while (code := _exit_code(command)) is None:
        if line.poll(_LOOK_EVERY.total_seconds()):
            order |= json.loads(line.recv_bytes())
        elif order.get("stop") or uptime() >= order["held_until"]:
            _stop_descendants(_TIME_TO_STOP)
            return {"exited": 128 + signal.SIGTERM, "stopped": True}
        if number := order.pop("signal", None):
            with suppress(ProcessLookupError):
                (os.kill if order["group"] else os.killpg)(command.pid, number)
    _stop_descendants(_TIME_TO_STOP)
    return {"exited": code if code >= 0 else 128 - code}


def _exit_code(command: "subprocess.Popen[bytes]") -> int | None:
    """Also reaps the orphans."""
    while command.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == command.pid:
            command.returncode = os.waitstatus_to_exitcode(ended[1])
    return command.returncode


def _stop_descendants(patience: timedelta) -> None:
    deadline, asked = time.monotonic() + patience.total_seconds(), set()
    while left := psutil.Process().children(recursive=True):
        is_late = time.monotonic() >= deadline
        for process in left:
            # What runs under sudo cannot be signalled. The guardian then stays until it ends, and the lease with it.
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if is_late or process not in asked:
                    process.send_signal(signal.SIGKILL if is_late else signal.SIGTERM)
        asked.update(left)
        psutil.wait_procs(left, _LOOK_EVERY.total_seconds())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    guard(Connection(descriptor))
