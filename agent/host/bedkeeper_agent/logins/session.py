"""One connection of a holder's, from its login to its end, inside the guard."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import uuid4

import asyncssh

from bedkeeper.api.agent.v1 import login_service_pb2 as api
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadNoticesRequest
from bedkeeper.errors import BedkeeperError, FencingStale, NotFound
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.guard import DeviceGuard, DeviceUse
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.logins.destinations import destinations, keys_usable_from
from bedkeeper_agent.logins.flow import PACKET_SIZE, WINDOW, Outlet, Pipe
from bedkeeper_agent.logins.issuing import PASSWORD, Account, devices_of
from bedkeeper_agent.logins.notices import show_notices
from bedkeeper_agent.logins.record import SessionRecord
from bedkeeper_agent.logins.relay import DeviceEnd, HolderEnd, TcpEnd, fail
from bedkeeper_agent.logins.upstream import Upstream
from bedkeeper_common import logs
from bedkeeper_gateway.devices.login import secrets_in
from bedkeeper_gateway.server.masking import MASK, Mask

Console = Callable[[AssignedDevice, DeviceUse, asyncssh.SSHReader[bytes], asyncssh.SSHWriter[bytes]], Awaitable[None]]

_MOST_FORWARDS = 256
_TIME_TO_HEAR = timedelta(milliseconds=500)
# For a slow reader to take the last output of a device that has hung up.
_TIME_TO_READ = timedelta(minutes=10)
# asyncssh would put ChaCha20 first, at which it is several times slower.
_FASTEST_FIRST = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com,aes128-ctr"
_DEVICE_HUNG_UP = "The device closed the connection."


@dataclass(frozen=True)
class Dependencies:
    hub: Hub
    guard: DeviceGuard
    record: SessionRecord
    devices: DeviceLogins
    console: Console | None


class LoginSession:
    def __init__(
        self, holder: asyncssh.SSHServerConnection, account: Account, device: AssignedDevice, using: Dependencies
    ) -> None:
        self.account, self.device = account, device
        self._holder, self._using, self._id = holder, using, uuid4().hex[:12]
        self._use: DeviceUse | None = None
        self._upstream: Upstream | None = None
        self._to_holder, self._to_device = Outlet(), Outlet()
        self._to_holder.watch(holder)
        self._is_ready, self._is_over, self._is_cut = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._reason, self._mask, self._has_left = "", Mask(()), False
        # All that may touch the device. They have ended before the guard is left.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._channels: set[asyncssh.SSHServerChannel[bytes]] = set()
        self._forwards: set[TcpEnd] = set()
        self._recorded_forwards: set[str] = set()
        # The ids of the commands that the guard has been told of.
        self._commands: dict[HolderEnd, str] = {}

    def cut(self, reason: str) -> None:
        """From now on, nothing passes in either direction."""
        if not self._is_cut.is_set():
            self._is_cut.set()
            self._end(reason)
            for channel in list(self._channels):
                fail(channel, reason)

    def hang_up(self) -> None:
        self._end("")

    async def run(self) -> None:
        try:
            await self._use_device()
        except BedkeeperError as error:
            self.cut(error.message)
        except Exception as error:  # noqa: BLE001 (one session's fault must not stop the agent)
            self._fault(error)
        with suppress(BedkeeperError):
            await self._record(api.SESSION_EVENT_KIND_DISCONNECTED, self._reason)
        # A client that is still sending would get a reset, and never read why.
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_HEAR.total_seconds()):
                await self._holder.wait_closed()
        if not self._is_cut.is_set():
            await _first(self._is_cut.wait(), self._channels_closed(), limit=_TIME_TO_READ)
        self._holder.disconnect(asyncssh.DISC_BY_APPLICATION, f"bedkeeper: {self._reason}")

    def session_requested(self) -> Any:
        channel = self._holder.create_server_channel()
        if self.account.is_console:
            return channel, self._attach_console
        return channel, HolderEnd(*self._pipes(), self._session_started)

    def connection_requested(self, host: str, port: int) -> Any:
        if self.account.is_console:
            raise _refusal("A console's login forwards nothing.")
        if len(self._forwards) >= _MOST_FORWARDS:
            raise _refusal(f"One login forwards at most {_MOST_FORWARDS} connections at once.")
        self._forwards.add(end := TcpEnd(*self._pipes()))
        end.on_closed = lambda: self._forwards.discard(end)
        channel = self._holder.create_tcp_channel(window=WINDOW, max_pktsize=PACKET_SIZE)
        return channel, self._answer_forward(end, self._start(self._forward(end, host, port)))

    async def _use_device(self) -> None:
        account = self.account
        await self._record(api.SESSION_EVENT_KIND_CONNECTED, self._holder.get_extra_info("peername", ("",))[0])
        guarded = self._using.guard.use(account.lease_id, account.user, account.token_id, *self.device.facts.keys)
        async with guarded as self._use, AsyncExitStack() as stack:
            account.require_no_transfer(self._use.lease)  # There may have been one while the client proved its key.
            stack.push_async_callback(self._leave_device)
            stack.callback(asyncio.create_task(self._cut_with(self._use)).cancel)
            self._start(self._connect())
            await self._is_over.wait()
            if self._upstream and not self._is_cut.is_set():
                await _first(self._is_cut.wait(), self._upstream.deliver())

    async def _cut_with(self, use: DeviceUse) -> None:
        await use.ended.wait()
        self.cut(use.reason)

    async def _connect(self) -> None:
        if self.account.is_console:
            self._is_ready.set()
            return
        try:
            # Only this device's: by what is masked in their own record, a holder could test guesses at any secret.
            self._mask = Mask(secrets_in(await asyncio.to_thread(self._using.devices.login, self.device)))
            self._require_allowed()
            ciphers = {} if self.device.ssh.old_algorithms else {"encryption_algs": _FASTEST_FIRST}
            connection = await self._using.devices.connect(self.device, **ciphers)
        except BedkeeperError as error:
            self.cut(error.message)
            return
        self._upstream = Upstream(connection, self._require_allowed)
        self._to_device.watch(connection)
        self._is_ready.set()
        await connection.wait_closed()
        self._end(_DEVICE_HUNG_UP)

    async def _leave_device(self) -> None:
        self._has_left = True
        self._end("The agent is stopping.")
        if self._upstream:
            await self._upstream.close()
        if self._tasks:
            await asyncio.wait(self._tasks)
        for end in list(self._commands):
            self._forget_command(end)

    def _end(self, reason: str) -> None:
        if not self._is_over.is_set():
            self._is_over.set()
            self._reason = reason
            for task in self._tasks:
                task.cancel()

    def _is_allowed(self) -> bool:
        if self._has_left:
            return False  # And no cut: the holder may still be reading what the device said last.
        try:
            self._require_allowed()
        except FencingStale as error:
            self.cut(error.message)
            return False
        return True

    def _require_allowed(self) -> None:
        if self._is_cut.is_set():
            raise FencingStale(self._reason)
        assert self._use
        self._use.require_allowed()

    def _pipes(self) -> tuple[Pipe, Pipe]:
        return Pipe(self._to_device, self._is_allowed), Pipe(self._to_holder, lambda: not self._is_cut.is_set())

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def finished(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fault(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finished)
        if self._is_over.is_set():
            task.cancel()
        return task

    def _fault(self, error: BaseException) -> None:
        logs.fault("login_failed", error, lease_id=self.account.lease_id)
        self.cut("The agent failed. Its log says where.")

    def _session_started(self, end: HolderEnd) -> None:
        self._channels.add(end.channel)
        end.on_closed = lambda: self._channels.discard(end.channel)
        self._show_notices(end.channel)
        task = self._start(self._open_session(end))
        task.add_done_callback(lambda _: fail(end.channel, self._reason) if task.cancelled() else None)

    def _show_notices(self, channel: asyncssh.SSHServerChannel[bytes]) -> None:
        if channel.get_terminal_type() is not None:
            account, key = self.account, self.device.facts.keys[0]
            request = ReadNoticesRequest(lease_id=account.lease_id, user=account.user, key=key)
            self._start(show_notices(channel, self._using.hub, request))

    async def _open_session(self, end: HolderEnd) -> None:
        await self._is_ready.wait()
        assert self._upstream
        assert self._use
        try:
            if (command := end.channel.get_command()) is not None:
                await self._record(api.SESSION_EVENT_KIND_COMMAND, command)
            elif subsystem := end.channel.get_subsystem():
                await self._record(api.SESSION_EVENT_KIND_SUBSYSTEM, subsystem)
            else:
                await self._record(api.SESSION_EVENT_KIND_SHELL)
            # When the agent dies, the device hangs up a terminal, and a subsystem ends with its input.
            if end.channel.get_terminal_type() is None and not end.channel.get_subsystem():
                self._commands[end] = uuid4().hex
                await self._using.guard.note_command(self._use, self._commands[end])
            self._start(self._stop_when_left(end, await self._upstream.open_session(end)))
        except BedkeeperError as error:
            self._forget_command(end)
            fail(end.channel, error.message)

    async def _stop_when_left(self, holder: HolderEnd, device: DeviceEnd) -> None:
        """If the whole connection goes first, `_leave_device` stops the command."""
        assert self._upstream
        await holder.channel.wait_closed()
        await self._upstream.stop(device)
        self._forget_command(holder)

    def _forget_command(self, end: HolderEnd) -> None:
        if command_id := self._commands.pop(end, None):
            self._using.guard.forget_command(command_id)

    async def _attach_console(
        self, keys: asyncssh.SSHReader[bytes], screen: asyncssh.SSHWriter[bytes], _: object
    ) -> None:
        channel: Any = screen.channel

        async def attach() -> None:
            await self._is_ready.wait()
            assert self._use
            try:
                if self._using.console is None:
                    raise NotFound("This agent serves no consoles.")
                await self._record(api.SESSION_EVENT_KIND_CONSOLE)
                await self._using.console(self.device, self._use, keys, screen)
            except BedkeeperError as error:
                fail(channel, error.message)
            except (ConnectionError, asyncssh.Error):
                channel.close()  # The holder has gone.
            channel.exit(0)

        self._channels.add(channel)
        self._show_notices(channel)
        task = self._start(attach())
        task.add_done_callback(lambda _: fail(channel, self._reason))
        await channel.wait_closed()
        self._channels.discard(channel)
        if not task.cancelling():
            task.cancel()

    async def _forward(self, end: TcpEnd, host: str, port: int) -> asyncssh.ChannelOpenError | None:
        await self._is_ready.wait()
        assert self._upstream
        assert self._use
        bed = devices_of(self._using.hub.assignment, self.account.bed)
        held = keys_usable_from(self._using.hub.assignment, self.account.bed, self._use.lease.keys)
        hosts = destinations(host, self.device, bed, held) if 0 < port < 2**16 else []
        try:
            if (wanted := f"{host[:255]} port {port}") not in self._recorded_forwards:
                kind = api.SESSION_EVENT_KIND_FORWARD if hosts else api.SESSION_EVENT_KIND_FORWARD_REFUSED
                await self._record(kind, wanted)
                if len(self._recorded_forwards) < _MOST_FORWARDS:
                    self._recorded_forwards.add(wanted)
            if not hosts:
                return _refusal(f"{wanted} is not on a device or an address of your lease.")
            await self._upstream.open_tcp(end, hosts, port)
        except BedkeeperError as error:
            return _refusal(error.message)
        except asyncssh.ChannelOpenError as error:
            message = f"bedkeeper: {self.device.facts.name} did not connect to {wanted}: {error.reason}"
            return asyncssh.ChannelOpenError(error.code, message)
        return None

    async def _answer_forward(self, end: TcpEnd, opening: asyncio.Task[Any]) -> TcpEnd:
        await asyncio.wait([opening])
        if refusal := _refusal(self._reason) if opening.cancelled() or opening.exception() else opening.result():
            self._forwards.discard(end)
            raise refusal
        return end

    async def _channels_closed(self) -> None:
        for channel in [*self._channels, *(end.channel for end in self._forwards if end.channel)]:
            await channel.wait_closed()

    async def _record(self, kind: api.SessionEventKind.ValueType, detail: str = "") -> None:
        account = self.account
        event = api.SessionEvent(kind=kind, user=account.user, lease_id=account.lease_id, task_id=account.task_id)
        event.bed, event.device, event.connection_id = account.bed, self.device.facts.name, self._id
        event.acted_by = self._using.guard.acted_by(account.token_id, account.user)
        event.detail = self._mask.apply(PASSWORD.sub(MASK, detail))
        await self._using.record.add(event)


def _refusal(reason: str) -> asyncssh.ChannelOpenError:
    return asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, f"bedkeeper: {reason}")


async def _first(*waits: Coroutine[Any, Any, Any], limit: timedelta | None = None) -> None:
    tasks = [asyncio.create_task(each) for each in waits]
    try:
        await asyncio.wait(tasks, timeout=limit.total_seconds() if limit else None, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
