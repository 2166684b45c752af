"""Commands and replies on an open connection, kept in step so that no reply is given to another query."""

import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument, Resource
from bedkeeper.contract.limits import LONGEST_TIMEOUT
from bedkeeper_broker.replies import GAP_S, Replies, data_in
from bedkeeper_broker.transports import Line

_LONGEST_MARK = 8
_ECHOES_REMEMBERED = 256
# Long enough to read what has already arrived.
_GLANCE_S = 0.01
_IDENTIFY, _COMPLETE = b"*IDN?", b"*OPC?"
_ONE = re.compile(rb"\+?1")
_BEHIND = "it has not caught up since a reply was late"


@dataclass(frozen=True)
class Exchange:
    command: Command
    instrument: Instrument
    timeout_s: float
    user: str

    @property
    def patience_s(self) -> float:
        """A caller's short timeout says nothing of how slow the device may be."""
        return max(self.timeout_s, self.instrument.timeout.ToTimedelta().total_seconds())


class Conversation(Protocol):
    def prepare(self, exchange: Exchange) -> None:
        """Sends nobody's command. Raises OSError unless this one could be sent now, and its reply be told."""

    def say(self, exchange: Exchange) -> bytes: ...

    def close(self) -> None: ...


@dataclass
class Debt:
    """What a device may yet say. It outlasts a connection, since a serial device does not notice one closing."""

    # Replies that were asked for and not read, and when the last was asked for.
    replies: int = 0
    since: float = 0
    # How many marks have been sent since it was last in step.
    marks: int = 0
    # The lines sent since the last reply, which it may echo.
    echoes: deque[bytes] = field(default_factory=lambda: deque(maxlen=_ECHOES_REMEMBERED))
    # Who sent the last command, when, and until when the device may answer it.
    user: str = ""
    sent_at: float = 0
    open_until: float = 0

    def add(self, replies: int = 1) -> None:
        self.replies, self.since = self.replies + replies, time.monotonic()


def _is_identity(reply: bytes) -> bool:
    """A maker, a model, a serial number and a version."""
    return reply.count(b",") >= 3 and bool(re.search(rb"[A-Za-z]{2}", reply.partition(b",")[0]))


