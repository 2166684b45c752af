"""The client's side of Telnet (RFC 854), with binary mode (RFC 856) and a serial port's speed (RFC 2217).

pyserial has no plain Telnet, and its RFC 2217 client takes a thread and a buffer that cannot be emptied at a cut.
"""

import re

_SE, _BREAK, _SB, _WILL, _WONT, _DO, _DONT, _IAC = 240, 243, 250, 251, 252, 253, 254, 255
_BINARY, _ECHO, _SUPPRESS_GO_AHEAD, _COM_PORT = 0, 1, 3, 44
_SET_BAUDRATE, _SET_DATASIZE, _SET_PARITY, _SET_STOPSIZE = 1, 2, 3, 4
_NO_PARITY = 1
_LONGEST_COMMAND = 4096
# Data, an escaped 255, a negotiation, a subnegotiation, or another command.
_TOKEN = re.compile(
    rb"([^\xff]+)|\xff(\xff)|\xff([\xfb-\xfe].)|\xff\xfa(?:[^\xff]|\xff[^\xf0])*+\xff\xf0|\xff[^\xfa-\xff]", re.DOTALL
)

BREAK = bytes([_IAC, _BREAK])


class Telnet:
    """It does no input or output. An option is named by what we say to turn it on: WILL for ours, DO for theirs."""

    def __init__(self, baud: int | None) -> None:
        """With `baud`, it sets the server's port to that speed and 8N1."""
        self._baud = baud
        self._wanted = [(verb, each) for verb in (_WILL, _DO) for each in (_BINARY, _SUPPRESS_GO_AHEAD)]
        self._wanted += [(_DO, _ECHO), (_WILL, _COM_PORT)] if baud else [(_DO, _ECHO)]
        self._asked = set(self._wanted)
        self._agreed: set[tuple[int, int]] = set()
        self._unparsed = b""
        self._follows_return = False

    def greeting(self) -> bytes:
        return b"".join(bytes([_IAC, *option]) for option in self._wanted)

    def encode(self, data: bytes) -> bytes:
        if (_WILL, _BINARY) not in self._agreed:
            data = re.sub(rb"\r(?!\n)", b"\r\0", data)
        return _escaped(data)

    def decode(self, received: bytes) -> tuple[bytes, bytes]:
        """Gives the device's output, and what to answer the server."""
        stream, at, output, answer = self._unparsed + received, 0, bytearray(), bytearray()
        while token := _TOKEN.match(stream, at):
            at = token.end()
            if data := token[1] or token[2]:
                output += self._without_padding(data)
            elif token[3]:
                answer += self._negotiate(*token[3])
        self._unparsed = stream[at:]
        if len(self._unparsed) > _LONGEST_COMMAND:
            raise ConnectionError("it does not speak Telnet")
        return bytes(output), bytes(answer)

    def _without_padding(self, data: bytes) -> bytes:
        followed_return, self._follows_return = self._follows_return, data.endswith(b"\r")
        if (_DO, _BINARY) in self._agreed:
            return data
        return (data.removeprefix(b"\0") if followed_return else data).replace(b"\r\0", b"\r")

    def _negotiate(self, verb: int, code: int) -> bytes:
        """An answer to our request, or a request for what already holds, gets no answer. That would loop."""
        yes, no = (_WILL, _WONT) if verb in (_DO, _DONT) else (_DO, _DONT)
        option = yes, code
        was_asked, was_agreed = option in self._asked, option in self._agreed
        self._asked.discard(option)
        if verb in (_DONT, _WONT):
            self._agreed.discard(option)
            return bytes([_IAC, no, code]) if was_agreed else b""
        if option not in self._wanted:
            return bytes([_IAC, no, code])
        self._agreed.add(option)
        answer = b"" if was_asked or was_agreed else bytes([_IAC, yes, code])
        return answer + self._port_settings() if code == _COM_PORT and not was_agreed else answer

    def _port_settings(self) -> bytes:
        assert self._baud
        speed = bytes([_SET_BAUDRATE, *self._baud.to_bytes(4)])
        settings = speed, bytes([_SET_DATASIZE, 8]), bytes([_SET_PARITY, _NO_PARITY]), bytes([_SET_STOPSIZE, 1])
        return b"".join(bytes([_IAC, _SB, _COM_PORT, *_escaped(each), _IAC, _SE]) for each in settings)


def _escaped(data: bytes) -> bytes:
    return data.replace(b"\xff", b"\xff\xff")
