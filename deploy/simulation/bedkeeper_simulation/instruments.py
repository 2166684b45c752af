"""Simulated SCPI instruments, on a loopback socket or a pseudo-terminal."""

import os
import pty
import select
import socket
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bedkeeper.transport.background import in_background
from bedkeeper_common.ports import LOOPBACK

_POLL_INTERVAL_S = 0.05


@dataclass
class Scpi:
    """`NAME VALUE` sets a value and `NAME?` reads it. It answers in order, and a bad query not at all."""

    model: str
    values: dict[str, str]
    received: bytearray = field(default_factory=bytearray)
    connections: int = 0
    # Called before each command is obeyed.
    hear: Callable[[str], object] = lambda _: None

    def respond(self, command: str) -> str | None:
        self.hear(command)
        name, _, value = command.strip().partition(" ")
        if not name.endswith("?"):
            self.values[name.upper()] = value
            return None
        fixed = {"*IDN": f"Bedkeeper,{self.model},0,1.0", "*OPC": "1"}
        return (self.values | fixed).get(name.upper().removesuffix("?"))

    def converse(self, descriptor: int, stop: threading.Event) -> None:
        pending = b""
        with suppress(OSError):
            while _is_readable(descriptor, stop) and (chunk := os.read(descriptor, 4096)):
                self.received += chunk
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    if (reply := self.respond(line.decode(errors="replace"))) is not None:
                        os.write(descriptor, f"{reply}\n".encode())


@contextmanager
def on_socket(instrument: Scpi, port: int) -> Iterator[str]:
    """Gives its VISA resource. It serves one connection at a time."""

    def serve(stop: threading.Event) -> None:
        while _is_readable(listener.fileno(), stop):
            with listener.accept()[0] as connection:
                instrument.connections += 1
                instrument.converse(connection.fileno(), stop)

    with socket.create_server((LOOPBACK, port)) as listener, in_background(serve):
        yield f"TCPIP::{LOOPBACK}::{listener.getsockname()[1]}::SOCKET"


@contextmanager
def on_terminal(instrument: Scpi, link: Path) -> Iterator[str]:
    """Gives its serial port, which is `link` for as long as it is plugged in."""
    ours, theirs = pty.openpty()
    try:
        tty.setraw(theirs)
        link.unlink(missing_ok=True)
        link.symlink_to(os.ttyname(theirs))
        with in_background(lambda stop: instrument.converse(ours, stop)):
            yield str(link)
    finally:
        link.unlink(missing_ok=True)
        os.close(ours)
        os.close(theirs)


def _is_readable(descriptor: int, stop: threading.Event) -> bool:
    watch = select.poll()
    watch.register(descriptor, select.POLLIN)
    while not stop.is_set():
        if watch.poll(_POLL_INTERVAL_S * 1000):
            return True
    return False
