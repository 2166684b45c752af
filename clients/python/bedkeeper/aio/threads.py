"""Runs a blocking call on a thread of its own, and takes it back if its task is cancelled."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from datetime import timedelta
from typing import Any, TypeVar

from bedkeeper.errors import BedkeeperError, LeaseLost
from bedkeeper.transport.cancellation import Cancellation, interruptible

# How long a cancellation is held back. What is not given back by then goes on in the background.
CLEAN_UP_LIMIT = timedelta(seconds=15)

_Result = TypeVar("_Result")

_log = logging.getLogger(__name__)


async def run_blocking(work: Callable[[], _Result], context: Context | None = None) -> _Result:
    """Either the caller gets the outcome, or the call is stopped and its undo steps are run."""
    cancellation, context = Cancellation(asyncio.current_task()), copy_context() if context is None else context
    results: list[_Result] = []
    failures: list[BaseException] = []
    is_over = threading.Event()

    def call() -> None:
        try:
            with cancellation.in_force():
                results.append(context.run(work))
        except BaseException as failure:  # noqa: BLE001 (the task raises it)
            failures.append(failure)
        is_over.set()

    def undo() -> None:
        cancellation.cancel()
        is_over.wait()
        for step in reversed(cancellation.undo_steps):
            try:
                context.run(step)
            except LeaseLost:
                pass
            except BedkeeperError as error:
                _log.warning("A cancelled call may have left something held. %s %s", error.message, error.metadata)

    finished = _on_new_thread(call)
    try:
        await finished
    except asyncio.CancelledError:
        await _outlast_cancellations(_on_new_thread(undo))
        raise
    if failures:
        raise failures.pop()
    return results.pop()


def _on_new_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    """Never a pool's thread: calls that wait for hours would fill the pool, and the release could not run."""
    loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = loop.create_future()

    def run() -> None:
        try:
            work()
        finally:
            call_soon(loop, lambda: None if finished.done() else finished.set_result(None))

    threading.Thread(target=run, name="bedkeeper-call", daemon=True).start()
    return finished


async def _outlast_cancellations(finished: asyncio.Future[None]) -> None:
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + CLEAN_UP_LIMIT.total_seconds()
    while not finished.done() and loop.time() < give_up_at:
        with suppress(asyncio.CancelledError):
            await asyncio.wait([finished], timeout=give_up_at - loop.time())


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object], context: Context | None = None) -> None:
    """From any thread. Nobody is left to hear of it if the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, context=context)


def awaited_on_loop(callback: Callable[..., object]) -> Callable[..., object]:
    """For a call's thread, which waits for the callback and raises what it raises. It may be a coroutine function."""
    loop = asyncio.get_running_loop()

    def relay(*arguments: object) -> object:
        running = asyncio.run_coroutine_threadsafe(_call(callback, *arguments), loop)
        with interruptible(running.cancel):
            return running.result()

    return relay


# The loop keeps only weak references to its tasks.
_started: set[asyncio.Task[Any]] = set()


def started_on_loop(callback: Callable[..., object]) -> Callable[..., object]:
    """For any thread, the loop's own included, so it waits for nothing. The loop reports what the callback raises."""
    loop, context = asyncio.get_running_loop(), copy_context()

    def start(*arguments: object) -> None:
        if inspect.isawaitable(result := callback(*arguments)):
            _started.add(task := asyncio.ensure_future(result))
            task.add_done_callback(_started.discard)

    return lambda *arguments: call_soon(loop, lambda: start(*arguments), context)


async def _call(callback: Callable[..., object], *arguments: object) -> object:
    result = callback(*arguments)
    return await result if inspect.isawaitable(result) else result
