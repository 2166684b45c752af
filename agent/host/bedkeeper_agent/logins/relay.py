"""The two ends of a relayed channel: asyncssh calls one for what the holder does, and one for what the device does."""

from collections.abc import Callable
from typing import Any

import asyncssh

from bedkeeper_agent.logins.flow import Pipe

# What OpenSSH's client exits with for a failure that is not the command's.
FAILED = 255
_MOST_EARLY_REQUESTS = 100


def fail(channel: asyncssh.SSHServerChannel[bytes], reason: str) -> None:
    """End a holder's session, and say why."""
    if not channel.is_closing():
        if channel.get_terminal_type() is None:
            channel.write_stderr(f"bedkeeper: {reason}\n".encode())
        else:
            channel.write(f"\r\nbedkeeper: {reason}\r\n".encode())
        channel.exit(FAILED)


def has_exited(channel: asyncssh.SSHClientChannel[bytes]) -> bool:
    """Its channel may stay open, for what the command has left in the background."""
    return channel.get_exit_status() is not None


class _End:
    def __init__(self, outgoing: Pipe, incoming: Pipe) -> None:
        self.outgoing, self.incoming = outgoing, incoming
        self.channel: Any = None
        self.on_closed: Callable[[], None] = lambda: None

    def connection_made(self, chan: Any) -> None:
        self.channel = chan

    def session_started(self) -> None:
        self.outgoing.source = self.channel
        self.incoming.connect(self.channel)

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self.outgoing.write(data, datatype)

    def eof_received(self) -> bool:
        self.outgoing.send(lambda sink: sink.write_eof())
        return True

    def pause_writing(self) -> None:
        self.incoming.sink_filled()

    def resume_writing(self) -> None:
        self.incoming.sink_emptied()

    def connection_lost(self, exc: Exception | None) -> None:
        # Some devices hang up as soon as they have answered, and asyncssh would drop what a slow reader has not taken.
        self.outgoing.empty_source()
        self.incoming.disconnect()
        self.on_closed()
        self._pass_on_close(exc)

    def _pass_on_close(self, exc: Exception | None) -> None:
        self.outgoing.send(lambda sink: sink.close())


class TcpEnd(_End, asyncssh.SSHTCPSession[bytes]):
    """Either end of a forwarded connection."""


class HolderEnd(_End, asyncssh.SSHServerSession[bytes]):
    def __init__(self, outgoing: Pipe, incoming: Pipe, on_started: Callable[["HolderEnd"], None]) -> None:
        super().__init__(outgoing, incoming)
        self._on_started = on_started

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return True

    def session_started(self) -> None:
        super().session_started()
        self._on_started(self)

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._request(lambda sink: sink.change_terminal_size(width, height, pixwidth, pixheight))

    def signal_received(self, signal: str) -> None:
        self._request(lambda sink: sink.send_signal(signal))

    def break_received(self, msec: int) -> bool:
        self._request(lambda sink: sink.send_break(msec))
        return True

    def _pass_on_close(self, exc: Exception | None) -> None:
        # A device leaves a command running when its channel closes, and no signal can reach it afterwards.
        self.outgoing.send(lambda sink: sink.close() if has_exited(sink) else _end_input(sink))

    def _request(self, action: Callable[[Any], None]) -> None:
        # No window limits requests.
        if self.outgoing.backlog < _MOST_EARLY_REQUESTS:
            self.outgoing.send(action)


def _end_input(channel: asyncssh.SSHClientChannel[bytes]) -> None:
    if not channel.is_closing():
        channel.write_eof()


class DeviceEnd(_End, asyncssh.SSHClientSession[bytes]):
    has_terminal = False

    def _pass_on_close(self, exc: Exception | None) -> None:
        status, signal = self.channel.get_exit_status(), self.channel.get_exit_signal()
        if self.outgoing.source is None:
            return  # The device refused the session, and whoever asked for it says so.
        if signal is not None:
            self.outgoing.send(lambda sink: sink.exit_with_signal(*signal))
        elif status is not None:
            self.outgoing.send(lambda sink: sink.exit(status))
        elif exc is not None:
            self.outgoing.send(lambda sink: fail(sink, "The connection to the device was lost."))
        else:
            super()._pass_on_close(exc)
