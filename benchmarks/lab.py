"""Bedkeeper as `bedkeeperd up` runs it: tokens, the call log, the event log and fsync. Changes have request ids."""

import asyncio
import itertools
import json
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_PROVISIONAL, KeySet
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import StartRunRequest, StartRunResponse
from bedkeeper.client import Client
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.transport.connection import CALL_TIMEOUT, new_request_id
from bedkeeper_common.ports import LOOPBACK
from bedkeeper_launcher.hub import Hub, running_hub
from bedkeeper_launcher.plan import Plan
from benchmarks.load import CLIENTS, AcquireLock, Call, Cycle, connect, unary

_LEASES = "/bedkeeper.api.leases.v1.LeaseService"


def manifest(beds: int) -> bytes:
    """Each bed has a load balancer, a client and a server, on two subnets."""

    def bed(number: int) -> dict[str, object]:
        front, back = f"2001:db8:{number:x}:1::", f"2001:db8:{number:x}:2::"
        devices = [
            {
                "name": "lb0",
                "type": "load-balancer",
                "installed": {"build": "R1"},
                "ipv6": [f"{front}1/64", f"{back}1/64"],
            },
            {"name": "client0", "type": "client", "ipv6": [f"{front}2/64"]},
            {"name": "server0", "type": "server", "ipv6": [f"{back}2/64"]},
        ]
        return {"name": f"bed-{number:05}", "devices": devices}

    return json.dumps({"schema": "test-bed-manifest@1", "beds": list(map(bed, range(beds)))}).encode()


class Lab:
    def __init__(self, stack: AsyncExitStack, hub: Hub, admin: Client) -> None:
        self._stack = stack
        self.hub = hub
        self.admin = admin
        self._pairs = itertools.combinations(range(40), 4)
        self.token = admin.users.add("bench").token
        self._metadata = (("authorization", f"Bearer {self.token}"),)

    @classmethod
    async def start(cls, stack: AsyncExitStack, beds: int, *, board: bool = False) -> "Lab":
        def start() -> "Lab":
            own = stack.enter_context(ExitStack())
            (folder := Path(own.enter_context(tempfile.TemporaryDirectory(prefix="bedkeeper-bench-")))).chmod(0o711)
            hub = own.enter_context(running_hub(Plan(folder, board=board)))
            lab = cls(stack, hub, own.enter_context(hub.admin_client()))
            if beds:
                lab.admin.documents.put("beds", manifest(beds))
            return lab

        return await asyncio.to_thread(start)

    def pid(self, service: str) -> int | None:
        return next(each.pid for each in self.hub.processes if each.name == service)

    async def lease_calls(self, through: str = "leases") -> dict[str, Call]:
        """On one new connection to that service."""
        channel = await connect(self._stack, f"{LOOPBACK}:{self.hub.ports[through]}")
        calls: dict[str, Call] = {}
        for method in leases.DESCRIPTOR.services_by_name["LeaseService"].methods:
            path, answer = f"{_LEASES}/{method.name}", getattr(leases, method.output_type.name)
            if method.server_streaming:
                stream: Any = channel.unary_stream(path, lambda each: each.SerializeToString(), answer.FromString)
                calls[method.name] = partial(stream, metadata=self._metadata)
            else:
                calls[method.name] = unary(channel, path, answer, metadata=self._metadata)
        return calls

    async def by_name(self, through: str = "leases") -> Cycle:
        calls = await self.lease_calls(through)

        async def cycle(key: int) -> None:
            request = leases.AcquireLeaseRequest(keys=KeySet(keys=[f"lock/{key}"]), request_id=new_request_id())
            lease_id = (await calls["AcquireLease"](request)).lease.lease_id
            await calls["ReleaseLease"](leases.ReleaseLeaseRequest(lease_id=lease_id, request_id=new_request_id()))

        return cycle

    async def _start_run(self) -> Call:
        return unary(
            await connect(self._stack, f"{LOOPBACK}:{self.hub.ports['orchestrator']}"),
            "/bedkeeper.api.orchestrator.v1.OrchestratorService/StartRun",
            StartRunResponse,
            metadata=self._metadata,
            timeout=CALL_TIMEOUT.total_seconds(),
        )

    async def by_build(
        self, *, releases: bool = True, is_new_need: bool = False, where: Sequence[str] = (), beds: int = 0
    ) -> Cycle:
        start = await self._start_run()

        async def cycle(_: int) -> None:
            booking: dict[str, object] = {"need": {"build": "R1", "where": where}, "bed_count": beds}
            if is_new_need:  # Passing over another four of the best beds gives a list that nobody has had.
                booking["avoid_beds"] = [f"bed-{number:05}" for number in next(self._pairs)] + [new_request_id()]
            parameters: Any = {"bed_booking": {"acquire": {"booking": booking}}}
            lease = (await start(StartRunRequest(parameters=parameters, request_id=new_request_id()))).lease
            if releases:
                release: Any = {"bed_booking": {"release": {"lease_id": lease.lease_id}}}
                await start(StartRunRequest(parameters=release, request_id=new_request_id()))

        return cycle

    async def by_build_with_lease_release(self, through: str) -> Cycle:
        """Books with StartRun, and releases with ReleaseLease at that service's port."""
        start, calls = await self._start_run(), await self.lease_calls(through)
        parameters: Any = {"bed_booking": {"acquire": {"booking": {"need": {"build": "R1"}}}}}

        async def cycle(_: int) -> None:
            lease_id = (await start(StartRunRequest(parameters=parameters, request_id=new_request_id()))).lease.lease_id
            await calls["ReleaseLease"](leases.ReleaseLeaseRequest(lease_id=lease_id, request_id=new_request_id()))

        return cycle

    async def hold(self, count: int) -> None:
        """Books the best beds, and keeps them."""
        left = iter(range(count))

        async def work(book: Cycle) -> None:
            for _ in left:
                await book(0)

        await asyncio.gather(*[work(await self.by_build(releases=False)) for _ in range(CLIENTS)])

    async def fence_check(self) -> Cycle:
        calls = await self.lease_calls()
        lease = (await calls["AcquireLease"](leases.AcquireLeaseRequest(keys=KeySet(keys=["lock/fenced"])))).lease
        return lambda _: calls["CheckFence"](leases.CheckFenceRequest(lease_id=lease.lease_id))

    async def lock(self, name: str) -> AcquireLock:
        """A grant after a wait is usable only once it has been confirmed."""
        calls = await self.lease_calls()

        async def take() -> tuple[float, Callable[[], Awaitable[object]]]:
            request = leases.AcquireLeaseRequest(keys=KeySet(keys=[f"lock/{name}"]), request_id=new_request_id())
            stream: Any = calls["WaitForLease"](
                leases.WaitForLeaseRequest(acquire=request, timeout=to_duration(timedelta(hours=1)))
            )
            try:
                while not (update := await stream.read()).HasField("lease"):
                    pass
            except asyncio.CancelledError:
                stream.cancel()
                raise
            lease_id, granted_at = update.lease.lease_id, time.perf_counter()
            if update.lease.state == LEASE_STATE_PROVISIONAL:
                await calls["ConfirmLease"](leases.ConfirmLeaseRequest(lease_id=lease_id, request_id=new_request_id()))
            return granted_at, partial(
                calls["ReleaseLease"], leases.ReleaseLeaseRequest(lease_id=lease_id, request_id=new_request_id())
            )

        return take
