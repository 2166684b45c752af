"""The benchmarks that compare Bedkeeper with a peer, or with itself at another size."""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TypeAlias

from benchmarks.lab import Lab
from benchmarks.load import (
    CLIENTS,
    KEYS,
    AcquireLock,
    Cycle,
    Timing,
    alternating,
    check_target,
    latency_ms,
    show,
    throughput,
)
from benchmarks.peers import Etcd, Floor, Labgrid

_Release: TypeAlias = Callable[[], Awaitable[object]]

_RATE = "cycles/s"
# For the last holder to queue again. etcd takes up to 100 ms to bring a new waiter's watch up to date.
_SETTLE_S = 0.2


async def _concurrent_clients(make: Callable[[], Awaitable[Cycle]], timing: Timing) -> Callable[[], Awaitable[float]]:
    return partial(throughput, [await make() for _ in range(CLIENTS)], timing.seconds)


async def keys(stack: AsyncExitStack, timing: Timing) -> None:
    """Acquire and release one key: 32 clients, 1,000 keys"""
    lab, labgrid = await Lab.start(stack, 0), Labgrid(stack)
    await labgrid.add_places()
    contenders: dict[str, Callable[[], Awaitable[Cycle]]] = {
        "Bedkeeper": lab.by_name,
        "floor": partial(Floor(stack, lab.hub.database_url).cycle, "Acquire", "Release"),
        "labgrid": labgrid.by_name,
        "etcd": Etcd(stack).by_name,
    }
    rates = await alternating(
        {name: await _concurrent_clients(make, timing) for name, make in contenders.items()}, timing, _RATE
    )
    check_target("times labgrid", rates["Bedkeeper"] / rates["labgrid"], least=4)
    check_target("times the floor", rates["Bedkeeper"] / rates["floor"], least=0.7)
    check_target("times etcd", rates["Bedkeeper"] / rates["etcd"])


async def booking(stack: AsyncExitStack, timing: Timing) -> None:
    """Book by build and release through StartRun: 32 clients, 1,000 beds"""
    lab, labgrid = await Lab.start(stack, KEYS), Labgrid(stack)
    await labgrid.add_places()
    contenders = {
        "Bedkeeper": await _concurrent_clients(lab.by_build, timing),
        "labgrid": await _concurrent_clients(labgrid.by_description, timing),
    }
    rates = await alternating(contenders, timing, _RATE)
    check_target("times labgrid", rates["Bedkeeper"] / rates["labgrid"], least=4)


async def one_address(stack: AsyncExitStack, timing: Timing) -> None:
    """Through the orchestrator's port, beside calling the lease service directly: 32 clients, 1,000 beds"""
    lab = await Lab.start(stack, KEYS)
    for work, make, least in (("booking", lab.by_build_with_lease_release, 0.8), ("one key", lab.by_name, None)):
        contenders = {
            f"{work}, {name}": await _concurrent_clients(partial(make, service), timing)
            for name, service in (("one address", "orchestrator"), ("direct", "leases"))
        }
        forwarded, direct = (await alternating(contenders, timing, _RATE)).values()
        check_target("times the direct rate", forwarded / direct, least=least)


async def bed_list(stack: AsyncExitStack, timing: Timing) -> None:
    """`bedkeeper bed list` beside `labgrid-client places`, from the start of the process to its end"""
    for beds in (20, KEYS):
        async with AsyncExitStack() as systems:
            lab, labgrid = await Lab.start(systems, beds), Labgrid(systems)
            await labgrid.add_places(beds)
            # Both run as installed programs do, with their bytecode cached.
            env = os.environ | lab.hub.admin_settings | {"BEDKEEPER_TOKEN": lab.token, "PYTHONDONTWRITEBYTECODE": ""}
            commands = {
                f"Bedkeeper, {beds:,} beds": (
                    [str(Path(sys.executable).with_name("bedkeeper")), "bed", "list"],
                    "bed-",
                ),
                f"labgrid, {beds:,} places": (labgrid.list_command(), "place-"),
            }
            contenders = {
                name: partial(latency_ms, partial(_list_all, command, env, prefix, beds), timing.seconds)
                for name, (command, prefix) in commands.items()
            }
            ours, theirs = (await alternating(contenders, timing, "ms")).values()
        check_target("times labgrid", ours / theirs, most=1)


