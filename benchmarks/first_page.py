"""The board's first pages in a small lab and in a large one."""

from contextlib import AsyncExitStack
from functools import partial

import httpx2

from benchmarks.lab import Lab
from benchmarks.load import Timing, alternating, check_target, latency_ms

_SIZES = (100, 10_000)


async def first_page(stack: AsyncExitStack, timing: Timing) -> None:
    """The board's first pages with 100 beds and with 10,000, half of them held"""
    labs = {beds: await Lab.start(stack, beds, board=True) for beds in _SIZES}
    for beds, lab in labs.items():
        await lab.hold(beds // 2)
    browser = await stack.enter_async_context(httpx2.AsyncClient(trust_env=False, timeout=60))
    admins = {beds: lab.admin.users.add("keeper", admin=True).token for beds, lab in labs.items()}
    holders = {beds: lab.token for beds, lab in labs.items()}

    async def load(lab: Lab, path: str, token: str, _: int) -> None:
        cookie = {"Cookie": f"bedkeeper-{lab.hub.ports['board']}={token}"}
        (await browser.get(lab.hub.board_url.rstrip("/") + path, headers=cookie)).raise_for_status()

    pages = {"Beds": ("/beds", admins), "Mine, an admin's": ("/", admins), "Mine, the holder's": ("/", holders)}
    for what, (path, tokens) in pages.items():
        contenders = {
            f"{what}, {beds:,} beds": partial(latency_ms, partial(load, lab, path, tokens[beds]), timing.seconds / 2)
            for beds, lab in labs.items()
        }
        small, large = (await alternating(contenders, timing, "ms")).values()
        check_target("cost with 10,000 beds", large / small, most=2)
