"""What a full calendar and many teams cost a booking, and how promptly a reservation starts."""

import asyncio
import json
import statistics
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from bedkeeper.api.leases.v1.lease_pb2 import EVENT_KIND_CONFIRMED
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ReserveRequest
from bedkeeper.client import Client
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper_common.ports import LOOPBACK
from benchmarks.lab import Lab
from benchmarks.load import Timing, alternating, check_target, connect, latency_ms, show, unary

# The default limit.
_PER_USER = 10
_USERS_PER_TEAM, _FILLERS = 5, 4
_RESERVE = "/bedkeeper.api.orchestrator.v1.OrchestratorService/Reserve"
# No divisor of a second, so that the starts fall all over the orchestrator's poll.
_BETWEEN_STARTS = timedelta(milliseconds=370)


async def _fill(stack: AsyncExitStack, lab: Lab, users: int) -> None:
    """Each user reserves a bed of their own for two hours, on ten days from tomorrow on."""
    teams = [f"team{number}" for number in range(max(users // _USERS_PER_TEAM, 1))]
    limits = [{"user": "*", "beds": 20}, *({"team": team, "beds": 40} for team in teams)]
    lab.admin.documents.put("policy", json.dumps({"schema": "lab-policy@1", "limits": limits}).encode())
    lab.admin.users.update("bench", teams=teams[:1])
    channel = await connect(stack, f"{LOOPBACK}:{lab.hub.ports['orchestrator']}")
    left, now = iter(range(users)), datetime.now(UTC)

    async def work() -> None:
        for number in left:
            user = await asyncio.to_thread(lab.admin.users.add, f"user{number}", teams=[teams[number % len(teams)]])
            reserve = unary(channel, _RESERVE, metadata=(("authorization", f"Bearer {user.token}"),))
            acquire: Any = {"booking": {"bed": f"bed-{number:05}"}}
            for turn in range(_PER_USER):
                starts_at = now + timedelta(days=1 + 8 * turn, minutes=7 * number % 1440)
                await reserve(ReserveRequest(acquire=acquire, starts_at=to_timestamp(starts_at)))

    await asyncio.gather(*(work() for _ in range(_FILLERS)))


def _start_delays_ms(admin: Client) -> list[float]:
    """Until each lease is confirmed, and so usable. Both times are the database's."""
    first = datetime.now(UTC) + timedelta(seconds=5)
    made = [
        admin.reservations.book(build="R1", at=first + number * _BETWEEN_STARTS, duration="1m")
        for number in range(_PER_USER)
    ]
    delays = []
    for reservation in made:
        booking = admin.reservations.booking(reservation)
        [confirmed] = (e for e in admin.leases.history(lease_id=booking.lease_id) if e.kind == EVENT_KIND_CONFIRMED)
        delays.append((confirmed.at.ToMicroseconds() - reservation.starts_at.ToMicroseconds()) / 1000)
        admin.release(booking)
    return delays


async def reservations(stack: AsyncExitStack, timing: Timing) -> None:
    """A booking by build and its release, one at a time: ten reservations on each bed, and a limit for each team"""
    users = timing.reservations // _PER_USER
    empty, full = await Lab.start(stack, users), await Lab.start(stack, users)
    await _fill(stack, full, users)
    if (count := sum(1 for _ in full.admin.reservations.all())) != users * _PER_USER:
        raise RuntimeError(f"The lab has only {count:,} reservations.")
    contenders = {
        "no reservation and no policy": partial(latency_ms, await empty.by_build(), timing.seconds),
        f"{count:,} reservations, {users // _USERS_PER_TEAM} teams": partial(
            latency_ms, await full.by_build(), timing.seconds
        ),
    }
    without, with_them = (await alternating(contenders, timing, "ms")).values()
    check_target("times the cost", with_them / without, most=1.3)
    delays = [each for _ in range(timing.rounds) for each in await asyncio.to_thread(_start_delays_ms, full.admin)]
    show(f"from its time to its start, median of {len(delays)}", statistics.median(delays), "ms")
    check_target("the latest start, in ms", max(delays), most=1000)
