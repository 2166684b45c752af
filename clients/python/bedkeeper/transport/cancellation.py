"""Lets another thread stop a blocking call, as Ctrl-C does on the main thread. The asyncio client is built on it.

Blocking code must wait only through this module, or inside `interruptible`. With no `Cancellation` in force on the
thread, these are plain waits.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import grpc


class Cancelled(BaseException):
    """Raised once, like `KeyboardInterrupt`, so the calls that clean up after it go through."""


class Cancellation:
    """For one call, which runs inside `in_force`. `caller` is the task that the call's thread works for."""

    def __init__(self, caller: Hashable) -> None:
        self.caller = caller
        # What takes the call's effects back, oldest first.
        self.undo_steps: list[Callable[[], object]] = []
        self._is_requested = False
        self._was_raised = False
        self._wake: Callable[[], object] | None = None

    def in_force(self) -> AbstractContextManager[None]:
        return _with_cancellation(self)

    def cancel(self) -> None:
        """From any thread."""
        # `waking_with` does these two steps in the other order, so one of them always sees the other.
        self._is_requested = True
        if (wake := self._wake) and not self._was_raised:
            wake()

    @property
    def is_pending(self) -> bool:
        return self._is_requested and not self._was_raised

    def raise_if_pending(self) -> None:
        if self.is_pending:
            self._was_raised = True
            raise Cancelled

    @contextmanager
    def waking_with(self, wake: Callable[[], object]) -> Iterator[None]:
        self._wake = wake
        try:
            if self.is_pending:
                wake()
            yield
        finally:
            self._wake = None
            self.raise_if_pending()


class _ThisThread(threading.local):
    # Not a context variable: a heartbeat thread must not inherit it from the call that starts it.
    cancellation: Cancellation | None = None


_this_thread = _ThisThread()


@contextmanager
def _with_cancellation(cancellation: Cancellation | None) -> Iterator[None]:
    before, _this_thread.cancellation = _this_thread.cancellation, cancellation
    try:
        yield
    finally:
        _this_thread.cancellation = before


@contextmanager
def uninterruptible() -> Iterator[None]:
    """For a call that gives something back, which would stay held if it were stopped. It is also a decorator."""
    with _with_cancellation(None):
        yield


@contextmanager
def interruptible(wake: Callable[[], object]) -> Iterator[None]:
    """Around a wait that `wake` ends from another thread. `Cancelled` then replaces whatever the wait gives."""
    if cancellation := _this_thread.cancellation:
        with cancellation.waking_with(wake):
            yield
    else:
        yield


def raise_if_cancelled() -> None:
    """For long work that waits for nothing."""
    if cancellation := _this_thread.cancellation:
        cancellation.raise_if_pending()


def undo_if_cancelled(undo: Callable[[], object]) -> None:
    """`undo` runs if the caller never gets this call's outcome, even if the call itself had finished."""
    if cancellation := _this_thread.cancellation:
        cancellation.undo_steps.append(undo)


def current_caller() -> Hashable:
    """This thread, or the task that it works for."""
    return cancellation.caller if (cancellation := _this_thread.cancellation) else threading.get_ident()


def sleep(seconds: float) -> None:
    if _this_thread.cancellation is None:
        time.sleep(seconds)
        return
    woken = threading.Event()
    with interruptible(woken.set):
        woken.wait(seconds)


def wait_for(changed: threading.Condition, is_over: Callable[[], object], seconds: float | None = None) -> bool:
    """`changed.wait_for`, so the caller holds its lock."""
    cancellation = _this_thread.cancellation

    def wake() -> None:
        with changed:
            changed.notify_all()

    with interruptible(wake):
        return bool(changed.wait_for(lambda: is_over() or (cancellation and cancellation.is_pending), seconds))


def call_unary(method: Any, request: object, **options: Any) -> Any:
    if _this_thread.cancellation is None:
        return method(request, **options)  # A future would cost a thread of gRPC's.
    raise_if_cancelled()
    call: grpc.Future[Any] = method.future(request, **options)
    with interruptible(call.cancel):
        return call.result()


def messages_of(call: Any) -> Iterator[Any]:
    """Of a streaming call. Each read may be under another `Cancellation`."""
    while True:
        with interruptible(call.cancel):
            message = next(call, None)
        if message is None:
            return
        yield message
