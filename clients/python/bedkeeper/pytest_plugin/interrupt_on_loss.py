"""Cuts a test short when its bed is lost, since the next holder waits for it one TTL at most."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType
from typing import Any

import pytest

from bedkeeper.errors import LeaseLost

# Only a signal ends a blocking call.
if sys.platform == "win32":
    _SIGNAL = signal.SIGINT  # No other ends a sleep there.
else:
    _SIGNAL = signal.SIGURG  # It is ignored by default, so one that comes late does nothing.


class Interrupter:
    """Armed during a test's setup and call. Teardown always runs, as a command's clean-up does under `exec`."""

    def __init__(self) -> None:
        self._loss: LeaseLost | None = None
        self._is_armed = False
        self._is_handling = False
        self._earlier_handler: Any = None
        # No signal is sent once the earlier handler is back.
        self._sending = threading.Lock()

    def arm(self) -> None:
        # Python runs handlers only there.
        if threading.current_thread() is threading.main_thread() and not self._is_handling:
            self._earlier_handler = signal.signal(_SIGNAL, self._fail)
            self._is_armed = self._is_handling = True

    def disarm(self) -> None:
        self._is_armed = False
        with self._sending:
            if self._is_handling:
                self._is_handling = False
                signal.signal(_SIGNAL, self._earlier_handler or signal.SIG_DFL)
            self._loss = None

    def interrupt(self, loss: LeaseLost) -> None:
        """A loss that the test's own thread finds is raised to it anyway."""
        main = threading.main_thread()
        with self._sending:
            if self._is_armed and main.ident and threading.current_thread() is not main:
                self._loss = loss
                if sys.platform == "win32":
                    signal.raise_signal(_SIGNAL)
                else:
                    signal.pthread_kill(main.ident, _SIGNAL)

    def _fail(self, number: int, frame: FrameType | None) -> None:
        if self._is_armed and self._loss:
            self._is_armed = False
            pytest.fail(f"The test was stopped, since its bed was lost. {self._loss.reason}: {self._loss.message}")
        if not self._loss and callable(self._earlier_handler):  # Such as Ctrl-C.
            self._earlier_handler(number, frame)
