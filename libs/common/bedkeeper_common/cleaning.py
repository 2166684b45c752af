"""Deletes what has expired, by itself and in small steps, so that no chore holds up other work."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeAlias

from bedkeeper.errors import OutcomeUnknown, Unavailable

CLEANING_PERIOD = timedelta(hours=1)
PAUSE_BETWEEN_STEPS = timedelta(milliseconds=20)

# One pass. It yields how many things each step has deleted, and is safe to stop or repeat after any of them.
Chore: TypeAlias = Callable[[], AsyncIterator[int]]


async def run_chore(chore: Chore) -> int:
    deleted = 0
    async for count in chore():
        deleted += count
        await asyncio.sleep(PAUSE_BETWEEN_STEPS.total_seconds())
    return deleted


async def repeat_chores(*chores: Chore, period: timedelta = CLEANING_PERIOD) -> None:
    while True:
        for chore in chores:
            with suppress(Unavailable, OutcomeUnknown):
                await run_chore(chore)
        await asyncio.sleep(period.total_seconds())
