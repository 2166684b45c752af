"""The benchmarks of a lab's capacity: many holders, a large manifest, and the memory for them."""

import asyncio
import statistics
import time
from collections import Counter
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import grpc
import httpx2

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT, KeySet, Tenure
from bedkeeper.contract.timestamps import to_duration
from benchmarks.lab import Lab, manifest
from benchmarks.load import CLIENTS, KEYS, Call, Timing, check_target, latency_ms, show, throughput

_HOLDERS, _HOLDERS_PER_CONNECTION = 2000, 10
_TTL_S, _BEAT_EVERY_S, _TRUSTED_S = 30, 10, 27
_MB = 1_000_000


async def heartbeats(stack: AsyncExitStack, timing: Timing) -> None:
    """2,000 holders, each with a 30 s TTL and a watch as the client has, beside 32 clients who book without a pause"""
    lab, tally = await Lab.start(stack, KEYS), Counter[str]()
    delays: list[float] = []

    async def hold(calls: dict[str, Call], number: int) -> None:
        await asyncio.sleep(_BEAT_EVERY_S * number / _HOLDERS)
        tenure, sent_at = Tenure(term=TERM_HEARTBEAT, ttl=to_duration(timedelta(seconds=_TTL_S))), time.monotonic()
        request = api.AcquireLeaseRequest(keys=KeySet(keys=[f"lock/{number}"]), tenure=tenure)
        lease_id = (await calls["AcquireLease"](request)).lease.lease_id
        watch: Any = calls["WatchEvents"](api.WatchEventsRequest(lease_id=lease_id))
        await watch.read()
        try:
            while True:
                await asyncio.sleep(sent_at + _BEAT_EVERY_S - time.monotonic())
                trusted_until, sent_at = sent_at + _TRUSTED_S, time.monotonic()
                await calls["Heartbeat"](api.HeartbeatRequest(lease_id=lease_id))
                delays.append(time.monotonic() - sent_at)
                tally["late"] += time.monotonic() > trusted_until
        except grpc.RpcError:
            tally["refused"] += 1
        finally:
            watch.cancel()

    connections = [await lab.lease_calls("orchestrator") for _ in range(_HOLDERS // _HOLDERS_PER_CONNECTION)]
    holders = [asyncio.create_task(hold(connections[n % len(connections)], n)) for n in range(_HOLDERS)]
    bookers, rates, sizes = [await lab.by_build() for _ in range(CLIENTS)], [], []
    await asyncio.sleep(_BEAT_EVERY_S)
    for _ in range(5):
        rates.append(await throughput(bookers, timing.soak_seconds / 5))
        # Without mapped files, whose pages the kernel may drop and so hide a leak.
        sizes.append({each.name: _mb(lab, each.name, "RssAnon", "VmSwap") for each in lab.hub.processes})
    live = await asyncio.to_thread(lambda: len(list(lab.admin.leases.live(key_prefix="lock/"))))
    for holder in holders:
        holder.cancel()
    show("bookings in the first fifth", rates[0], "cycles/s")
    show("bookings in the last fifth", rates[-1], "cycles/s")
    show("a heartbeat", 1000 * statistics.median(delays), f"ms (the slowest {1000 * max(delays):,.0f})")
    show(
        "the lease service's heap after each fifth",
        sizes[0]["leases"],
        ", ".join(f"{s['leases']:.1f}" for s in sizes[1:]) + " MB",
    )
    show("the lease service's most resident memory", peak_mb(lab, "leases"), "MB")
    check_target("holders lost", max(_HOLDERS - live, tally.total()), most=0)
    check_target(
        "most growth after the first fifth, MB", max(sizes[-1][name] - size for name, size in sizes[0].items()), most=5
    )


async def publishing(_: AsyncExitStack, timing: Timing) -> None:
    """Publishing a manifest, each time in a new lab, while another client lists the documents"""
    figures: dict[int, list[tuple[float, float, float]]] = {KEYS: [], 10 * KEYS: []}
    for _round in range(min(timing.rounds, 3)):
        for beds, rounds in figures.items():
            async with AsyncExitStack() as stack:
                rounds.append(await _publish(await Lab.start(stack, 0), manifest(beds)))
    small, large = ([statistics.median(each) for each in zip(*rounds, strict=True)] for rounds in figures.values())
    for beds, (seconds, growth, slowest) in zip(figures, (small, large), strict=True):
        show(f"{beds:,} beds", seconds, f"s, {growth:.0f} MB more at the peak; the slowest other call {slowest:.0f} ms")
    check_target("times the time", large[0] / small[0], most=12)
    check_target("times the memory", large[1] / small[1], most=12)


async def _publish(lab: Lab, content: bytes) -> tuple[float, float, float]:
    def other_call_ms() -> float:
        began = time.perf_counter()
        list(lab.admin.documents.current())
        return 1000 * (time.perf_counter() - began)

    def publish() -> float:
        began = time.perf_counter()
        lab.admin.documents.put("beds", content)
        return time.perf_counter() - began

    await asyncio.to_thread(other_call_ms)
    before, slowest = peak_mb(lab, "inventory"), 0.0
    task = asyncio.create_task(asyncio.to_thread(publish))
    while not task.done():
        slowest = max(slowest, await asyncio.to_thread(other_call_ms))
        await asyncio.wait([task], timeout=0.05)
    return task.result(), peak_mb(lab, "inventory") - before, slowest


async def memory(stack: AsyncExitStack, timing: Timing) -> None:
    """With 1,000 beds, half of them held: the board, and each process's most resident memory after a booking load"""
    lab = await Lab.start(stack, KEYS, board=True)
    await lab.hold(KEYS // 2)
    await throughput([await lab.by_build() for _ in range(CLIENTS)], timing.seconds * timing.rounds)
    cookies = {f"bedkeeper-{lab.hub.ports['board']}": lab.token}
    async with httpx2.AsyncClient(base_url=lab.hub.board_url, cookies=cookies, trust_env=False) as browser:

        async def load(path: str, tag: str = "") -> str:
            page = await browser.get(path, headers={"If-None-Match": tag})
            return (page if page.status_code == httpx2.codes.NOT_MODIFIED else page.raise_for_status()).headers.get(
                "ETag", ""
            )

        show("the first page of beds", await latency_ms(lambda _: load("/beds"), timing.seconds), "ms")
        show("the holder's own page", await latency_ms(lambda _: load("/"), timing.seconds), "ms")
        show("a bed's page", await latency_ms(lambda _: load("/bed?name=bed-00000"), timing.seconds), "ms")
        tag = await load("/beds")

        async def refresh(_: object) -> None:
            nonlocal tag
            tag = await load("/beds", tag)  # A tag lasts only seconds, so a browser keeps the latest.

        show("a refresh with nothing new", await latency_ms(refresh, 1), "ms")
    for process in lab.hub.processes:
        check_target(f"{process.name}, MB", peak_mb(lab, process.name), most=150)


def peak_mb(lab: Lab, service: str) -> float:
    return _mb(lab, service, "VmHWM")


def _mb(lab: Lab, service: str, *fields: str) -> float:
    status = Path(f"/proc/{lab.pid(service)}/status").read_text()
    return sum(int(status.partition(f"{field}:")[2].split()[0]) for field in fields) * 1024 / _MB
