"""The one load generator."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
import psutil
from google.protobuf.message import Message

from bedkeeper.transport.channels import Transport

CLIENTS, KEYS = 32, 1000
_CPU_SAMPLE_S, _MAX_CPU_SAMPLES, _QUIET_PERCENT = 0.3, 50, 25

# One piece of work on the key with this number.
Cycle: TypeAlias = Callable[[int], Awaitable[object]]
# Waits for a lock. Gives the time at which the grant was received, and the way to release it.
AcquireLock: TypeAlias = Callable[[], Awaitable[tuple[float, Callable[[], Awaitable[object]]]]]
Call: TypeAlias = Callable[[Any], Awaitable[Any]]


@dataclass(frozen=True)
class Timing:
    rounds: int
    seconds: float
    # Of the heartbeat benchmark.
    soak_seconds: float
    # In a long history, and in the short one that it is compared with.
    events: int
    few_events: int
    # That an agent checks.
    idle_beds: int
    # Of the larger table that is imported.
    rows: int
    # In the lab whose calendar is full.
    reservations: int


async def connect(stack: AsyncExitStack, address: str) -> grpc.aio.Channel:
    """A connection of its own."""
    channel = await stack.enter_async_context(Transport().aio_channel(address))
    await asyncio.wait_for(channel.channel_ready(), 120)
    return channel


def unary(channel: grpc.aio.Channel, path: str, answer: type[Message] | None = None, **options: Any) -> Call:
    method: Any = channel.unary_unary(path, lambda request: request.SerializeToString(), answer and answer.FromString)
    return lambda request: method(request, **options)


async def throughput(clients: Sequence[Cycle], seconds: float) -> float:
    """Cycles a second. Each client has its own share of the keys, and begins a cycle as soon as its last has ended."""
    began = time.perf_counter()

    async def work(number: int, cycle: Cycle) -> int:
        done, share = 0, range(number, KEYS, len(clients))
        while time.perf_counter() - began < seconds:
            await cycle(share[done % len(share)])
            done += 1
        return done

    counts = await asyncio.gather(*(work(number, cycle) for number, cycle in enumerate(clients)))
    return sum(counts) / (time.perf_counter() - began)


async def latency_ms(cycle: Cycle, seconds: float) -> float:
    """The median, with one call at a time."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline:
        await cycle(0)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


async def alternating(
    contenders: Mapping[str, Callable[[], Awaitable[float]]], timing: Timing, unit: str
) -> dict[str, float]:
    """Each one's median. Rounds alternate, so that a slow period affects all alike. The first is not counted."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(timing.rounds + 1):
        for name, measure in contenders.items():
            await until_quiet()
            figures[name].append(await measure())
    medians = {name: statistics.median(each[1:]) for name, each in figures.items()}
    for name, (_, *counted) in figures.items():
        show(name, medians[name], f"{unit} (rounds from {_number(min(counted))} to {_number(max(counted))})")
    return medians


async def until_quiet() -> None:
    """Nobody's round may pay for what another does after its last answer, such as saving its state."""
    for _ in range(_MAX_CPU_SAMPLES):
        if await asyncio.to_thread(psutil.cpu_percent, _CPU_SAMPLE_S) < _QUIET_PERCENT:
            return


def show(name: str, figure: float, unit: str) -> None:
    print(f"  {name:<44}{_number(figure):>9} {unit}", flush=True)


def check_target(name: str, figure: float, *, least: float | None = None, most: float | None = None) -> None:
    is_met = (least is None or figure >= least) and (most is None or figure <= most)
    target = f"at least {least:g}" if least is not None else f"at most {most:g}" if most is not None else ""
    show(f"=> {name}", figure, target and f"{'meets' if is_met else 'MISSES'} the target of {target}")


def _number(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 100 or figure == int(figure) else f"{figure:.2f}"
