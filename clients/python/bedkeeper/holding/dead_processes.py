"""Checks whether the process of a heartbeat lease is gone. Where that cannot be proved, the answer is no."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from bedkeeper.api.leases.v1.lease_pb2 import Process

# Fields of /proc/PID/stat, counted from the one after the command's name. See proc_pid_stat(5).
_STATE, _PARENT, _THREADS, _START_TIME = 0, 1, 17, 19


def identity_of(pid: int) -> Process | None:
    """None where there is no /proc, or where it shows another namespace's processes."""
    if sys.platform != "linux":
        return None
    try:
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return None
        # A time namespace shifts every start time that is read inside it.
        spaces = (Path("/proc/self/ns", kind) for kind in ("pid", "time"))
        return Process(
            host=socket.gethostname(),
            boot_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            pid_namespace=" ".join(str(space.readlink()) for space in spaces if space.is_symlink()),
            pid=pid,
            start_time=int(_stat(pid)[_START_TIME]),
        )
    except OSError:
        return None


def descends_from(process: Process) -> bool:
    """Whether the calling process is this one, or was started by it."""
    pid = os.getpid()
    with suppress(OSError):
        while pid and pid != process.pid:
            pid = int(_stat(pid)[_PARENT])
    return pid == process.pid and identity_of(pid) == process


def is_gone(process: Process, witness: Process) -> bool:
    """`witness` is the identity of the calling process."""
    pid_scopes = {(each.host, each.boot_id, each.pid_namespace) for each in (process, witness)}
    if len(pid_scopes) > 1 or not witness.pid_namespace or not 0 < process.pid < 2**31:
        return False
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    try:
        stat = _stat(process.pid)
    except OSError:  # With hidepid, another user's process is there and cannot be read.
        return False
    # A process whose first thread has exited shows as a zombie while its other threads run.
    is_dead = stat[_STATE] in (b"Z", b"X") and int(stat[_THREADS]) <= 1
    return is_dead or int(stat[_START_TIME]) != process.start_time


def _stat(pid: int) -> list[bytes]:
    # Not psutil, whose start time is in wall-clock seconds and moves when the clock is set.
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
