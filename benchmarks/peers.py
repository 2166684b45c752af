"""Starts the peers, and does each one's cycles as its own clients would."""

import asyncio
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from bedkeeper_common.ports import LOOPBACK, Ports
from benchmarks.load import KEYS, AcquireLock, Cycle, connect, unary

_TOOLS = Path(__file__).parents[1] / ".tools"
_LABGRID = _TOOLS / "labgrid"
_LONG_TTL_S = 3600


def _address(stack: AsyncExitStack) -> str:
    return f"{LOOPBACK}:{stack.enter_context(Ports()).any()}"


def _start(stack: AsyncExitStack, *command: object, env: Mapping[str, str] | None = None) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bedkeeper-bench-")))
    log = stack.enter_context((folder / "log").open("w"))
    process = subprocess.Popen(
        list(map(str, command)), cwd=folder, env={**os.environ, **(env or {})}, stdout=log, stderr=log
    )
    stack.enter_context(process)
    stack.callback(process.kill)


class Floor:
    def __init__(self, stack: AsyncExitStack, database_url: str) -> None:
        self._stack, self._address = stack, _address(stack)
        _start(
            stack,
            sys.executable,
            Path(__file__).with_name("floor.py"),
            self._address,
            env={"DATABASE_URL": database_url},
        )

    async def cycle(self, *methods: str) -> Cycle:
        channel = await connect(self._stack, self._address)
        calls: list[Any] = [channel.unary_unary(f"/Floor/{name}") for name in methods]

        async def cycle(key: int) -> None:
            for call in calls:
                if not await call(b"key-%d" % key):
                    raise RuntimeError("The floor refused a call.")

        return cycle


class Labgrid:
    """Its coordinator, with a place for each key and no exporter."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack, self._address = stack, _address(stack)
        [messages] = _LABGRID.glob("lib/*/site-packages/labgrid/remote/generated/labgrid_coordinator_pb2.py")
        self._api = _messages_in(messages)
        _start(stack, _LABGRID / "bin/labgrid-coordinator", "--listen", self._address)

    async def add_places(self, count: int = KEYS) -> None:
        call = self._call = await self._session()
        for key in range(count):
            await call("AddPlace", name=f"place-{key}")
            await call("SetPlaceTags", placename=f"place-{key}", tags={"build": "r1"})

    def list_command(self) -> list[str]:
        return [str(_LABGRID / "bin/labgrid-client"), "--coordinator", self._address, "places"]

    async def by_name(self) -> Cycle:
        call = self._call

        async def cycle(key: int) -> None:
            await call("AcquirePlace", placename=f"place-{key}")
            await call("ReleasePlace", placename=f"place-{key}")

        return cycle

    async def by_description(self) -> Cycle:
        call = self._call

        async def cycle(_: int) -> None:
            reservation = (await call("CreateReservation", filters={"main": {"filter": {"build": "r1"}}})).reservation
            await call("AcquirePlace", placename=reservation.allocations["main"])
            await call("ReleasePlace", placename=reservation.allocations["main"])
            await call("CancelReservation", token=reservation.token)

        return cycle

    async def _session(self) -> Callable[..., Awaitable[Any]]:
        """All clients share one, which is the coordinator's best case: it sends each change to every session."""
        api, channel = self._api, await connect(self._stack, self._address)
        stream: Any = channel.stream_stream(
            "/labgrid.Coordinator/ClientStream", api.ClientInMessage.SerializeToString
        )()
        await stream.write(api.ClientInMessage(startup={"name": f"bench/{id(stream)}", "version": "1"}))
        await stream.write(api.ClientInMessage(sync={"id": 1}))
        await stream.read()

        async def drain_updates() -> None:
            while await stream.read() is not grpc.aio.EOF:
                pass

        self._stack.callback(asyncio.create_task(drain_updates()).cancel)
        method = cache(lambda name: unary(channel, f"/labgrid.Coordinator/{name}", getattr(api, f"{name}Response")))
        return lambda rpc, **fields: method(rpc)(getattr(api, f"{rpc}Request")(**fields))


@cache
def _messages_in(file: Path) -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(file)))


def etcd_messages() -> SimpleNamespace:
    proto = Path(__file__).with_name("etcd.proto")
    command = [str(Path(sys.executable).with_name("buf")), "build", "--config", '{"version": "v2"}', "--output", "-"]
    built = subprocess.run(command, cwd=proto.parent, stdout=subprocess.PIPE, check=True).stdout
    classes = message_factory.GetMessages(FileDescriptorSet.FromString(built).file)
    return SimpleNamespace(**{name.rpartition(".")[2]: each for name, each in classes.items()})


class Etcd:
    """One member, with its default settings, fsync among them."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack, self._address = stack, _address(stack)
        self._api: Any = etcd_messages()
        clients, peers = f"http://{self._address}", f"http://{_address(stack)}"
        _start(
            stack,
            shutil.which("etcd") or next(_TOOLS.glob("etcd/**/bin/etcd")),
            *(f"--{name}-client-urls={clients}" for name in ("listen", "advertise")),
            *(f"--{name}-peer-urls={peers}" for name in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peers}",
        )

    async def by_name(self) -> Cycle:
        api, channel = self._api, await connect(self._stack, self._address)
        grant = unary(channel, "/etcdserverpb.Lease/LeaseGrant", api.Granted)
        transact = unary(channel, "/etcdserverpb.KV/Txn", api.Transacted)
        revoke = unary(channel, "/etcdserverpb.Lease/LeaseRevoke")

        async def cycle(number: int) -> None:
            key, lease = b"key-%d" % number, (await grant(api.Grant(ttl=_LONG_TTL_S))).lease
            claim = api.Transaction(
                only_if=[{"target": 1, "key": key, "created_at": 0}], steps=[{"put": {"key": key, "lease": lease}}]
            )
            if not (await transact(claim)).succeeded:
                raise RuntimeError("etcd refused a key.")
            await revoke(api.Revoke(lease=lease))

        return cycle

    async def lock(self, name: str) -> AcquireLock:
        api, channel = self._api, await connect(self._stack, self._address)
        lease = (await unary(channel, "/etcdserverpb.Lease/LeaseGrant", api.Granted)(api.Grant(ttl=_LONG_TTL_S))).lease
        lock, unlock = unary(channel, "/v3lockpb.Lock/Lock", api.Locked), unary(channel, "/v3lockpb.Lock/Unlock")

        async def take() -> tuple[float, Callable[[], Awaitable[object]]]:
            locked = await lock(api.Lock(name=name.encode(), lease=lease))
            return time.perf_counter(), partial(unlock, api.Unlock(key=locked.key))

        return take
