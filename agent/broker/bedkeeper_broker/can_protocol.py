"""Frames on a CAN bus."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import can

from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument, Resource
from bedkeeper_broker.protocol import Exchange
from bedkeeper_broker.rules import Frame, frame_in

_RECEIVE_EVERY_S = 0.1
_SENT_REMEMBERED = 256


@dataclass(frozen=True)
class _Unanswered:
    query: Frame
    instrument: Instrument
    until: float
    has_arrived: threading.Event = field(default_factory=threading.Event)


class CanProtocol:
    """One bus, which the channels that are ranges of its ids use at once."""

    def __init__(self, resource: Resource) -> None:
        speed = {"bitrate": resource.speed} if resource.speed else {}
        try:
            self._bus = can.Bus(resource.can_channel, resource.can, ignore_config=True, **speed)  # type: ignore[arg-type]
        except Exception as error:  # Each interface's driver has errors of its own.
            raise OSError(str(error)) from error
        self._sending = threading.Lock()
        self._inboxes: set[SimpleQueue[Frame]] = set()
        self._sent: deque[Frame] = deque(maxlen=_SENT_REMEMBERED)
        # By the instrument's key.
        self._unanswered: dict[str, _Unanswered] = {}
        self._failure = ""
        self._receiver = threading.Thread(target=self._keep_receiving, daemon=True)
        self._receiver.start()

    def prepare(self, exchange: Exchange) -> None:
        if exchange.command.expects_reply and (late := self._unanswered.get(exchange.instrument.key)):
            wait_s = late.until - time.monotonic()
            if not late.has_arrived.wait(min(wait_s, exchange.timeout_s)) and wait_s > exchange.timeout_s:
                raise TimeoutError("the answer to an earlier query may yet come")
            del self._unanswered[exchange.instrument.key]
        if self._failure:
            raise OSError(self._failure)

    def send(self, exchange: Exchange) -> bytes:
        instrument, deadline = exchange.instrument, time.monotonic() + exchange.timeout_s
        frame = frame_in(exchange.command.text, instrument)
        with self._listening() as inbox:
            try:
                with self._sending:
                    self._sent.append(Frame(frame.id, frame.is_extended, frame.data))
                    self._bus.send(
                        can.Message(arbitration_id=frame.id, is_extended_id=frame.is_extended, data=frame.data),
                        exchange.timeout_s,
                    )
                while exchange.command.expects_reply:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise Empty
                    if frame.is_answered_by(received := inbox.get(timeout=left), instrument):
                        return received.data if exchange.command.wants_bytes else str(received).encode()
            except Empty as error:
                until = time.monotonic() + exchange.longest_wait_s
                self._unanswered[instrument.key] = _Unanswered(frame, instrument, until)
                raise TimeoutError from error
            except can.CanError as error:
                raise OSError(str(error)) from error
        return b""

    def close(self) -> None:
        self._failure = self._failure or "it has been closed"
        self._receiver.join()
        with suppress(can.CanError, OSError):
            self._bus.shutdown()

    @contextmanager
    def _listening(self) -> Iterator[SimpleQueue[Frame]]:
        inbox: SimpleQueue[Frame] = SimpleQueue()
        self._inboxes.add(inbox)
        try:
            yield inbox
        finally:
            self._inboxes.discard(inbox)

    def _keep_receiving(self) -> None:
        try:
            while not self._failure:
                if (message := self._bus.recv(_RECEIVE_EVERY_S)) and not message.is_error_frame:
                    self._on_frame(message)
        except (can.CanError, OSError) as error:
            self._failure = str(error) or "the bus has failed"

    def _on_frame(self, message: can.Message) -> None:
        received = Frame(message.arbitration_id, message.is_extended_id, bytes(message.data))
        # Some adapters hand back what we sent, with is_rx off. SocketCAN turns it off for any program on this host.
        if message.is_remote_frame or (not message.is_rx and received in self._sent.copy()):
            return
        for inbox in self._inboxes.copy():
            inbox.put(received)
        for late in self._unanswered.copy().values():
            if late.query.is_answered_by(received, late.instrument):
                late.has_arrived.set()
