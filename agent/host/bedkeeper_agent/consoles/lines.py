"""An open serial port, or a connection to a console server. Neither buffers anything here, and both raise OSError."""

import asyncio
import fcntl
import os
import select
import socket
import stat
import struct
import termios
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import serial

from bedkeeper.api.inventory.v1.assignment_pb2 import ConsolePort
from bedkeeper_agent.consoles import telnet

_CONNECT_TIMEOUT = timedelta(seconds=10)
_FULL_PAUSE = timedelta(milliseconds=20)
# Input that is sent before then may be padded wrongly, or go out at the wrong speed.
_TIME_TO_NEGOTIATE = timedelta(milliseconds=300)
_BREAK_LENGTH = timedelta(milliseconds=250)
# A console server that lost power sends no reset. These find that out in about 25 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_USER_TIMEOUT: 25_000}
# From the kernel's devices.txt. Major 4 has the host's virtual consoles before its serial ports, and major 5 has
# /dev/tty, /dev/console and /dev/ptmx.
_PSEUDO_TERMINALS, _FIRST_SERIAL_PORT, _OWN_TERMINALS = range(136, 144), (4, 64), 5


class ClosedByAgent(ConnectionError):
    """The other end did not close it."""


class Line(ABC):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_open = True

    async def read(self) -> bytes:
        """It may be empty."""
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._descriptor, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(self._descriptor)
        self._require_open()
        try:
            if not (received := os.read(self._descriptor, 65536)):
                raise ConnectionError("the other end closed it")
        except BlockingIOError:
            return b""
        return received

    async def write(self, data: bytes, require_allowed: Callable[[], None]) -> None:
        while data:
            require_allowed()
            self._require_open()
            with suppress(BlockingIOError):
                data = data[os.write(self._descriptor, data) :]
            if data:
                await asyncio.sleep(_FULL_PAUSE.total_seconds())

    def has_unread(self) -> bool:
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        return bool(waiting.poll(0))

    def drop_unsent(self) -> bool:
        """Takes back what the kernel has not sent yet. Gives whether there may have been any."""
        with suppress(OSError, termios.error):
            self._require_open()
            if not any(fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))):
                return False
            self._drop_queue()
        return True

    def close(self) -> None:
        self._is_open = False

    @abstractmethod
    async def send_break(self, require_allowed: Callable[[], None]) -> None: ...

    @abstractmethod
    def _drop_queue(self) -> None: ...

    def _require_open(self) -> None:
        # The descriptor's number may be another file's by now.
        if not self._is_open:
            raise ClosedByAgent("the agent closed it")


class _SerialLine(Line):
    def __init__(self, port: ConsolePort) -> None:
        _require_serial_port(Path(port.url))
        try:
            self._port = serial.Serial(port.url, port.baud, exclusive=True)
        except (ValueError, termios.error) as error:
            raise OSError(f"it cannot be set to {port.baud} baud") from error
        super().__init__(self._port.fileno())

    async def send_break(self, require_allowed: Callable[[], None]) -> None:
        require_allowed()
        self._port.break_condition = True
        try:
            await asyncio.sleep(_BREAK_LENGTH.total_seconds())
        finally:
            self._port.break_condition = False

    def close(self) -> None:
        self.drop_unsent()  # Or closing would wait for it.
        super().close()
        self._port.close()

    def _drop_queue(self) -> None:
        self._port.reset_output_buffer()


class _TcpLine(Line):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection.fileno())
        self._connection = connection

    async def send_break(self, require_allowed: Callable[[], None]) -> None:
        """Plain TCP has none."""

    def close(self) -> None:
        super().close()
        self._connection.close()

    def _drop_queue(self) -> None:
        # This wakes the reader, which closes the connection and makes a new one.
        self._connection.shutdown(socket.SHUT_RD)
        self._is_open = False


class _TelnetLine(_TcpLine):
    def __init__(self, connection: socket.socket, baud: int | None) -> None:
        super().__init__(connection)
        self._telnet = telnet.Telnet(baud)
        self._agreed_by = time.monotonic() + _TIME_TO_NEGOTIATE.total_seconds()
        connection.sendall(self._telnet.greeting())

    async def read(self) -> bytes:
        output, answer = self._telnet.decode(await super().read())
        await super().write(answer, lambda: None)
        return output

    async def write(self, data: bytes, require_allowed: Callable[[], None]) -> None:
        await asyncio.sleep(max(0, self._agreed_by - time.monotonic()))
        await super().write(self._telnet.encode(data), require_allowed)

    async def send_break(self, require_allowed: Callable[[], None]) -> None:
        await super().write(telnet.BREAK, require_allowed)


async def open_line(port: ConsolePort) -> Line:
    url = urlsplit(port.url)
    if not url.scheme:
        return _SerialLine(port)
    assert url.hostname
    assert url.port
    connection = await _connect(url.hostname, url.port)
    if url.scheme == "socket":
        return _TcpLine(connection)
    return _TelnetLine(connection, port.baud if url.scheme == "rfc2217" else None)


async def _connect(host: str, port: int) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), OSError("it has no address")
    for family, kind, _, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        connection = socket.socket(family, kind)
        try:
            connection.setblocking(False)
            # Closing resets the connection, so the kernel does not go on sending, even after `kill -9`.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (_KEEPALIVE | {socket.TCP_NODELAY: 1}).items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            await asyncio.wait_for(loop.sock_connect(connection, address), _CONNECT_TIMEOUT.total_seconds())
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return connection
    raise failure


def _require_serial_port(path: Path) -> None:
    """Before it is opened, since merely opening some devices, such as a watchdog, starts something."""
    found = path.stat()
    major, minor = os.major(found.st_rdev), os.minor(found.st_rdev)
    is_terminal = major in _PSEUDO_TERMINALS or Path(f"/sys/dev/char/{major}:{minor}/subsystem").resolve().name == "tty"
    is_the_hosts = (major, minor) < _FIRST_SERIAL_PORT or major == _OWN_TERMINALS
    if not stat.S_ISCHR(found.st_mode) or not is_terminal or is_the_hosts:
        raise OSError("it is not a serial port")
