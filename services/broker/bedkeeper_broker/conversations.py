"""Commands and replies on an open connection, kept in step so that no reply is given to another query."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Protocol

import can

from bedkeeper.api.broker.v1.broker_service_pb2 import Command
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument, Resource
from bedkeeper_broker.lines import Line
from bedkeeper_broker.rules import Frame, frame_in

_LONGEST_MARK = 8
_RECEIVE_EVERY_S = 0.1


class Conversation(Protocol):
    def prepare(self, timeout_s: float) -> None:
        """Sends nobody's command. Raises OSError unless one could be sent now."""

    def say(self, command: Command, instrument: Instrument, timeout_s: float) -> str: ...

    def close(self) -> None: ...


@dataclass
class Debt:
    """Outlasts a connection, since a serial device does not notice one closing."""

    may_owe_reply: bool = False
    # How many marks have been sent since it was last in step.
    marks: int = 0


class Text:
    def __init__(self, line: Line, resource: Resource, debt: Debt) -> None:
        self._line = line
        self._is_scpi = not resource.is_not_scpi
        self._debt = debt

    def prepare(self, timeout_s: float) -> None:
        debt = self._debt
        if debt.may_owe_reply and not self._line.clear():
            if self._is_scpi:
                self._find_mark(timeout_s)
            else:
                with suppress(TimeoutError):
                    self._line.read(timeout_s)
        debt.may_owe_reply, debt.marks = False, 0
        self._line.drain()

    def say(self, command: Command, _: Instrument, timeout_s: float) -> str:
        # A query that was sent as a write is answered all the same.
        self._debt.may_owe_reply = command.expects_reply or "?" in command.text
        self._line.write(command.text.encode())
        if not command.expects_reply:
            return ""
        reply = self._line.read(timeout_s)
        self._debt.may_owe_reply = False
        return reply.decode(errors="backslashreplace").rstrip("\r\n")

    def close(self) -> None:
        self._line.close()

    def _find_mark(self, timeout_s: float) -> None:
        """Replies come in order, so what is owed comes before these. The count tells this mark from earlier ones."""
        self._debt.marks += 1
        count = (self._debt.marks - 1) % _LONGEST_MARK + 1
        for query in (b"*IDN?", *[b"*OPC?"] * count, b"*IDN?"):
            self._line.write(query)
        deadline, heard = time.monotonic() + timeout_s, ""
        try:
            while not heard.endswith(f"i{'1' * count}i"):
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                reply = self._line.read(left).strip()
                heard += "1" if re.fullmatch(rb"\+?1", reply) else "i" if reply.count(b",") >= 3 else "?"
        except TimeoutError as error:
            raise TimeoutError("it has not caught up since a reply was late") from error


class Frames:
    """One bus, which the channels that are ranges of its ids use at once."""

    def __init__(self, resource: Resource) -> None:
        speed = {"bitrate": resource.speed} if resource.speed else {}
        try:
            self._bus = can.Bus(resource.can_channel, resource.can, ignore_config=True, **speed)  # type: ignore[arg-type]
        except Exception as error:  # Each interface's driver has errors of its own.
            raise OSError(str(error)) from error
        self._sending = threading.Lock()
        self._inboxes: set[SimpleQueue[can.Message]] = set()
        self._failure = ""
        self._receiver = threading.Thread(target=self._keep_receiving, daemon=True)
        self._receiver.start()

    def prepare(self, _: float) -> None:
        if self._failure:
            raise OSError(self._failure)

    def say(self, command: Command, instrument: Instrument, timeout_s: float) -> str:
        frame, deadline = frame_in(command.text, instrument), time.monotonic() + timeout_s
        first, last = instrument.first_frame_id, instrument.last_frame_id
        with self._listening() as inbox:
            try:
                with self._sending:
                    self._bus.send(
                        can.Message(arbitration_id=frame.id, is_extended_id=frame.is_extended, data=frame.data),
                        timeout_s,
                    )
                while command.expects_reply:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError
                    heard = inbox.get(timeout=left)
                    if first <= heard.arbitration_id <= last and frame.reply_id in (None, heard.arbitration_id):
                        return str(Frame(heard.arbitration_id, heard.is_extended_id, bytes(heard.data)))
            except Empty as error:
                raise TimeoutError from error
            except can.CanError as error:
                raise OSError(str(error)) from error
        return ""

    def close(self) -> None:
        self._failure = self._failure or "it has been closed"
        self._receiver.join()
        with suppress(can.CanError, OSError):
            self._bus.shutdown()

    @contextmanager
    def _listening(self) -> Iterator[SimpleQueue[can.Message]]:
        inbox: SimpleQueue[can.Message] = SimpleQueue()
        self._inboxes.add(inbox)
        try:
            yield inbox
        finally:
            self._inboxes.discard(inbox)

    def _keep_receiving(self) -> None:
        try:
            while not self._failure:
                if (message := self._bus.recv(_RECEIVE_EVERY_S)) and message.is_rx and not message.is_error_frame:
                    for inbox in self._inboxes.copy():
                        inbox.put(message)
        except (can.CanError, OSError) as error:
            self._failure = str(error) or "the bus has failed"
