"""Gives a new lab a long history, and measures what that costs its users."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

import asyncpg

from bedkeeper.client import Client
from bedkeeper.contract.keys import bed_prefix
from benchmarks.lab import Lab
from benchmarks.load import Cycle, Timing, alternating, check_target, latency_ms

_BEDS, _BED = 100, "bed-00000"
_EVENTS_PER_BOOKING = 3
_WEEK = timedelta(days=7)


async def fill(lab: Lab, events: int, timing: Timing) -> None:
    """Copies one real booking over two years. Whatever the size, the last week has the same number of bookings."""
    await asyncio.to_thread(lambda: lab.admin.release(lab.admin.book(_BED)))
    sizes = {"total": events // _EVENTS_PER_BOOKING, "recent": timing.few_events // _EVENTS_PER_BOOKING // 3}
    sql = await asyncpg.connect(lab.hub.database_url)
    try:
        await sql.execute(Path(__file__).with_name("fill_history.sql").read_text().format(**sizes, beds=_BEDS))
        await sql.execute("VACUUM ANALYZE")
    finally:
        await sql.close()


def audit(admin: Client) -> None:
    if (found := admin.leases.audit()).ListFields():
        raise RuntimeError(f"The history fails its audit: {str(found)[:500]}")


async def history(stack: AsyncExitStack, timing: Timing) -> None:
    """The same work with a short history and with a long one: 100 beds, and the same bookings in the last week"""
    labs = []
    for events in (timing.few_events, timing.events):
        labs.append((events, lab := await Lab.start(stack, _BEDS)))
        await fill(lab, events, timing)
        await asyncio.to_thread(audit, lab.admin)
    if len({sum(row.leases for row in lab.admin.usage(_WEEK).beds) for _, lab in labs}) > 1:
        raise RuntimeError("The two labs differ in their last week.")

    def in_thread(work: Callable[[Client], object], lab: Lab) -> Cycle:
        return lambda _: asyncio.to_thread(work, lab.admin)

    # Bookings come last, since they add to the last week.
    works: dict[str, Callable[[Client], object]] = {
        "a 7-day report": lambda client: client.usage(_WEEK),
        "a bed's history": lambda client: list(client.leases.history(key_prefix=bed_prefix(_BED), within=_WEEK)),
        "bed show": lambda client: client.bed(_BED),
        "a booking": lambda client: client.release(client.book(build="R1")),
    }
    for name, work in works.items():
        contenders = {
            f"{name}, {events:,} events": partial(latency_ms, in_thread(work, lab), timing.seconds)
            for events, lab in labs
        }
        short, long = (await alternating(contenders, timing, "ms")).values()
        check_target("times the cost", long / short, most=1.5)
