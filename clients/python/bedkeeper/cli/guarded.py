"""Runs a command under a guardian. See `bedkeeper.guardian`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any

from bedkeeper.errors import Internal, LeaseExpired
from bedkeeper.guardian import FORWARDED

if TYPE_CHECKING:
    from bedkeeper.holding import Holding

_LOOK_EVERY = timedelta(milliseconds=100)
_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class Guarded:
    def __init__(self, pid: int, line: Connection) -> None:
        self.pid = pid
        self._line = line

    def run(
        self, command: Sequence[str], env: Mapping[str, str], holding: "Holding", meanwhile: Callable[[], None]
    ) -> tuple[int, str]:
        """The exit code, and why the command could not be started if so. From here on, signals are the command's."""
        # At a terminal the command joins this process group, so that it can read keys and hears Ctrl-C directly, once.
        group = os.getpgrp() if _is_in_foreground() else 0
        signals: list[int] = []
        for number in FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda heard, _: signals.append(heard))
        try:
            self._tell(run=command, env=env, group=group, held_until=holding.held_until)
            while not self._line.poll(_LOOK_EVERY.total_seconds()):
                while signals:
                    if (heard := signals.pop(0)) not in _KEYBOARD or not group:
                        self._tell(signal=heard)
                self._tell(held_until=holding.held_until, stop=holding.lost is not None)
                meanwhile()
            ending = json.loads(self._line.recv_bytes())
        except (EOFError, ConnectionError) as error:
            raise Internal("The process that guards the command was killed, and the command with it.") from error
        if ending.get("stopped"):
            raise holding.lost or LeaseExpired("The lease was not renewed in time, so the command was stopped.")
        return ending["exited"], ending.get("error", "")

    def _tell(self, **message: Any) -> None:
        self._line.send_bytes(json.dumps(message).encode())


@contextmanager
def guarded() -> Iterator[Guarded]:
    """Enter it before any connection is made: the guardian passes its open files on to the command."""
    ours, theirs = Pipe()
    os.set_inheritable(theirs.fileno(), True)
    command = [sys.executable, "-P", "-m", "bedkeeper.guardian", str(theirs.fileno())]
    with subprocess.Popen(command, close_fds=False, process_group=0) as guardian, ours:
        theirs.close()
        yield Guarded(guardian.pid, ours)


def _is_in_foreground() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
