"""Keeps a console for each device of the manifest, and joins a holder's SSH session to one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import asyncssh

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper.contract.consoles import linger_in
from bedkeeper.errors import DeviceUnavailable
from bedkeeper_agent.consoles.console import Console
from bedkeeper_agent.consoles.transcript import Transcript
from bedkeeper_agent.guard import DeviceGuard, DeviceUse
from bedkeeper_agent.hub import Hub
from bedkeeper_common.tasks import background, cancel_and_wait

_KEYS_PER_READ = 1024


@dataclass
class _Served:
    console: Console
    keys: list[str]
    connection: AsyncExitStack


class Consoles:
    def __init__(self, hub: Hub, guard: DeviceGuard, folder: Path) -> None:
        self._hub, self._guard, self._folder = hub, guard, folder
        # By the device's path and the console's URL.
        self._served: dict[tuple[str, str], _Served] = {}
        self._updating = asyncio.Lock()

    async def attach(
        self, device: AssignedDevice, use: DeviceUse, keys: asyncssh.SSHReader[bytes], screen: asyncssh.SSHWriter[bytes]
    ) -> None:
        """It ends a little after the holder's input has, or when it is cancelled."""
        channel: Any = screen.channel
        linger = linger_in(channel.get_command())
        await self._update()
        if not (served := self._served.get((device.path, device.console.url))):
            raise DeviceUnavailable(f"The manifest has changed the console of {device.facts.name}. Attach again.")
        async with served.console.attached(use) as transcript:
            end: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            typing = asyncio.create_task(_type(keys, served.console, use, linger))
            typing.add_done_callback(lambda _: end.set_result(transcript.length))
            try:
                await _show(transcript, end, screen)
                await typing
            finally:
                await cancel_and_wait(typing)
        if served.console.trouble:
            raise DeviceUnavailable("The console is not connected, so output may be missing.")

    async def follow_manifest(self) -> None:
        try:
            async for _ in self._hub.watch_assignment():
                await self._update()
        finally:
            for each in self._served.values():
                await each.connection.aclose()

    async def follow_leases(self) -> None:
        async for _ in self._guard.watch_leases():
            self._set_holders()

    async def _update(self) -> None:
        async with self._updating:
            assignment = self._hub.assignment
            devices = [*(each for bed in assignment.beds for each in bed.devices), *assignment.shared]
            wanted = {(each.path, each.console.url): each for each in devices if each.HasField("console")}
            # Closed first, since a port may have gone to another device.
            for name, each in list(self._served.items()):
                if name not in wanted:
                    await self._served.pop(name).connection.aclose()
                elif wanted[name].console != each.console.port:
                    await each.connection.aclose()
                    each.console.port = wanted[name].console
                    await each.connection.enter_async_context(background(each.console.stay_connected()))
            for name, device in wanted.items():
                if name not in self._served:
                    self._served[name] = each = _Served(Console(device.console, self._folder), [], AsyncExitStack())
                    await each.connection.enter_async_context(background(each.console.stay_connected()))
                self._served[name].keys = list(device.facts.keys)
            self._set_holders()

    def _set_holders(self) -> None:
        """A console whose device's channels are in different hands is nobody's."""
        for each in self._served.values():
            leases = [self._guard.lease_on(key) for key in each.keys]
            is_one = len({lease.lease_id if lease else "" for lease in leases}) == 1
            each.console.set_holder(leases[0] if is_one else None)


@asynccontextmanager
async def running_consoles(hub: Hub, guard: DeviceGuard, state: Path) -> AsyncIterator[Consoles]:
    (folder := state / "consoles").mkdir(0o700, exist_ok=True)
    consoles = Consoles(hub, guard, folder)
    async with background(consoles.follow_manifest()), background(consoles.follow_leases()):
        yield consoles


async def _type(keys: asyncssh.SSHReader[bytes], console: Console, use: DeviceUse, linger: timedelta) -> None:
    while True:
        try:
            if not (typed := await keys.read(_KEYS_PER_READ)):
                break
            await console.type(typed, use)
        except asyncssh.BreakReceived:
            await console.send_break(use)
        except (asyncssh.TerminalSizeChanged, asyncssh.SignalReceived):
            pass  # A serial line carries neither.
    await asyncio.sleep(linger.total_seconds())


async def _show(transcript: Transcript, end: asyncio.Future[int], screen: asyncssh.SSHWriter[bytes]) -> None:
    """With no terminal, standard output holds the device's bytes and nothing else."""
    channel: Any = screen.channel
    async with aclosing(transcript.follow(end)) as parts:
        async for part in parts:
            if isinstance(part, bytes):
                screen.write(part)
            elif channel.get_terminal_type() is None:
                channel.write_stderr(f"bedkeeper: {part}\n".encode())
            else:
                screen.write(f"\r\nbedkeeper: {part}\r\n".encode())
            await screen.drain()
