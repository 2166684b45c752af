"""The benchmarks of a lab with 10,000 beds."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

import httpx2

from benchmarks.lab import Lab, manifest
from benchmarks.load import Timing, alternating, check_target, latency_ms, show

_BEDS, _AT_ONCE = 10_000, 16


async def listing(stack: AsyncExitStack, timing: Timing) -> None:
    """Reading a lab of 10,000 beds with none held, and with half held"""
    labs = {name: await Lab.start(stack, _BEDS, board=True) for name in ("none held", "half held")}
    await labs["half held"].hold(_BEDS // 2)
    browser = stack.enter_context(httpx2.Client(trust_env=False, timeout=60))

    def board(lab: Lab) -> object:
        cookie = {"Cookie": f"bedkeeper-{lab.hub.ports['board']}={lab.token}"}
        return browser.get(f"{lab.hub.board_url.rstrip('/')}/beds", headers=cookie).raise_for_status()

    async def measure(read: Callable[[Lab], object], lab: Lab) -> float:
        return await latency_ms(lambda _: asyncio.to_thread(read, lab), timing.seconds / 2)

    reads: dict[str, tuple[Callable[[Lab], object], float | None]] = {
        "every bed": (lambda lab: lab.admin.beds(), 1.5),
        "a search": (lambda lab: lab.admin.search(build="R1"), None),
        "one bed": (lambda lab: lab.admin.bed("bed-09999"), None),
        "the board's first page of beds": (board, None),
    }
    for what, (read, most) in reads.items():
        contenders = {f"{what}, {name}": partial(measure, read, lab) for name, lab in labs.items()}
        empty, busy = (await alternating(contenders, timing, "ms")).values()
        check_target("cost with half held", busy / empty, most=most)


async def new_needs(stack: AsyncExitStack, timing: Timing) -> None:
    """Book and release among 10,000 beds, by a need that is known and by one not seen before"""
    lab = await Lab.start(stack, _BEDS)
    cycles = {"a known need": await lab.by_build(), "a new need": await lab.by_build(is_new_need=True)}
    contenders = {name: partial(latency_ms, cycle, timing.seconds) for name, cycle in cycles.items()}
    known, new = (await alternating(contenders, timing, "ms")).values()
    check_target("cost of a new need", new / known, most=10)
    clients, began = [await lab.by_build(is_new_need=True) for _ in range(_AT_ONCE)], time.perf_counter()
    outcomes = await asyncio.gather(*(cycle(0) for cycle in clients), return_exceptions=True)
    show(f"{_AT_ONCE} new needs at once", 1000 * (time.perf_counter() - began), "ms")
    check_target("failures", sum(isinstance(outcome, BaseException) for outcome in outcomes), most=0)


async def where(stack: AsyncExitStack, timing: Timing) -> None:
    """Book and release among 10,000 beds, with and without conditions"""
    lab, tree = await Lab.start(stack, 0), json.loads(manifest(_BEDS))
    for number, bed in enumerate(tree["beds"]):
        bed["labels"] = {"rev": f"v{number % 4}", "memory_gb": 2 ** (number % 7), "tags": ["lab", f"t{number % 10}"]}
        bed["devices"][0]["labels"] = {"chip": f"x{number % 3}"}
    await asyncio.to_thread(lab.admin.documents.put, "beds", json.dumps(tree).encode())
    conditions = ["rev in (v1,v2)", "tags!=t5", "memory_gb>=16", "build<2", "load-balancer.chip=x2"]
    for what, is_new_need in (("a known need", False), ("a new need", True)):
        cycles = {
            f"{what}, plain": await lab.by_build(is_new_need=is_new_need),
            f"{what}, five conditions": await lab.by_build(is_new_need=is_new_need, where=conditions),
        }
        contenders = {name: partial(latency_ms, cycle, timing.seconds / 2) for name, cycle in cycles.items()}
        plain, chosen = (await alternating(contenders, timing, "ms")).values()
        check_target("cost of the conditions", chosen / plain, most=2)


async def two_beds(stack: AsyncExitStack, timing: Timing) -> None:
    """Book and release among 10,000 beds, one at a time and two in one lease"""
    lab = await Lab.start(stack, _BEDS)
    cycles = {"one bed": await lab.by_build(), "two beds": await lab.by_build(beds=2)}
    contenders = {name: partial(latency_ms, cycle, timing.seconds) for name, cycle in cycles.items()}
    one, two = (await alternating(contenders, timing, "ms")).values()
    check_target("cost of the second bed", two / one, most=2)
