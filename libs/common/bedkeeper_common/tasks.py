"""Gives every task an owner."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from bedkeeper_common import logs
from bedkeeper_common.telemetry import untraced

_T = TypeVar("_T")
_CANCEL_AGAIN_AFTER = timedelta(seconds=10)


@asynccontextmanager
async def background(loop: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run an endless loop for the length of the block, outside any trace.

    If the loop fails the process exits, to be restarted: a service that has stopped polling for revocations or serving
    its queue must not go on looking healthy.
    """
    with untraced():
        task = asyncio.create_task(loop)
    task.add_done_callback(exit_on_failure)
    try:
        yield
    finally:
        # A library may swallow a cancellation that meets a result, and the loop would then never end.
        while task.cancel():
            await asyncio.wait([task], timeout=_CANCEL_AGAIN_AFTER.total_seconds())
        await asyncio.wait([task])


async def to_completion(work: Coroutine[Any, Any, _T]) -> _T:
    """Await `work`, and let it finish even if the caller is cancelled. It must have its own time limit."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(asyncio.shield(task), return_exceptions=True)
        raise


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    """Returns once they have all ended, and ignores how."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def sleep_unless(event: asyncio.Event, duration: timedelta) -> None:
    """Ends early if the event is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(duration.total_seconds()):
            await event.wait()


def exit_on_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logs.fault("background_task_failed", error)
        raise SystemExit(1)
