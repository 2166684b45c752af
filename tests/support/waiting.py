"""Waits for a condition instead of for a time. The limits only turn a hang into a failure."""

import asyncio
import inspect
import time

_TIMEOUT = 60.0
_INTERVAL = 0.02


def wait_until(check, what="the condition", *, timeout=_TIMEOUT, interval=_INTERVAL, ignoring=()):
    """Call `check` until it gives something true, and return that. Exceptions in `ignoring` mean "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := check():
                return last
        except ignoring as error:
            last = error
        _fail_after(deadline, what, last)
        time.sleep(interval)


async def eventually(check, what="the condition", *, timeout=_TIMEOUT, interval=_INTERVAL, ignoring=()):
    """`wait_until` for async tests. `check` may return an awaitable."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = check()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except ignoring as error:
            last = error
        _fail_after(deadline, what, last)
        await asyncio.sleep(interval)


def _fail_after(deadline, what, last):
    if time.monotonic() > deadline:
        raise AssertionError(f"Gave up waiting for {what}. The last check gave {last!r}.")
