"""SCPI and plain text: matches each reply to its query, so that a late reply never answers another query."""

import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.api.inventory.v1.instrument_pb2 import Resource
from bedkeeper.contract.limits import LONGEST_TIMEOUT
from bedkeeper_broker.protocol import Exchange
from bedkeeper_broker.serial_and_visa_replies import GAP_S, ReplyReader, data_in
from bedkeeper_broker.transports import Transport

_LONGEST_SYNC_PATTERN = 8
_ECHOES_REMEMBERED = 256
# Long enough to read what has already arrived.
_SHORT_READ_S = 0.01
_IDENTIFY, _COMPLETE = b"*IDN?", b"*OPC?"
_ONE = re.compile(rb"\+?1")
_NOT_SYNCED = "it has not caught up since a reply was late"


@dataclass
class PendingReplies:
    """Replies that may still arrive. Kept across connections, since a serial device does not notice a close."""

    # Replies that were asked for and not read, and when the last was asked for.
    replies: int = 0
    since: float = 0
    # How many sync patterns have been sent since the device was last in sync.
    sync_attempts: int = 0
    # The lines sent since the last reply, which it may echo.
    echoes: deque[bytes] = field(default_factory=lambda: deque(maxlen=_ECHOES_REMEMBERED))
    # Who sent the last command, when, and until when the device may answer it.
    user: str = ""
    sent_at: float = 0
    may_reply_until: float = 0

    def add(self, replies: int = 1) -> None:
        self.replies, self.since = self.replies + replies, time.monotonic()


def _is_identity(reply: bytes) -> bool:
    """A maker, a model, a serial number and a version."""
    return reply.count(b",") >= 3 and bool(re.search(rb"[A-Za-z]{2}", reply.partition(b",")[0]))


