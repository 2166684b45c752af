"""Deletes what has expired, by itself and in small steps, so that no chore holds up other work."""

import asyncio
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from typing import TYPE_CHECKING, TypeAlias

from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common import logs

if TYPE_CHECKING:  # A lab host has no database driver.
    from bedkeeper_common.database import Database

CLEANING_PERIOD = timedelta(hours=1)
PAUSE_BETWEEN_STEPS = timedelta(milliseconds=20)
ROWS_PER_STEP = 500

# One pass. It yields how many things each step has deleted, and is safe to stop or repeat after any of them.
Chore: TypeAlias = Callable[[], AsyncIterator[int]]


async def delete_in_steps(database: "Database", table: str, condition: str, *arguments: object) -> AsyncIterator[int]:
    """A chore for rows that are never updated. Replicas that clean at once skip each other's rows."""
    statement = f"""
        DELETE FROM {table} WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {table} WHERE {condition} LIMIT {ROWS_PER_STEP} FOR UPDATE SKIP LOCKED
        ))
    """
    while True:
        async with database.writing() as connection:
            deleted = int((await connection.execute(statement, *arguments)).removeprefix("DELETE "))
        yield deleted
        if deleted < ROWS_PER_STEP:
            return


async def run_chore(chore: Chore) -> int:
    deleted = 0
    async for count in chore():
        deleted += count
        await asyncio.sleep(PAUSE_BETWEEN_STEPS.total_seconds())
    return deleted


async def repeat_chores(*chores: Chore, period: timedelta = CLEANING_PERIOD) -> None:
    while True:
        for chore in chores:
            try:
                await run_chore(chore)
            except (Unavailable, OutcomeUnknown) as error:
                logs.info("cleaning_put_off", reason=error.reason)
            except Exception as error:  # noqa: BLE001 (a chore runs at each start, so its fault must not stop the service)
                logs.fault("cleaning_failed", error)
        await asyncio.sleep(period.total_seconds())
