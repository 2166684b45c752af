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

if sys.platform == "win32":
    from bedkeeper.holding import windows_job
else:
    from bedkeeper.holding import orphans

# The shell's exit code for a command that cannot be started.
CANNOT_RUN = 126
_POLL_INTERVAL = timedelta(milliseconds=50)
# From <linux/prctl.h>.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """From now on `descendants` has those whose parent has ended too, such as a daemon that the command starts."""
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    elif sys.platform == "win32":
        windows_job.join()
    else:
        orphans.mark_descendants()


def adopt_orphans_in(group: int) -> None:
    """For the command's process group, where `adopt_orphans` can miss some."""
    if sys.platform != "linux" and sys.platform != "win32":
        orphans.follow_group(group)


def die_with_parent() -> None:
    """A `preexec_fn`."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_code(command: subprocess.Popen[bytes]) -> int | None:
    """`Popen.poll`, which also reaps the orphans."""
    if sys.platform != "linux":
        return command.poll()
    while command.returncode is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == command.pid:
            command.returncode = os.waitstatus_to_exitcode(ended[1])
    return command.returncode


def descendants() -> list[psutil.Process]:
    if sys.platform == "linux":
        return psutil.Process().children(recursive=True)
    if sys.platform == "win32":
        found = []
        for pid in set(windows_job.members()) - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
    else:
        found = list({*psutil.Process().children(recursive=True), *orphans.find()})
    return found


def stop_descendants(
    grace: timedelta, first: signal.Signals = signal.SIGTERM, *, sparing: Collection[psutil.Process] = ()
) -> None:
    """Asks each once, kills what is left after `grace`, and returns when none is left. On Windows, asking kills."""
    deadline, has_asked = time.monotonic() + grace.total_seconds(), False
    while left := [process for process in descendants() if process not in sparing]:
        is_late = time.monotonic() >= deadline
        for process in left:
            # What runs under sudo cannot be signalled, and is waited for.
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if is_late:
                    process.kill()
                elif not has_asked:
                    process.send_signal(first)
        has_asked = True  # What starts from now on is part of the clean-up.
        psutil.wait_procs(left, _POLL_INTERVAL.total_seconds())


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