async def _list_all(command: Sequence[str], env: Mapping[str, str], prefix: str, count: int, _: int) -> None:
    done = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True, check=True)
    if (listed := sum(line.startswith(prefix) for line in done.stdout.splitlines())) != count:
        raise RuntimeError(f"{command[0]} listed {listed} of {count}.")


async def scale(stack: AsyncExitStack, timing: Timing) -> None:
    """The same booking in a small lab and in a large one"""
    small, large, full = [await Lab.start(stack, beds) for beds in (100, 10_000, 10_000)]
    # The best 9,000, so that each booking has to get past them all.
    await full.hold(9000)
    labs = {"100 beds": small, "10,000 beds": large, "10,000 beds, 90% held": full}
    rates = await alternating(
        {name: await _concurrent_clients(lab.by_build, timing) for name, lab in labs.items()}, timing, _RATE
    )
    check_target("cost with 10,000", rates["100 beds"] / rates["10,000 beds"], most=1.5)
    check_target("cost with 90% held", rates["100 beds"] / rates["10,000 beds, 90% held"], most=3)


async def hand_over(stack: AsyncExitStack, timing: Timing) -> None:
    """From sending a release until the next waiter can use its grant"""
    systems: dict[str, Lab | Etcd] = {"Bedkeeper": await Lab.start(stack, 0), "etcd": Etcd(stack)}
    for waiters, most in ((1, 3), (500, None)):
        async with AsyncExitStack() as lines:
            contenders, formed = {}, {}
            for name, system in systems.items():
                line = formed[name] = _LockQueue([await system.lock(f"line-{waiters}") for _ in range(waiters + 1)])
                lines.callback(line.stop)
                await line.form()
                contenders[f"{name}, {waiters} waiting"] = partial(line.hand_over_ms, timing.seconds)
            ours, theirs = (await alternating(contenders, timing, "ms")).values()
        check_target("times etcd", ours / theirs, most=most)
        granted = 1000 * statistics.median(formed["Bedkeeper"].until_granted)
        show("Bedkeeper, until it is granted, unconfirmed", granted, f"ms, {granted / theirs:.1f} times etcd")


class _LockQueue:
    """Clients who each want one lock, and queue for it again once they have released it."""

    def __init__(self, takers: Sequence[AcquireLock]) -> None:
        self._takers = takers
        self.until_granted: list[float] = []
        self._grants: asyncio.Queue[tuple[float, float, AcquireLock, _Release]] = asyncio.Queue()
        self._waiting: set[asyncio.Task[None]] = set()

    async def form(self) -> None:
        for take in self._takers:
            self._join(take)
            await asyncio.sleep(_SETTLE_S / 20)
        self._holder = await self._grants.get()

    async def hand_over_ms(self, seconds: float) -> float:
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            await asyncio.sleep(_SETTLE_S)
            _, _, take, release = self._holder
            began = time.perf_counter()
            await release()
            self._holder = await asyncio.wait_for(self._grants.get(), 60)
            times.append(self._holder[1] - began)
            self.until_granted.append(self._holder[0] - began)
            self._join(take)
        return 1000 * statistics.median(times)

    def stop(self) -> None:
        for task in self._waiting:
            task.cancel()

    def _join(self, take: AcquireLock) -> None:
        async def wait() -> None:
            granted_at, release = await take()
            self._grants.put_nowait((granted_at, time.perf_counter(), take, release))

        self._waiting.add(task := asyncio.create_task(wait()))
        task.add_done_callback(self._waiting.discard)


async def fence(stack: AsyncExitStack, timing: Timing) -> None:
    """A fence check, one at a time"""
    lab = await Lab.start(stack, 0)
    floor = Floor(stack, lab.hub.database_url)
    await (await floor.cycle("Acquire"))(0)
    contenders = {"Bedkeeper": await lab.fence_check(), "an empty call and one SELECT": await floor.cycle("Read")}
    times = await alternating(
        {name: partial(latency_ms, each, timing.seconds) for name, each in contenders.items()}, timing, "ms"
    )
    ours, theirs = times.values()
    check_target("times the floor", ours / theirs, most=1.5)
