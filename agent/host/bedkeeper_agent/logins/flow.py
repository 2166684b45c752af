"""Carries bytes from one SSH channel to another, and makes a fast sender wait for a slow reader."""

from collections.abc import Callable
from typing import Any

import asyncssh

# What a sender may have on its way. A stalled channel keeps about twice this in memory.
WINDOW = 4 * 2**20
PACKET_SIZE = 128 * 2**10

Channel = asyncssh.SSHClientChannel[bytes] | asyncssh.SSHServerChannel[bytes] | asyncssh.SSHTCPChannel[bytes]


class Outlet:
    """The socket of a connection, and the pipes that write to it.

    asyncssh heeds only the peer's window, which may be gigabytes, and ignores asyncio's word that the socket is full.
    """

    def __init__(self) -> None:
        self.is_full = False
        self.pipes: set[Pipe] = set()

    def watch(self, connection: Any) -> None:
        connection.pause_writing, connection.resume_writing = self._filled, self._emptied

    def _filled(self) -> None:
        self.is_full = True

    def _emptied(self) -> None:
        self.is_full = False
        # Each gets its turn even if the first fills the socket again, or a copy would starve a terminal.
        for pipe in list(self.pipes):
            pipe.resume()


class Pipe:
    """One direction of a relayed channel. It keeps what comes before `connect`, in order."""

    def __init__(self, outlet: Outlet, may_write: Callable[[], bool]) -> None:
        self.source: Channel | None = None
        self._sink: Channel | None = None
        self._outlet, self._may_write = outlet, may_write
        self._early: list[Callable[[Any], None]] = []
        self._is_sink_full = self._is_emptying = False

    def connect(self, sink: Channel) -> None:
        self._sink = sink
        self._outlet.pipes.add(self)
        early, self._early = self._early, []
        for action in early:
            self.send(action)
        self.resume()

    def disconnect(self) -> None:
        self._outlet.pipes.discard(self)

    def send(self, action: Callable[[Any], None]) -> None:
        """Have `action` write to the sink, now or as soon as there is one."""
        if self._sink is None:
            self._early.append(action)
        elif self._may_write():
            action(self._sink)

    def write(self, data: bytes, datatype: int | None) -> None:
        self.send(lambda sink: None if sink.is_closing() else sink.write(data, datatype))
        self._pause_if_blocked()

    @property
    def backlog(self) -> int:
        return len(self._early)

    def sink_filled(self) -> None:
        self._is_sink_full = True

    def sink_emptied(self) -> None:
        self._is_sink_full = False
        if not self._outlet.is_full:
            self.resume()

    def resume(self) -> None:
        if self._sink is not None and not self._is_sink_full:
            self.empty_source()
            self._pause_if_blocked()

    def empty_source(self) -> None:
        """All of it at once: asyncssh opens the sender's whole window at the first byte that it hands over, so what
        it holds would grow by a window with each pause."""
        if self.source is not None and not self._is_emptying:
            self._is_emptying = True
            try:
                self.source.resume_reading()
            finally:
                self._is_emptying = False

    def _pause_if_blocked(self) -> None:
        is_blocked = self._sink is None or self._is_sink_full or self._outlet.is_full
        if is_blocked and self.source is not None and not self._is_emptying:
            self.source.pause_reading()