class TextProtocol:
    def __init__(self, transport: Transport, resource: Resource, pending: PendingReplies) -> None:
        self._transport = transport
        self._resource = resource
        self._reader = ReplyReader(transport, resource.termination.encode())
        self._pending = pending
        # Its answer to *IDN?, and how many lines, such as an OK, follow that.
        self._identity, self._lines_after_identity = b"", 0
        # It is not declared as text, yet it let *IDN? pass. Until it answers something else, it may only be slow.
        self._ignores_identify = self._may_yet_identify = False
        # It has sent lines that nobody asked for.
        self._sends_unsolicited = False
        # Its first write is given a whole timeout, to learn whether it answers writes.
        self._has_written = self._has_waited_after_write = False
        # Unknown until it has answered something. `_skipped` holds the last lines that were taken for echoes.
        self._echoes_nothing: bool | None = None
        self._skipped: deque[bytes] = deque(maxlen=2)

    def prepare(self, exchange: Exchange) -> None:
        pending, is_read = self._pending, self._is_answered(exchange.command)
        if pending.replies and self._transport.clear():
            pending.replies = 0
        if self._resource.is_not_scpi or (self._ignores_identify and not pending.replies):
            if is_read:
                self._collect_late_replies(exchange)
                self._await_silence(exchange)
            elif not pending.replies:
                self._reader.discard()
            return
        self._reader.discard()
        if pending.replies:
            self._resynchronise(exchange.timeout_s)
        if is_read:
            self._verify_in_sync(exchange)

    def send(self, exchange: Exchange) -> bytes:
        command, pending = exchange.command, self._pending
        is_read, text = self._is_answered(command), command.text.encode()
        pending.user, pending.may_reply_until = exchange.user, time.monotonic() + exchange.longest_wait_s
        # A query that was sent as a write is answered all the same.
        if is_read or b"?" in text:
            pending.add()
        self._write(text)
        self._has_written = not is_read
        if not is_read:
            return b""
        reply = self._read_reply(exchange)
        if self._may_yet_identify and _is_identity(reply):
            raise OSError("what came may be its late answer to *IDN?")
        self._may_yet_identify = False
        # An identity that came on a line of its own, after this reply, would pass for the next proof.
        if _IDENTIFY not in text.upper() or b";" not in text:
            pending.replies -= 1
        return data_in(reply) if command.wants_bytes else reply

    def close(self) -> None:
        self._transport.close()

    def _is_answered(self, command: Command) -> bool:
        return command.expects_reply or self._resource.answers_writes

    def _write(self, text: bytes) -> None:
        if not self._resource.termination and self._transport.is_stream:
            time.sleep(max(self._pending.sent_at + GAP_S - time.monotonic(), 0))
        self._pending.echoes.append(text.strip())
        self._transport.write(text + self._resource.termination.encode())
        self._pending.sent_at = time.monotonic()

    def _read(self, deadline: float, *, has_blocks: bool = False, is_binary: bool = False) -> bytes:
        """The next reply that is no echo."""
        echoes = self._pending.echoes
        while True:
            reply = self._reader.read(deadline, has_blocks=has_blocks, is_binary=is_binary)
            if not self._resource.termination and echoes and reply.startswith(echoes[-1]):
                if reply := reply.removeprefix(echoes[-1]).lstrip(b"\r\n"):
                    return reply
                continue
            # An echo may follow a prompt, such as "SCPI> ".
            echo = next((each for each in (reply.strip(), reply.partition(b">")[2].strip()) if each in echoes), None)
            if echo is None:
                return reply
            self._skipped.append(reply)
            while echoes.popleft() != echo:
                continue

    def _read_reply(self, exchange: Exchange) -> bytes:
        command, echoes, self._skipped = exchange.command, self._pending.echoes, deque(maxlen=2)
        while self._echoes_nothing and len(echoes) > 1:
            echoes.popleft()
        try:
            reply = self._read(
                time.monotonic() + exchange.timeout_s,
                has_blocks=command.wants_bytes or not self._resource.is_not_scpi,
                is_binary=command.wants_bytes,
            )
        except TimeoutError:
            # "ON" may be the echo of a write, or the answer to "STATE?". An echoing device echoes the query too.
            if self._echoes_nothing is not None or len(self._skipped) != 1 or not echoes:
                raise
            reply = self._skipped[0]
        self._echoes_nothing = bool(echoes)
        echoes.clear()
        return reply

    def _verify_in_sync(self, exchange: Exchange) -> None:
        """Replies come in order, so any reply to an earlier command comes before the answer to *IDN?."""
        is_known = bool(self._identity)
        deadline = time.monotonic() + (exchange.timeout_s if is_known else exchange.longest_wait_s)
        self._pending.add()
        try:
            self._write(_IDENTIFY)
            if is_known:
                while not self._read(deadline).strip().endswith(self._identity):
                    continue
            elif not self._learn_identity(deadline):
                self._ignores_identify = self._may_yet_identify = True
            for _ in range(self._lines_after_identity):
                self._read(deadline)
        except TimeoutError as error:
            raise TimeoutError("it has not answered *IDN?, so its replies cannot be told apart") from error
        self._pending.replies = 0
        self._pending.echoes.clear()
        self._reader.discard()

    def _learn_identity(self, deadline: float) -> bool:
        """Asks a second time, since a stray line may look like an identity. False if it gives none."""
        try:
            while not _is_identity(last := self._read(deadline).strip()):
                continue
        except TimeoutError:
            return False
        self._write(_IDENTIFY)
        between = 0
        while not (_is_identity(reply := self._read(deadline).strip()) and last.endswith(reply)):
            last, between = (reply, 0) if _is_identity(reply) else (last, between + 1)
        self._identity, self._lines_after_identity = reply, between
        return True

    def _resynchronise(self, timeout_s: float) -> None:
        """Sends a pattern of *IDN? and *OPC?, and skips all replies before its answers. Its length varies by try."""
        self._pending.sync_attempts += 1
        count = (self._pending.sync_attempts - 1) % _LONGEST_SYNC_PATTERN + 1
        deadline, received, pattern = time.monotonic() + timeout_s, "", f"i{'1' * count}i"

        def read_symbol() -> str:
            reply = self._read(deadline).strip()
            return "1" if _ONE.fullmatch(reply) else "i" if reply.count(b",") >= 3 else ""

        try:
            # One at a time: under IEEE 488.2 a new command makes a device drop a reply that has not been read.
            for wanted in pattern:
                self._write(_IDENTIFY if wanted == "i" else _COMPLETE)
                while (last := read_symbol()) != wanted:
                    received += last
                received += last
            while not received.endswith(pattern):
                received += read_symbol()
        except TimeoutError as error:
            raise TimeoutError(
                f"{_NOT_SYNCED}. If it does not know *IDN? and *OPC?, it needs `protocol: text`"
            ) from error
        self._pending.replies = self._pending.sync_attempts = 0
        self._identity, self._lines_after_identity = b"", 0
        self._ignores_identify = self._may_yet_identify = False

    def _collect_late_replies(self, exchange: Exchange) -> None:
        """With no *IDN?, only counting replies can show that none is pending."""
        pending, deadline = self._pending, time.monotonic() + exchange.timeout_s
        if not pending.replies:
            return
        with suppress(TimeoutError):
            while pending.replies:
                self._read(deadline)
                pending.replies -= 1
        if pending.replies and exchange.instrument.reads:
            # One reply more than was pending proves that the device has got past the earlier queries.
            with suppress(TimeoutError):
                for _ in range(pending.replies + 1):
                    pending.replies += 1
                    self._write(exchange.instrument.reads[0].encode())
                    self._read(time.monotonic() + exchange.longest_wait_s)
                    pending.replies -= 1
                pending.replies = 0
        if pending.replies and time.monotonic() < pending.since + LONGEST_TIMEOUT.total_seconds():
            raise TimeoutError(
                f"{_NOT_SYNCED}. Queries wait for that reply, for up to 10 minutes, unless its connection lists `reads`"
            )
        # The rest of a late reply, or the answers to those reads, may be on their way.
        pending.replies, pending.user, pending.may_reply_until = 0, "", time.monotonic() + exchange.longest_wait_s

    def _await_silence(self, exchange: Exchange) -> None:
        """The device has its whole timeout to finish with one user before it is asked anything for the next."""
        pending = self._pending
        if not self._transport.is_stream:  # The device sends only when it is read.
            if pending.user != exchange.user and not self._transport.clear():
                with suppress(TimeoutError):
                    while True:
                        self._reader.read(pending.may_reply_until)
            self._reader.discard()
            return
        give_up_at = max(pending.may_reply_until, time.monotonic()) + exchange.longest_wait_s
        quiet_at = max(pending.sent_at + GAP_S, time.monotonic() + _SHORT_READ_S)
        if self._has_written and not self._has_waited_after_write:
            quiet_at, self._has_waited_after_write = max(quiet_at, pending.may_reply_until), True
        while True:
            if pending.user != exchange.user or self._sends_unsolicited:
                quiet_at = max(quiet_at, pending.may_reply_until)
            try:
                self._sends_unsolicited |= bool(self._read(quiet_at).strip() and pending.user)
            except TimeoutError:
                if not self._reader.discard():
                    return
            if (quiet_at := max(quiet_at, time.monotonic() + GAP_S)) > give_up_at + GAP_S:
                raise TimeoutError("it does not stop talking, so its replies cannot be told apart")
