"""Measures what one user's heaviest work, or a chore, costs another user."""

import asyncio
import multiprocessing
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from datetime import timedelta

import asyncpg
import grpc

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT, KeySet, Tenure
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.transport.program_setup import turn_off_grpc_fork_handlers
from benchmarks import heavy_use
from benchmarks.lab import Lab
from benchmarks.load import Timing, check_target, show, until_quiet
from benchmarks.long_history import fill

_LOADS: dict[str, Callable[[heavy_use.Target], int]] = {
    "a quiet lab": heavy_use.nothing,
    "addresses from a full subnet of 500 beds": heavy_use.full_subnet,
    "1,000 alternatives among 1,000 held locks": heavy_use.many_alternatives,
    "16 threads with leases of 1,024 keys": heavy_use.large_leases,
    "64 threads that read history": heavy_use.history_readers,
    "2,000 watches": heavy_use.watches,
    "200 searches at once": heavy_use.searches,
    "an audit": heavy_use.audit_history,
    "a prune": heavy_use.prune_history,
}
_TTL = timedelta(seconds=3)
_CALL_PAUSE_S, _PROBE_PAUSE_S = 0.1, 0.01
# By the database's clock. It may wait for several holders in turn, so it errs on the high side.
_WAIT_FOR_LOCK = """
    SELECT extract(epoch FROM clock_timestamp() - statement_timestamp())::float8
    FROM pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0))
"""


async def bystander(stack: AsyncExitStack, timing: Timing) -> None:
    """One user's heartbeats, with a TTL of 3 s, and bookings, during another's heaviest work and during chores"""
    lab = await Lab.start(stack, 0)
    await asyncio.to_thread(lab.admin.documents.put, "beds", heavy_use.manifest())
    await fill(lab, timing.events, timing)
    target = heavy_use.Target(
        address=lab.hub.admin_settings["BEDKEEPER_ADDRESS"],
        token=lab.admin.users.add("busy").token,
        admin_token=lab.hub.admin_token,
        seconds=timing.seconds * timing.rounds,
    )
    # In this process, the load's threads would slow the bystander's own client.
    pool = stack.enter_context(
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), turn_off_grpc_fork_handlers)
    )
    sql = await asyncpg.connect(lab.hub.database_url)
    stack.push_async_callback(sql.close)
    calls, book = await lab.lease_calls("orchestrator"), await lab.by_build()
    await book(0)

    async def watch_during(name: str, load: Callable[[heavy_use.Target], int]) -> None:
        tenure = Tenure(term=TERM_HEARTBEAT, ttl=to_duration(_TTL))
        held = await calls["AcquireLease"](api.AcquireLeaseRequest(keys=KeySet(keys=["lock/mine"]), tenure=tenure))
        beat, began = api.HeartbeatRequest(lease_id=held.lease.lease_id), time.perf_counter()
        work, failures = asyncio.wrap_future(pool.submit(load, target)), list[grpc.RpcError]()

        async def seconds_of(call: Awaitable[object]) -> float:
            sent_at = time.perf_counter()
            try:
                await call
            except grpc.RpcError as error:
                failures.append(error)
            return time.perf_counter() - sent_at

        async def slowest_ms(measure: Callable[[], Awaitable[float]], pause: float) -> float:
            slowest = 0.0
            while True:  # Once more after the work, which shows whether the lease has outlived it.
                is_last, slowest = work.done(), max(slowest, await measure())
                if is_last:
                    return 1000 * slowest
                await asyncio.sleep(pause)

        heartbeat, booking, lock = await asyncio.gather(
            slowest_ms(lambda: seconds_of(calls["Heartbeat"](beat)), _CALL_PAUSE_S),
            slowest_ms(lambda: seconds_of(book(0)), _CALL_PAUSE_S),
            slowest_ms(lambda: sql.fetchval(_WAIT_FOR_LOCK), _PROBE_PAUSE_S),
        )
        show(name, time.perf_counter() - began, f"s, {work.result():,} done")
        check_target("heartbeats and bookings that failed", len(failures), most=0)
        check_target("the slowest heartbeat, ms", heartbeat, most=1000)
        check_target("the slowest booking and release, ms", booking, most=1000)
        check_target("the longest wait for the lock, ms", lock, most=250)
        await calls["ReleaseLease"](api.ReleaseLeaseRequest(lease_id=beat.lease_id))

    for name, load in _LOADS.items():
        await until_quiet()
        await watch_during(name, load)
