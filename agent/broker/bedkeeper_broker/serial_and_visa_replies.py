"""Reads one reply from a serial port or a VISA resource: finds where it ends in the transport's bytes."""

import re
import time
from collections.abc import Iterator

from bedkeeper_broker.transports import Transport

LONGEST_REPLY = 1024 * 1024
# With no terminator, this much silence ends a command or a reply.
GAP_S = 0.1
# IEEE 488.2's definite-length block is "#", a digit N, N digits that give its length, and then any bytes. It is a whole
# element of the reply, or follows a header such as ":CURVE ". Inside a quoted string it is only text.
_LENGTH = b"|".join(b"%d[0-9]{%d}" % (digits, digits) for digits in range(1, 10))
_STRING_OR_BLOCK = re.compile(rb'"[^"\r\n]*"|(?:^|[,;])(?::?[A-Z][A-Z0-9:_]* )?#(%b)' % _LENGTH)


def _block_ranges(content: bytes, end: bytes) -> Iterator[tuple[int, int]]:
    """Where the data of each block of the first reply starts and stops. The last may stop beyond what has come."""
    at = 0
    while found := _STRING_OR_BLOCK.search(content, at):
        if end and end in content[at : found.start()]:
            return
        at = found.end()
        if found[1]:
            yield at, (at := at + int(found[1][1:]))


def data_in(reply: bytes) -> bytes:
    """The data of a reply that is one block. Any other reply is given whole."""
    if reply.startswith(b"#0"):
        return reply[2:]
    blocks = list(_block_ranges(reply, b""))
    return reply[blocks[0][0] :] if len(blocks) == 1 and blocks[0][1] == len(reply) else reply


class ReplyReader:
    def __init__(self, transport: Transport, termination: bytes) -> None:
        self._transport = transport
        self._end = termination[-1:]
        self._pending = b""

    def read(self, deadline: float, *, has_blocks: bool = False, is_binary: bool = False) -> bytes:
        """The next reply, without its terminator. Raises TimeoutError, and never gives a part of a block."""
        has_ended = False
        while True:
            if self._end == b"\r":  # What is left of a CR LF.
                self._pending = self._pending.lstrip(b"\n")
            content = self._pending
            blocks_stop = max((stop for _, stop in _block_ranges(content, self._end)), default=0) if has_blocks else 0
            if max(blocks_stop, len(content) - 2) > LONGEST_REPLY:
                raise OSError(f"its reply is over {LONGEST_REPLY:,} bytes")
            if has_blocks and content.startswith(b"#0") and (is_binary or self._transport.is_stream):
                if self._transport.is_stream:
                    raise OSError("it sent a block of indefinite length, whose end this connection cannot show")
                if has_ended:
                    self._pending = b""
                    return content.removesuffix(b"\n")
            elif len(content) >= blocks_stop and (stop := self._reply_end(content, blocks_stop, has_ended=has_ended)):
                self._pending = content[stop:]
                return content[:blocks_stop] + content[blocks_stop:stop].rstrip(b"\r\n")
            has_ended = self._receive(deadline, is_in_block=len(content) < blocks_stop, is_binary=is_binary)

    def discard(self) -> bool:
        """Drops what has arrived unasked, and says whether there was any. Raises if the other end is gone."""
        pending, self._pending = self._pending, b""
        return self._transport.drain() or bool(pending.strip())

    def _receive(self, deadline: float, *, is_in_block: bool, is_binary: bool) -> bool:
        """Takes in more bytes, and says whether the device has ended its message."""
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        awaits_silence = bool(self._pending) and not self._end and not is_in_block and self._transport.is_stream
        try:
            chunk, has_ended = self._transport.receive(
                GAP_S if awaits_silence else left, is_binary=is_binary or is_in_block
            )
        except TimeoutError:
            if awaits_silence:
                return True
            raise
        self._pending += chunk
        return has_ended

    def _reply_end(self, content: bytes, start: int, *, has_ended: bool) -> int:
        if has_ended:
            return len(content)
        if not self._end:
            return 0
        if self._transport.is_stream:
            return content.find(self._end, start) + 1
        return len(content) if content.endswith(self._end, start) else 0
