"""Cuts a test short when its bed is lost, since the next holder waits for it one TTL at most."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any

import pytest

from bedkeeper.errors import LeaseLost

# Only a signal ends a blocking call. This one is ignored by default, so one that comes late does nothing.
_SIGNAL: signal.Signals | None = getattr(signal, "SIGURG", None)


class Interrupter:
    """Armed during a test's setup and call. Teardown always runs, as a command's clean-up does under `exec`."""

    def __init__(self) -> None:
        self._loss: LeaseLost | None = None
        self._is_armed = False
        self._is_handling = False
        self._earlier_handler: Any = None

    def arm(self) -> None:
        # Python runs handlers only there, and Windows has no such signal.
        if _SIGNAL and threading.current_thread() is threading.main_thread() and not self._is_handling:
            self._earlier_handler = signal.signal(_SIGNAL, self._fail)
            self._is_armed = self._is_handling = True

    def disarm(self) -> None:
        self._is_armed, self._loss = False, None
        if _SIGNAL and self._is_handling:
            self._is_handling = False
            signal.signal(_SIGNAL, self._earlier_handler or signal.SIG_DFL)

    def interrupt(self, loss: LeaseLost) -> None:
        """A loss that the test's own thread finds is raised to it anyway."""
        main = threading.main_thread()
        if _SIGNAL and self._is_armed and main.ident and threading.current_thread() is not main:
            self._loss = loss
            signal.pthread_kill(main.ident, _SIGNAL)

    def _fail(self, _: int, __: FrameType | None) -> None:
        if self._is_armed and self._loss:
            self._is_armed = False
            pytest.fail(f"The test was stopped, since its bed was lost. {self._loss.reason}: {self._loss.message}")
