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
from bedkeeper_broker.can_protocol import CanProtocol
from bedkeeper_broker.host_locks import lock
from bedkeeper_broker.protocol import DeviceProtocol, Exchange
from bedkeeper_broker.text_protocol import PendingReplies, TextProtocol
from bedkeeper_broker.transports import SerialTransport, VisaTransport
from bedkeeper_common import logs

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=200), timedelta(seconds=5)
_MOST_CHANNELS_AT_ONCE = 32

_T = TypeVar("_T")


def name_of(resource: Resource) -> str:
    return " ".join(filter(None, [resource.visa, resource.serial, resource.can, resource.can_channel]))


class OpenResource:
    """Its methods raise OSError, of which TimeoutError leaves the connection open."""

    def __init__(self, name: str, locks: Path, visa_library: str) -> None:
        self.pending = PendingReplies()
        self._name = name
        self._locks = locks
        self._visa_library = visa_library
        self._threads = ThreadPoolExecutor(_MOST_CHANNELS_AT_ONCE)
        self._use_lock = asyncio.Lock()
        self._opening = threading.Lock()
        self._held = ExitStack()
        self._protocol: DeviceProtocol | None = None
        self._opened_as = Resource()
        self._open_error, self._not_before, self._pause = "", 0.0, _FIRST_PAUSE

    def exclusive_use(self, resource: Resource) -> AbstractAsyncContextManager[None]:
        """The channels of a text device share one connection. Those of a CAN bus do not wait for each other."""
        return nullcontext() if resource.can else self._use_lock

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

    async def send(self, exchange: Exchange) -> bytes:
        return await self._in_thread(
            lambda: self._using(exchange.instrument.resource, lambda each: each.send(exchange))
        )

    def open_in_background(self, resource: Resource) -> None:
        """Does nothing if it is open already."""

        def try_to_open() -> None:
            with suppress(OSError):
                self._open(resource)

        if self._protocol is None and not self._opening.locked():
            self._threads.submit(try_to_open)

    async def close(self) -> None:
        async with self._use_lock:
            await self._in_thread(lambda: self._disconnect(self._protocol))

    def _using(self, resource: Resource, work: Callable[[DeviceProtocol], _T]) -> _T:
        protocol = self._open(resource)
        try:
            return work(protocol)
        except TimeoutError:
            # One that stays silent may have been switched off, which only a new connection finds out.
            if self.pending.sync_attempts > 1:
                self._disconnect(protocol)
            raise
        except OSError as error:
            logs.warning("connection_lost", resource=self._name, error=str(error))
            self._disconnect(protocol)
            raise

    def _open(self, resource: Resource) -> DeviceProtocol:
        if self._opened_as != resource:
            self._disconnect(self._protocol)
        with self._opening:
            if self._protocol is None:
                if time.monotonic() < self._not_before:
                    raise OSError(self._open_error)
                try:
                    self._protocol = self._connect(resource)
                except OSError as error:
                    self._held.close()
                    self._open_error, self._not_before = str(error), time.monotonic() + self._pause.total_seconds()
                    self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                    raise OSError(self._open_error) from error
                self._opened_as, self._pause = resource, _FIRST_PAUSE
                logs.info("opened", resource=self._name)
            return self._protocol

    def _connect(self, resource: Resource) -> DeviceProtocol:
        is_path = resource.serial.startswith("/")
        self._held.enter_context(lock(self._locks, os.path.realpath(self._name) if is_path else self._name.lower()))
        if resource.can:
            return CanProtocol(resource)
        return TextProtocol(
            VisaTransport(resource, self._visa_library) if resource.visa else SerialTransport(resource),
            resource,
            self.pending,
        )

    def _disconnect(self, protocol: DeviceProtocol | None) -> None:
        with self._opening:
            if protocol is not None and protocol is self._protocol:
                self._protocol = None
                protocol.close()
                self._held.close()

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._threads.submit(work))


class OpenResources:
    def __init__(self, locks: Path, visa_library: str) -> None:
        self._locks = locks
        self._visa_library = visa_library
        self._by_name: dict[str, OpenResource] = {}

    def of(self, resource: Resource) -> OpenResource:
        if (name := name_of(resource)) not in self._by_name:
            self._by_name[name] = OpenResource(name, self._locks, self._visa_library)
        return self._by_name[name]

    async def close_all_but(self, names: set[str]) -> None:
        await asyncio.gather(
            *(open_resource.close() for name, open_resource in self._by_name.items() if name not in names)
        )
