"""Runs a command under a guardian. See `bedkeeper.holding.guardian`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Pipe
from typing import TYPE_CHECKING, Any

from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED
from bedkeeper.errors import FencingStale, Internal, LeaseExpired
from bedkeeper.holding.guardian import Connection, receive
from bedkeeper.holding.process_tree import adopt_orphans, adopt_orphans_in, descendants, stop_descendants
from bedkeeper.holding.signals import FORWARDED, KEYBOARD, USER_DEFINED

if TYPE_CHECKING:
    from bedkeeper.holding.held_lease import Holding

_POLL_INTERVAL = timedelta(milliseconds=100)
# The guardian takes the time that it gives a command to stop from the TTL, and a borrowed booking has none.
_TTL_OF_A_BOOKING = timedelta(seconds=30)
# Not `-m`, with which a file in the current folder could stand in for a module. Python 3.9 has no `-P`.
_START = "import sys; sys.path[:] = filter(None, sys.path); from bedkeeper.holding.guardian import main; main()"


class Guardian:
    def __init__(self, pid: int, pipe: Connection) -> None:
        self.pid = pid
        self._pipe = pipe
        # Whether someone has interrupted the command, whose exit code then says nothing about the bed.
        self.was_told_to_stop = False

    def run(
        self, command: Sequence[str], env: Mapping[str, str], holding: "Holding", on_poll: Callable[[], None]
    ) -> tuple[int, str]:
        """The exit code, and why the command could not be started if so. From here on, signals are the command's."""
        if loss := holding.lost or holding.frozen:
            raise loss
        # Such as the other end of a shell's `> >(tee log)`.
        unrelated = [process for process in descendants() if process.pid != self.pid]
        handlers = {number: signal.getsignal(number) for number in FORWARDED}
        try:
            ending = self._follow(command, env, holding, on_poll)
        except BaseException:
            # The release that comes next says that the command has stopped, with all that it started.
            stop_descendants(timedelta(), sparing=unrelated)
            holding.mark_lost(LeaseExpired("The command was cut short."))
            raise
        if holding.expects_restart:  # The release may wait for minutes, and a signal must be able to end that.
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if ending.get("stopped"):
            late = LeaseExpired("The lease was not renewed in time, so the command was stopped.")
            holding.mark_lost(late)
            raise holding.lost or late
        if ending["exited"] == 0 and holding.lease.state == LEASE_STATE_SUSPENDED:
            raise FencingStale("The command ran on while the bed was yielded to maintenance, so it proves nothing.")
        return ending["exited"], ending.get("error", "")

    def _follow(
        self, command: Sequence[str], env: Mapping[str, str], holding: "Holding", on_poll: Callable[[], None]
    ) -> dict[str, Any]:
        # At a terminal the command joins this process group, so that it can read keys and hears Ctrl-C directly, once.
        group = _foreground_group()
        signals: list[int] = []

        def on_signal(received: int, _: object) -> None:
            signals.append(received)
            self.was_told_to_stop |= received not in USER_DEFINED

        for number in FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, on_signal)
        ttl = (holding.lease.ttl.ToTimedelta() or _TTL_OF_A_BOOKING).total_seconds()
        try:
            holding.share_deadline(
                lambda until: self._send(run=command, env=env, group=group, ttl=ttl, held_until=until)
            )
            while "exited" not in (news := receive(self._pipe, _POLL_INTERVAL)):
                if "group" in news:
                    adopt_orphans_in(news["group"])
                while signals:
                    if (received := signals.pop(0)) not in KEYBOARD or not group:
                        self._send(signal=received)
                # The command makes no fence checks, so nothing else would keep it off a frozen bed.
                if frozen := holding.frozen:
                    holding.mark_lost(frozen)
                holding.share_deadline(lambda until: self._send(held_until=until, stop=holding.lost is not None))
                with suppress(OSError):  # That nobody reads standard error any more is no reason to stop.
                    on_poll()
        except (EOFError, ConnectionError) as error:
            raise Internal("The process that guards the command was killed, and the command with it.") from error
        return news

    def _send(self, **message: Any) -> None:
        self._pipe.send_bytes(json.dumps(message).encode())


@contextmanager
def start_guardian() -> Iterator[Guardian]:
    """Enter it before any connection is made: the guardian passes its open files on to the command."""
    adopt_orphans()
    ours, theirs = Pipe()
    command = [sys.executable, "-c", _START, str(theirs.fileno())]
    if sys.platform == "win32":
        os.set_handle_inheritable(theirs.fileno(), True)
        guardian = subprocess.Popen(command, close_fds=False)
    else:
        os.set_inheritable(theirs.fileno(), True)
        guardian = subprocess.Popen(command, close_fds=False, preexec_fn=os.setpgrp)
    with guardian, ours:
        theirs.close()
        yield Guardian(guardian.pid, ours)


def _foreground_group() -> int:
    """This process's group if it has the terminal, or else 0."""
    if sys.platform != "win32":
        with suppress(OSError):
            if os.tcgetpgrp(0) == os.getpgrp():
                return os.getpgrp()
    return 0
