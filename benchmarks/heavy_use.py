"""What a busy user or a chore asks of a lab. Each runs in a process of its own, and gives how much it got done."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_network
from itertools import islice
from typing import Any

import grpc
import uvloop

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import Alternative, AlternativeList, Group, KeySet
from bedkeeper.client import Client
from bedkeeper.errors import AddressesExhausted
from benchmarks.load import connect, unary
from benchmarks.long_history import audit

_BEDS, _SUBNET = 500, ip_network("2001:db8::/116")
_LEASES = "/bedkeeper.api.leases.v1.LeaseService"
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INVALID_ARGUMENT)


@dataclass(frozen=True)
class Target:
    address: str
    token: str
    admin_token: str
    seconds: float


def manifest() -> bytes:
    """500 beds that share one subnet of 4,096 addresses."""

    def device(name: str, kind: str, number: int) -> dict[str, object]:
        return {"name": name, "type": kind, "ipv6": [f"{_SUBNET[number]}/{_SUBNET.prefixlen}"]}

    beds = [
        {
            "name": f"bed-{n:05}",
            "devices": [
                device("lb0", "load-balancer", 2 * n + 1) | {"installed": {"build": "R1"}},
                device("client0", "client", 2 * n + 2),
            ],
        }
        for n in range(_BEDS)
    ]
    return json.dumps({"schema": "test-bed-manifest@1", "beds": beds}).encode()


def nothing(target: Target) -> int:
    time.sleep(target.seconds)
    return 0


def full_subnet(target: Target) -> int:
    """Books every address, and asks for one more. Each release of an address makes all 500 beds worth another look."""
    with Client(target.address, target.token) as client:
        bookings = [client.book(addresses=1)]
        for count in (1000, 100, 10, 1):
            with suppress(AddressesExhausted):
                while True:
                    bookings.append(client.book(addresses=count))

        def ask() -> None:
            client.release(bookings[0])
            bookings[0] = client.book(addresses=1)
            with suppress(AddressesExhausted):
                client.book(addresses=1)
                raise RuntimeError("The subnet was not full.")

        calls = _repeat(ask, 1, target.seconds)
        for booking in bookings:
            client.release(booking)
        return calls


def many_alternatives(target: Target) -> int:
    """1,000 alternatives that are each one of 1,000 held locks, and the two largest shapes that the limit lets in."""
    names = [f"{n:03}" for n in range(1000)]

    def request(alternatives: int, options: int) -> api.AcquireLeaseRequest:
        group = Group(count=1, options=[KeySet(keys=[f"lock/{name}"]) for name in names[:options]])
        listed = [Alternative(label=f"{time.monotonic_ns():x}", groups=[group])] * alternatives
        return api.AcquireLeaseRequest(alternatives=AlternativeList(alternatives=listed))

    async def ask() -> int:
        async with AsyncExitStack() as stack:
            channel = await connect(stack, target.address)
            acquire = unary(channel, f"{_LEASES}/AcquireLease", metadata=_metadata(target))
            calls, deadline = 0, time.monotonic() + target.seconds
            while time.monotonic() < deadline:
                for shape in ((1000, 1000), (1000, 4), (4, 1000)):
                    try:
                        await acquire(request(*shape))
                        raise RuntimeError("A held lock was granted.")
                    except grpc.aio.AioRpcError as error:
                        if error.code() not in _REFUSALS:
                            raise RuntimeError(error.details()) from None
                    calls += 1
            return calls

    with Client(target.address, target.token) as client:
        held = client.leases.lock(*names)
        calls = uvloop.run(ask())
        client.release(held)
        return calls


def large_leases(target: Target) -> int:
    """16 threads each take 1,024 locks, extend them and give them back."""
    with Client(target.address, target.token) as client:

        def cycle() -> None:
            lease = client.leases.lock(*(f"{threading.get_ident()}-{n}" for n in range(1024)), duration="10m")
            client.extend(lease, "1s")
            client.release(lease)

        return _repeat(cycle, 16, target.seconds)


def history_readers(target: Target) -> int:
    with Client(target.address, target.token) as client:
        return _repeat(lambda: list(islice(client.leases.history(), 1000)), 64, target.seconds)


def watches(target: Target) -> int:
    """Each is told of every event, and so of the bystander's bookings."""

    async def watch() -> int:
        async with AsyncExitStack() as stack:
            channel = await connect(stack, target.address)
            start: Any = channel.unary_stream(f"{_LEASES}/WatchEvents", api.WatchEventsRequest.SerializeToString)
            streams = [start(api.WatchEventsRequest(), metadata=_metadata(target)) for _ in range(2000)]
            await asyncio.gather(*(stream.read() for stream in streams))
            reads, deadline = 0, time.monotonic() + target.seconds
            while time.monotonic() < deadline:
                reads += len(await asyncio.gather(*(stream.read() for stream in streams)))
            return reads

    return uvloop.run(watch())


def searches(target: Target) -> int:
    with Client(target.address, target.token) as client:
        return _repeat(lambda: client.search(build="R1"), 200, target.seconds)


def audit_history(target: Target) -> int:
    with Client(target.address, target.admin_token) as admin:
        audit(admin)
    return 1


def prune_history(target: Target) -> int:
    with Client(target.address, target.admin_token) as admin:
        if not admin.leases.prune("7d"):
            raise RuntimeError("Nothing was pruned.")
    return 1


def _metadata(target: Target) -> tuple[tuple[str, str]]:
    return (("authorization", f"Bearer {target.token}"),)


def _repeat(work: Callable[[], object], threads: int, seconds: float) -> int:
    deadline = time.monotonic() + seconds

    def until_deadline(_: int) -> int:
        done = 0
        while not done or time.monotonic() < deadline:
            work()
            done += 1
        return done

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(until_deadline, range(threads)))
