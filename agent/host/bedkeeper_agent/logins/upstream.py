"""The agent's own connection to a device, on behalf of one connection of the holder's."""

import asyncio
import socket
import struct
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import asyncssh

from bedkeeper.errors import DeviceUnavailable
from bedkeeper_agent.logins.flow import PACKET_SIZE, WINDOW
from bedkeeper_agent.logins.relay import DeviceEnd, HolderEnd, TcpEnd

_TIME_TO_STOP = timedelta(milliseconds=250)
_TIME_TO_CONFIRM = timedelta(seconds=2)
_TIME_TO_DELIVER = timedelta(seconds=1)
_DISCARD_UNSENT = struct.pack("ii", 1, 0)

_End = TypeVar("_End", DeviceEnd, TcpEnd)


class Upstream:
    def __init__(self, connection: asyncssh.SSHClientConnection, require_allowed: Callable[[], None]) -> None:
        self.connection = connection
        self._require_allowed = require_allowed
        self._socket = connection.get_extra_info("socket")
        self._ends: set[DeviceEnd | TcpEnd] = set()

    async def open_session(self, holder: HolderEnd) -> DeviceEnd:
        asked: asyncssh.SSHServerChannel[bytes] = holder.channel
        end = DeviceEnd(holder.incoming, holder.outgoing)
        end.has_terminal = asked.get_terminal_type() is not None
        self._require_allowed()
        try:
            await self.connection.create_session(
                lambda: self._admit(end),
                # With an empty command asyncssh would start a shell, and feed it the holder's input.
                " " if asked.get_command() == "" else asked.get_command(),
                subsystem=asked.get_subsystem(),
                env=[*asked.get_environment_bytes().items()],
                request_pty="force" if end.has_terminal else False,
                term_type=asked.get_terminal_type(),
                term_size=asked.get_terminal_size(),
                term_modes=asked.get_terminal_modes(),
                encoding=None,
                window=WINDOW,
                max_pktsize=PACKET_SIZE,
            )
        except asyncssh.Error as error:
            raise DeviceUnavailable(f"The device did not open the session: {error.reason}.") from error
        return end

    async def stop(self, end: DeviceEnd) -> None:
        """For a command whose holder has closed its channel. It may first finish with the input that it was sent."""
        while end in self._ends and end.channel.get_write_buffer_size():
            await _wait_for([end], _TIME_TO_STOP)
        await _wait_for([end], _TIME_TO_DELIVER)
        await _stop([end])

    async def open_tcp(self, holder: TcpEnd, hosts: Sequence[str], port: int) -> None:
        """To the first of the hosts that answers. Raises the last one's ChannelOpenError."""
        for host in hosts:
            self._require_allowed()
            try:
                await self.connection.create_connection(
                    lambda: self._admit(TcpEnd(holder.incoming, holder.outgoing)),
                    host,
                    port,
                    window=WINDOW,
                    max_pktsize=PACKET_SIZE,
                )
                return
            except asyncssh.ChannelOpenError:
                if host == hosts[-1]:
                    raise

    async def deliver(self) -> None:
        """After a hang-up, give the holder's last bytes a moment to arrive."""
        await _wait_for(self._ends, _TIME_TO_DELIVER)

    async def close(self) -> None:
        """Stop the commands that still have a channel, and drop every byte that has not been sent.

        A device closes a channel once it has dealt with all that came before, so that is worth a short wait.
        """
        try:
            await _stop(self._ends)
        finally:
            if not self.connection.is_closed():
                # Or the kernel would deliver the rest later, to a device that has a new holder.
                with suppress(OSError):
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
                self.connection.close()
        await self.connection.wait_closed()

    def _admit(self, end: _End) -> _End:
        """Called once the device has opened the channel, and just before the command is sent."""
        self._require_allowed()
        self._ends.add(end)
        end.on_closed = lambda: self._ends.discard(end)
        return end


async def _stop(ends: Collection[DeviceEnd | TcpEnd]) -> None:
    for end in list(ends):
        # asyncssh would go on sending what it has buffered for as long as the channel is open.
        if isinstance(end, TcpEnd) or end.channel.get_write_buffer_size():
            _abort(end)
        else:
            end.channel.send_signal("HUP" if end.has_terminal else "TERM")
    await _wait_for(ends, _TIME_TO_STOP)
    for end in list(ends):
        _abort(end)
    await _wait_for(ends, _TIME_TO_CONFIRM)


async def _wait_for(ends: Collection[DeviceEnd | TcpEnd], limit: timedelta) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(limit.total_seconds()):
            for end in list(ends):
                await end.channel.wait_closed()


def _abort(end: Any) -> None:
    if isinstance(end, DeviceEnd):
        end.channel.kill()
    end.channel.abort()
