"""For a process whose one job is to see that a command, and all that it starts, comes to an end."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

import psutil

# The shell's exit code for a command that cannot be started.
CANNOT_RUN = 126
_POLL_INTERVAL = timedelta(milliseconds=50)
# From <linux/prctl.h>.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """They come here instead of to init, so a daemon that the command starts is still found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """A `preexec_fn`."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_code(command: subprocess.Popen[bytes]) -> int | None:
    """`Popen.poll`, which also reaps the orphans."""
    while command.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == command.pid:
            command.returncode = os.waitstatus_to_exitcode(ended[1])
    return command.returncode


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def stop_descendants(
    grace: timedelta, first: signal.Signals = signal.SIGTERM, *, sparing: Collection[psutil.Process] = ()
) -> None:
    """Asks each once, kills what is left after `grace`, and returns when none is left."""
    deadline, has_asked = time.monotonic() + grace.total_seconds(), False
    while left := [process for process in descendants() if process not in sparing]:
        is_late = time.monotonic() >= deadline
        for process in left:
            # What runs under sudo cannot be signalled, and is waited for.
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if is_late or not has_asked:
                    process.send_signal(signal.SIGKILL if is_late else first)
        has_asked = True  # What starts from now on is part of the clean-up.
        psutil.wait_procs(left, _POLL_INTERVAL.total_seconds())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
