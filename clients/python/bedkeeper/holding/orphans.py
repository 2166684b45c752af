"""Finds this process's descendants whose parents have ended, where the system gives them all to init, as macOS does."""

import os
import sys
from contextlib import suppress

import psutil

assert sys.platform != "win32"

_INIT = 1
_MARK = f"BEDKEEPER_ANCESTOR_{os.urandom(8).hex().upper()}"
_groups: set[int] = set()


def mark_descendants() -> None:
    """They inherit a variable, which a daemon keeps in a session of its own."""
    os.environ[_MARK] = "1"


def follow_group(group: int) -> None:
    """macOS hides the environment of its own programs, such as /bin/sh, so those are known by their process group."""
    _groups.add(group)


def find() -> set[psutil.Process]:
    """With their own descendants."""
    me = psutil.Process()
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if process != me and process.status() != psutil.STATUS_ZOMBIE and _is_ours(process, me):
                found |= {process, *process.children(recursive=True)}
    return found


def _is_ours(process: psutil.Process, me: psutil.Process) -> bool:
    # At a terminal the group is also that of the rest of the pipeline, and of the script that started it.
    if process.ppid() == _INIT and os.getpgid(process.pid) in _groups and process.create_time() >= me.create_time():
        return True
    return _MARK in process.environ()