class Text:
    def __init__(self, line: Line, resource: Resource, debt: Debt) -> None:
        self._line = line
        self._resource = resource
        self._replies = Replies(line, resource.termination.encode())
        self._debt = debt
        # Its answer to *IDN?, and how many lines, such as an OK, follow that.
        self._identity, self._lines_after_identity = b"", 0
        # It is not declared as text, yet it let *IDN? pass. Until it answers something else, it may only be slow.
        self._ignores_identify = self._may_yet_identify = False
        # It has sent lines that nobody asked for.
        self._says_more = False
        # Its first write is given a whole timeout, to learn whether it answers writes.
        self._has_written = self._has_heard_out_a_write = False
        # Unknown until it has answered something. `_skipped` holds the last lines that were taken for echoes.
        self._echoes_nothing: bool | None = None
        self._skipped: deque[bytes] = deque(maxlen=2)

    def prepare(self, exchange: Exchange) -> None:
        debt, is_read = self._debt, self._is_answered(exchange.command)
        if debt.replies and self._line.clear():
            debt.replies = 0
        if self._resource.is_not_scpi or (self._ignores_identify and not debt.replies):
            if is_read:
                self._collect_late_replies(exchange)
                self._await_silence(exchange)
            elif not debt.replies:
                self._replies.discard()
            return
        self._replies.discard()
        if debt.replies:
            self._find_mark(exchange.timeout_s)
        if is_read:
            self._prove_in_step(exchange)

    def say(self, exchange: Exchange) -> bytes:
        command, debt = exchange.command, self._debt
        is_read, text = self._is_answered(command), command.text.encode()
        debt.user, debt.open_until = exchange.user, time.monotonic() + exchange.patience_s
        # A query that was sent as a write is answered all the same.
        if is_read or b"?" in text:
            debt.add()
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
            debt.replies -= 1
        return data_in(reply) if command.wants_bytes else reply

    def close(self) -> None:
        self._line.close()

    def _is_answered(self, command: Command) -> bool:
        return command.expects_reply or self._resource.answers_writes

    def _write(self, text: bytes) -> None:
        if not self._resource.termination and self._line.is_stream:
            time.sleep(max(self._debt.sent_at + GAP_S - time.monotonic(), 0))
        self._debt.echoes.append(text.strip())
        self._line.write(text + self._resource.termination.encode())
        self._debt.sent_at = time.monotonic()

    def _read(self, deadline: float, *, has_blocks: bool = False, is_binary: bool = False) -> bytes:
        """The next reply that is no echo."""
        echoes = self._debt.echoes
        while True:
            reply = self._replies.read(deadline, has_blocks=has_blocks, is_binary=is_binary)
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
        command, echoes, self._skipped = exchange.command, self._debt.echoes, deque(maxlen=2)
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

    def _prove_in_step(self, exchange: Exchange) -> None:
        """Replies come in order, so whatever else earlier commands made it say comes before its identity."""
        is_known = bool(self._identity)
        deadline = time.monotonic() + (exchange.timeout_s if is_known else exchange.patience_s)
        self._debt.add()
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
        self._debt.replies = 0
        self._debt.echoes.clear()
        self._replies.discard()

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

    def _find_mark(self, timeout_s: float) -> None:
        """What is owed comes before these answers, whatever it is. The count tells this mark from earlier ones."""
        self._debt.marks += 1
        count = (self._debt.marks - 1) % _LONGEST_MARK + 1
        deadline, heard, mark = time.monotonic() + timeout_s, "", f"i{'1' * count}i"

        def hear() -> str:
            reply = self._read(deadline).strip()
            return "1" if _ONE.fullmatch(reply) else "i" if reply.count(b",") >= 3 else ""

        try:
            # One at a time: under IEEE 488.2 a new command makes a device drop a reply that has not been read.
            for wanted in mark:
                self._write(_IDENTIFY if wanted == "i" else _COMPLETE)
                while (last := hear()) != wanted:
                    heard += last
                heard += last
            while not heard.endswith(mark):
                heard += hear()
        except TimeoutError as error:
            raise TimeoutError(f"{_BEHIND}. If it does not know *IDN? and *OPC?, it needs `protocol: text`") from error
        self._debt.replies = self._debt.marks = 0
        self._identity, self._lines_after_identity = b"", 0
        self._ignores_identify = self._may_yet_identify = False

    def _collect_late_replies(self, exchange: Exchange) -> None:
        """With no *IDN?, only a count can show that nothing is owed."""
        debt, deadline = self._debt, time.monotonic() + exchange.timeout_s
        if not debt.replies:
            return
        with suppress(TimeoutError):
            while debt.replies:
                self._read(deadline)
                debt.replies -= 1
        if debt.replies and exchange.instrument.reads:
            # One reply more than it owes shows that it has reached these reads, and left the rest behind.
            with suppress(TimeoutError):
                for _ in range(debt.replies + 1):
                    debt.replies += 1
                    self._write(exchange.instrument.reads[0].encode())
                    self._read(time.monotonic() + exchange.patience_s)
                    debt.replies -= 1
                debt.replies = 0
        if debt.replies and time.monotonic() < debt.since + LONGEST_TIMEOUT.total_seconds():
            raise TimeoutError(
                f"{_BEHIND}. Queries wait for that reply, for up to 10 minutes, unless its connection lists `reads`"
            )
        # The rest of a late reply, or the answers to those reads, may be on their way.
        debt.replies, debt.user, debt.open_until = 0, "", time.monotonic() + exchange.patience_s

    def _await_silence(self, exchange: Exchange) -> None:
        """The device has its whole timeout to finish with one user before it is asked anything for the next."""
        debt = self._debt
        if not self._line.is_stream:  # It speaks only when it is read.
            if debt.user != exchange.user and not self._line.clear():
                with suppress(TimeoutError):
                    while True:
                        self._replies.read(debt.open_until)
            self._replies.discard()
            return
        give_up_at = max(debt.open_until, time.monotonic()) + exchange.patience_s
        quiet_at = max(debt.sent_at + GAP_S, time.monotonic() + _GLANCE_S)
        if self._has_written and not self._has_heard_out_a_write:
            quiet_at, self._has_heard_out_a_write = max(quiet_at, debt.open_until), True
        while True:
            if debt.user != exchange.user or self._says_more:
                quiet_at = max(quiet_at, debt.open_until)
            try:
                self._says_more |= bool(self._read(quiet_at).strip() and debt.user)
            except TimeoutError:
                if not self._replies.discard():
                    return
            if (quiet_at := max(quiet_at, time.monotonic() + GAP_S)) > give_up_at + GAP_S:
                raise TimeoutError("it does not stop talking, so its replies cannot be told apart")
