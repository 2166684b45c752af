"""The one open handle to a resource. Each has its own threads, so a device that hangs holds up no other."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from bedkeeper.api.inventory.v1.instrument_pb2 import Resource
from bedkeeper_broker.frames import Frames
from bedkeeper_broker.host_locks import lock
from bedkeeper_broker.protocols import Conversation, Debt, Exchange, Text
from bedkeeper_broker.transports import SerialLine, VisaLine
from bedkeeper_common import logs

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=200), timedelta(seconds=5)
_MOST_CHANNELS_AT_ONCE = 32

_T = TypeVar("_T")


def name_of(resource: Resource) -> str:
    return " ".join(filter(None, [resource.visa, resource.serial, resource.can, resource.can_channel]))


class Port:
    """Its methods raise OSError, of which TimeoutError leaves the connection open."""

    def __init__(self, name: str, locks: Path, visa_library: str) -> None:
        self.debt = Debt()
        self._name = name
        self._locks = locks
        self._visa_library = visa_library
        self._threads = ThreadPoolExecutor(_MOST_CHANNELS_AT_ONCE)
        self._turn = asyncio.Lock()
        self._opening = threading.Lock()
        self._held = ExitStack()
        self._conversation: Conversation | None = None
        self._opened_as = Resource()
        self._trouble, self._not_before, self._pause = "", 0.0, _FIRST_PAUSE

    def turn(self, resource: Resource) -> AbstractAsyncContextManager[None]:
        """The channels of a text device share its one line. Those of a CAN bus do not wait for each other."""
        return nullcontext() if resource.can else self._turn

    async def prepare(self, exchange: Exchange) -> None:
        resource = exchange.instrument.resource

        def prepare() -> None:
            try:
                self._using(resource, lambda each: each.prepare(exchange))
            except TimeoutError:
                raise
            except OSError:  # It may have been plugged in again since it was last used.
                self._using(resource, lambda each: each.prepare(exchange))

        await self._in_thread(prepare)

    async def say(self, exchange: Exchange) -> bytes:
        return await self._in_thread(lambda: self._using(exchange.instrument.resource, lambda each: each.say(exchange)))

    def tend(self, resource: Resource) -> None:
        """Opens it in the background if it is closed."""

        def try_to_open() -> None:
            with suppress(OSError):
                self._open(resource)

        if self._conversation is None and not self._opening.locked():
            self._threads.submit(try_to_open)

    async def close(self) -> None:
        async with self._turn:
            await self._in_thread(lambda: self._drop(self._conversation))

    def _using(self, resource: Resource, work: Callable[[Conversation], _T]) -> _T:
        conversation = self._open(resource)
        try:
            return work(conversation)
        except TimeoutError:
            # One that stays silent may have been switched off, which only a new connection finds out.
            if self.debt.marks > 1:
                self._drop(conversation)
            raise
        except OSError as error:
            logs.warning("connection_lost", resource=self._name, error=str(error))
            self._drop(conversation)
            raise

    def _open(self, resource: Resource) -> Conversation:
        if self._opened_as != resource:
            self._drop(self._conversation)
        with self._opening:
            if self._conversation is None:
                if time.monotonic() < self._not_before:
                    raise OSError(self._trouble)
                try:
                    self._conversation = self._connect(resource)
                except OSError as error:
                    self._held.close()
                    self._trouble, self._not_before = str(error), time.monotonic() + self._pause.total_seconds()
                    self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                    raise OSError(self._trouble) from error
                self._opened_as, self._pause = resource, _FIRST_PAUSE
                logs.info("opened", resource=self._name)
            return self._conversation

    def _connect(self, resource: Resource) -> Conversation:
        is_path = resource.serial.startswith("/")
        self._held.enter_context(lock(self._locks, os.path.realpath(self._name) if is_path else self._name.lower()))
        if resource.can:
            return Frames(resource)
        return Text(
            VisaLine(resource, self._visa_library) if resource.visa else SerialLine(resource), resource, self.debt
        )

    def _drop(self, conversation: Conversation | None) -> None:
        with self._opening:
            if conversation is not None and conversation is self._conversation:
                self._conversation = None
                conversation.close()
                self._held.close()

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._threads.submit(work))


class Ports:
    def __init__(self, locks: Path, visa_library: str) -> None:
        self._locks = locks
        self._visa_library = visa_library
        self._ports: dict[str, Port] = {}

    def of(self, resource: Resource) -> Port:
        if (name := name_of(resource)) not in self._ports:
            self._ports[name] = Port(name, self._locks, self._visa_library)
        return self._ports[name]

    async def close_all_but(self, names: set[str]) -> None:
        await asyncio.gather(*(port.close() for name, port in self._ports.items() if name not in names))
