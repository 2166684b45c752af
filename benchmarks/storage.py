"""The benchmark of what a booking leaves in the database."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg

from benchmarks.lab import Lab
from benchmarks.load import CLIENTS, KEYS, Timing, check_target, show

_CYCLES_EACH = 100
_SIZES = "SELECT schemaname || '.' || relname, pg_total_relation_size(relid) FROM pg_stat_user_tables"


async def storage(stack: AsyncExitStack, _: Timing) -> None:
    """The growth of each table with its indexes, after VACUUM, for one booking by build and its release"""
    lab = await Lab.start(stack, KEYS)
    connection = await asyncpg.connect(lab.hub.database_url)
    stack.push_async_callback(connection.close)
    clients = [await lab.by_build() for _ in range(CLIENTS)]

    async def sizes_after(cycles: int) -> dict[str, int]:
        for _ in range(cycles):
            await asyncio.gather(*(cycle(0) for cycle in clients))
        await connection.execute("VACUUM")
        return {row[0]: row[1] for row in await connection.fetch(_SIZES)}

    before = await sizes_after(_CYCLES_EACH // 5)  # So that what is stored only once is not counted.
    after = await sizes_after(_CYCLES_EACH)
    growth = {table: (size - before[table]) / (CLIENTS * _CYCLES_EACH) for table, size in after.items()}
    for table in sorted(growth):
        if abs(growth[table]) >= 1:
            show(table, growth[table], "bytes")
    check_target("KB in all", sum(growth.values()) / 1000, most=4)
