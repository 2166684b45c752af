"""Connections that carry bytes: PyVISA's and pyserial's. They block, and fail with OSError."""

import select
import socket
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import pyvisa
import serial
from pyvisa.constants import BufferOperation, ControlFlow, InterfaceType, Parity, StatusCode, StopBits
from pyvisa.resources import MessageBasedResource, SerialInstrument

from bedkeeper.api.inventory.v1 import instrument_pb2 as api
from bedkeeper.api.inventory.v1.instrument_pb2 import Resource

_OPEN_TIMEOUT_S = _WRITE_TIMEOUT_S = 5
# pyserial sets the whole port up again when its timeout changes, so it has one short timeout.
_SERIAL_POLL_S = 0.02
_CHUNK = 20 * 1024
_PARITIES = {api.PARITY_ODD: (serial.PARITY_ODD, Parity.odd), api.PARITY_EVEN: (serial.PARITY_EVEN, Parity.even)}
_VISA_FLOW = {api.FLOW_CONTROL_XON_XOFF: ControlFlow.xon_xoff, api.FLOW_CONTROL_RTS_CTS: ControlFlow.rts_cts}


class Transport(Protocol):
    # A serial port or a socket, where nothing but the bytes shows the end of a message.
    is_stream: bool

    def write(self, content: bytes) -> None: ...

    def receive(self, timeout_s: float, *, is_binary: bool) -> tuple[bytes, bool]:
        """Some bytes, and whether the device is known to have ended its message with them. Raises TimeoutError."""

    def drain(self) -> bool:
        """Discards what has arrived unasked, and says whether there was any. Raises if the other end is gone."""

    def clear(self) -> bool:
        """Has the device drop any pending reply. False if this kind of connection cannot."""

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


class SerialTransport:
    is_stream = True

    def __init__(self, resource: Resource) -> None:
        with _as_os_errors():
            self._port = serial.serial_for_url(
                resource.serial,
                baudrate=resource.speed or 9600,
                bytesize=resource.data_bits or serial.EIGHTBITS,
                parity=_PARITIES[resource.parity][0] if resource.parity else serial.PARITY_NONE,
                stopbits=resource.stop_bits or serial.STOPBITS_ONE,
                xonxoff=resource.flow_control == api.FLOW_CONTROL_XON_XOFF,
                rtscts=resource.flow_control == api.FLOW_CONTROL_RTS_CTS,
                timeout=_SERIAL_POLL_S,
                # pyserial's RFC 2217 client refuses to open with one.
                write_timeout=None if resource.serial.lower().startswith("rfc2217:") else _WRITE_TIMEOUT_S,
                exclusive=True,
            )

    def write(self, content: bytes) -> None:
        with _as_os_errors():
            self._port.write(content)

    def receive(self, timeout_s: float, *, is_binary: bool) -> tuple[bytes, bool]:
        deadline = time.monotonic() + timeout_s
        with _as_os_errors():
            while not (chunk := self._port.read(_CHUNK if is_binary else self._port.in_waiting or 1)):
                if time.monotonic() >= deadline:
                    raise TimeoutError
        return chunk, False

    def drain(self) -> bool:
        with _as_os_errors():
            # Unlike reset_input_buffer, a read raises when a socket's peer has gone.
            if has_any := bool(self._port.in_waiting and self._port.read(1)):
                self._port.reset_input_buffer()
        return has_any

    def clear(self) -> bool:
        return False

    def close(self) -> None:
        with suppress(OSError, termios.error):
            self._port.close()


class VisaTransport:
    def __init__(self, resource: Resource, library: str) -> None:
        self._end = resource.termination[-1:]
        with _as_os_errors():
            opened = pyvisa.ResourceManager(library).open_resource(resource.visa, open_timeout=_OPEN_TIMEOUT_S * 1000)
        if not isinstance(opened, MessageBasedResource):
            opened.close()
            raise OSError("it takes no text commands")
        self._device = opened
        try:
            with _as_os_errors():
                info = opened.resource_info
                self.is_stream = info.resource_class == "SOCKET" or info.interface_type == InterfaceType.asrl
                opened.read_termination = self._end
                if isinstance(opened, SerialInstrument):
                    _set_up(opened, resource)
            self.drain()  # pyvisa-py reports a refused connection only at its first use.
        except OSError:
            self.close()
            raise

    def write(self, content: bytes) -> None:
        with _as_os_errors():
            self._device.timeout = _WRITE_TIMEOUT_S * 1000
            self._device.write_raw(content)

    def receive(self, timeout_s: float, *, is_binary: bool) -> tuple[bytes, bool]:
        device, stop_at = self._device, "" if is_binary and not self.is_stream else self._end
        # A read that times out loses what it has got, so with no terminator to stop at it takes a byte at a time.
        count = 1 if self.is_stream and not stop_at else _CHUNK
        with _as_os_errors(), device.ignore_warning(StatusCode.success_max_count_read):
            device.timeout = max(timeout_s * 1000, 1)
            device.read_termination = stop_at
            chunk, _ = device.visalib.read(device.session, count)
        # pyvisa-py gives one status for a message's end, for a terminator and, over USB, for a full buffer.
        is_cut = self.is_stream or len(chunk) >= count or bool(stop_at and chunk.endswith(stop_at.encode()))
        return bytes(chunk), not is_cut

    def drain(self) -> bool:
        if isinstance(self._device, SerialInstrument):
            with _as_os_errors():
                has_any = bool(self._device.bytes_in_buffer)
                # pyvisa-py heeds only the first, and in other libraries only the second reaches the port.
                self._device.flush(BufferOperation.discard_read_buffer)
                self._device.flush(BufferOperation.discard_receive_buffer)
            return has_any
        if not self.is_stream:
            return False
        has_any = False
        with suppress(TimeoutError), _as_os_errors():
            self._device.timeout = 0
            has_any = bool(self._device.read_bytes(1))
        # VISA cannot ask whether a socket's peer has gone, and a write to one that has still succeeds.
        session = getattr(self._device.visalib, "sessions", {}).get(self._device.session)
        if isinstance(wire := getattr(session, "interface", None), socket.socket):
            while select.select([wire], [], [], 0)[0]:
                if not (has_any := bool(wire.recv(_CHUNK))):
                    raise ConnectionError("it has closed the connection")
        with _as_os_errors():
            self._device.flush(BufferOperation.discard_read_buffer_no_io)
        return has_any

    def clear(self) -> bool:
        if self.is_stream:
            return False
        with _as_os_errors():
            try:
                self._device.clear()
            except pyvisa.VisaIOError as error:
                if error.error_code == StatusCode.error_nonsupported_operation:  # As pyvisa-py says over USB.
                    return False
                raise
        return True

    def close(self) -> None:
        with suppress(OSError), _as_os_errors():
            self._device.close()


def _set_up(port: SerialInstrument, resource: Resource) -> None:
    if resource.speed:
        port.baud_rate = resource.speed
    if resource.data_bits:
        port.data_bits = resource.data_bits
    if resource.parity:
        port.parity = _PARITIES[resource.parity][1]
    if resource.stop_bits:
        port.stop_bits = StopBits.two if resource.stop_bits == 2 else StopBits.one
    if resource.flow_control:
        port.flow_control = _VISA_FLOW[resource.flow_control]
