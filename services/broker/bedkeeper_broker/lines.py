"""Connections that carry lines of text: PyVISA's and pyserial's. They block, and fail with OSError."""

import select
import socket
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import pyvisa
import serial
from pyvisa.constants import InterfaceType, StatusCode
from pyvisa.resources import MessageBasedResource, SerialInstrument

from bedkeeper.api.inventory.v1.instrument_pb2 import Resource

LONGEST_REPLY = 1024 * 1024
_OPEN_TIMEOUT_S = _WRITE_TIMEOUT_S = 5


class Line(Protocol):
    def write(self, content: bytes) -> None: ...

    def read(self, timeout_s: float) -> bytes:
        """Up to the end of a reply. Raises TimeoutError."""

    def drain(self) -> None:
        """Discards what has arrived unasked, and raises if the other end is gone."""

    def clear(self) -> bool:
        """Has the device drop any reply that it owes. False if this kind of connection cannot."""

    def close(self) -> None: ...


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except pyvisa.VisaIOError as error:
        raise (TimeoutError if error.error_code == StatusCode.error_timeout else OSError)(error.description) from error
    except Exception as error:  # PyVISA's back ends raise plain exceptions, and termios its own.
        raise OSError(str(error)) from error


class SerialLine:
    def __init__(self, resource: Resource) -> None:
        self._end = resource.termination.encode()
        with _as_os_errors():
            self._port = serial.serial_for_url(
                resource.serial, baudrate=resource.speed or 9600, write_timeout=_WRITE_TIMEOUT_S, exclusive=True
            )

    def write(self, content: bytes) -> None:
        with _as_os_errors():
            self._port.write(content + self._end)

    def read(self, timeout_s: float) -> bytes:
        with _as_os_errors():
            if self._port.timeout != timeout_s:
                self._port.timeout = timeout_s
            reply = self._port.read_until(self._end[-1:], LONGEST_REPLY)
        if not reply.endswith(self._end[-1:]):
            raise TimeoutError
        return reply

    def drain(self) -> None:
        with _as_os_errors():
            self._port.reset_input_buffer()

    def clear(self) -> bool:
        return False

    def close(self) -> None:
        with suppress(OSError, termios.error):
            self._port.close()


class VisaLine:
    def __init__(self, resource: Resource, library: str) -> None:
        self._end = resource.termination.encode()
        with _as_os_errors():
            opened = pyvisa.ResourceManager(library).open_resource(resource.visa, open_timeout=_OPEN_TIMEOUT_S * 1000)
        if not isinstance(opened, MessageBasedResource):
            opened.close()
            raise OSError("it takes no text commands")
        self._device = opened
        try:
            with _as_os_errors():
                opened.read_termination = resource.termination[-1]
                if isinstance(opened, SerialInstrument) and resource.speed:
                    opened.baud_rate = resource.speed
            self.drain()  # pyvisa-py reports a refused connection only at its first use.
        except OSError:
            self.close()
            raise

    def write(self, content: bytes) -> None:
        with _as_os_errors():
            self._device.timeout = _WRITE_TIMEOUT_S * 1000
            self._device.write_raw(content + self._end)

    def read(self, timeout_s: float) -> bytes:
        with _as_os_errors():
            self._device.timeout = max(timeout_s * 1000, 1)
            reply = self._device.read_bytes(LONGEST_REPLY, break_on_termchar=True)
        if len(reply) == LONGEST_REPLY:
            raise TimeoutError
        return reply

    def drain(self) -> None:
        # VISA cannot ask whether a socket's peer has gone, and a write to one that has still succeeds.
        session = getattr(self._device.visalib, "sessions", {}).get(self._device.session)
        if isinstance(wire := getattr(session, "interface", None), socket.socket):
            while select.select([wire], [], [], 0)[0]:
                if not wire.recv(LONGEST_REPLY):
                    raise ConnectionError("it has closed the connection")
        if self._is_stream():
            with _as_os_errors():
                self._device.flush(pyvisa.constants.BufferOperation.discard_read_buffer_no_io)

    def clear(self) -> bool:
        if self._is_stream():
            return False
        with _as_os_errors():
            self._device.clear()
        return True

    def close(self) -> None:
        with suppress(OSError), _as_os_errors():
            self._device.close()

    def _is_stream(self) -> bool:
        info = self._device.resource_info
        return info.resource_class == "SOCKET" or info.interface_type == InterfaceType.asrl
