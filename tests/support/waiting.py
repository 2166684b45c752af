"""Waits for a condition instead of for a time. The limits only turn a hang into a failure."""

import asyncio
import inspect
import time

_TIMEOUT = 60.0
_INTERVAL, _LONGEST_INTERVAL = 0.02, 0.3


def wait_until(check, what="the condition", *, timeout=_TIMEOUT, interval=None, ignoring=()):
    """Call `check` until it gives something true, and return that. Exceptions in `ignoring` mean "not yet"."""
    began = time.monotonic()
    while True:
        try:
            if last := check():
                return last
        except ignoring as error:
            last = error
        _fail_after(began + timeout, what, last)
        time.sleep(interval or _pause(began))


async def eventually(check, what="the condition", *, timeout=_TIMEOUT, interval=None, ignoring=()):
    """`wait_until` for async tests. `check` may return an awaitable."""
    began = time.monotonic()
    while True:
        try:
            last = check()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except ignoring as error:
            last = error
        _fail_after(began + timeout, what, last)
        await asyncio.sleep(interval or _pause(began))


def _fail_after(deadline, what, last):
    if time.monotonic() > deadline:
        raise AssertionError(f"Gave up waiting for {what}. The last check gave {last!r}.")


def _pause(began):
    """It grows, since each check takes processor time from what it waits for."""
    return min(_INTERVAL + (time.monotonic() - began) / 5, _LONGEST_INTERVAL)
