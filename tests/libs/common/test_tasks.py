import asyncio
from contextlib import suppress
from datetime import timedelta

from bedkeeper_common import tasks


async def test_a_loop_that_swallows_its_cancellation_is_still_stopped(monkeypatch):
    monkeypatch.setattr(tasks, "_CANCEL_AGAIN_AFTER", timedelta())
    started, stopped = asyncio.Event(), asyncio.Event()

    async def loop():
        with suppress(asyncio.CancelledError):
            started.set()
            await asyncio.Future()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with tasks.background(loop()):
        await started.wait()
    assert stopped.is_set()
