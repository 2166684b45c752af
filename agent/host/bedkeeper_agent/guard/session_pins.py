"""One pin for all the uses of a device. It is journaled before the hub has it, and until the hub has cleared it."""

import asyncio
import contextvars
import sqlite3
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from uuid import uuid4

from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import PinDeviceRequest, UnpinDeviceRequest
from bedkeeper.errors import BedkeeperError, NotAvailableToYou, OutcomeUnknown, PinConflict, Unavailable
from bedkeeper_agent.guard.snapshot import Snapshot
from bedkeeper_agent.hub import Hub
from bedkeeper_common import logs
from bedkeeper_common.tasks import exit_on_failure

_RETRY_PAUSE = timedelta(milliseconds=500)
_CALL_TIMEOUT = _LONGEST_WAIT = timedelta(seconds=5)
# For the last host of this name to have cut its sessions, once their lease had run out by its own clock.
_TIME_TO_CUT = timedelta(seconds=10)
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS pins (pin_id TEXT PRIMARY KEY, key TEXT NOT NULL);
"""


@dataclass(eq=False)
class _Pin:
    pin_id: str
    key: str
    # The lease and its holder. None once the pin is being cleared.
    holding: tuple[str, str] | None
    # None for a pin that the last host of this name set.
    journaled: asyncio.Future[object] | None = None
    uses: int = 0
    cleared: asyncio.Event = field(default_factory=asyncio.Event)


class SessionPins:
    """Open it only with the state folder locked: it takes the pins in the journal for those of a dead process."""

    def __init__(self, hub: Hub, journal: Path) -> None:
        self._hub = hub
        self._thread = ThreadPoolExecutor(1)
        self._sql = sqlite3.connect(journal, isolation_level=None, check_same_thread=False)
        self._sql.executescript(_SCHEMA)
        self._id_prefix = str(uuid4())
        self._pins: dict[str, _Pin] = {}
        self._clearing: dict[str, asyncio.Task[None]] = {}
        self._recovered: dict[str, str] = dict(self._sql.execute("SELECT pin_id, key FROM pins"))
        for pin_id, key in self._recovered.items():
            self._pins[key] = pin = _Pin(pin_id, key, None)
            self._start_clearing(pin_id, self._clear(pin))

    async def close(self) -> None:
        """What the hub has not cleared by then stays in the journal, for the next start."""
        if tasks := list(self._clearing.values()):
            for task in (await asyncio.wait(tasks, timeout=_LONGEST_WAIT.total_seconds()))[1]:
                task.cancel()
            await asyncio.wait(tasks)
        self._thread.shutdown()
        self._sql.close()

    @asynccontextmanager
    async def pinned(self, lease_id: str, user: str, key: str, seen: Snapshot) -> AsyncIterator[str]:
        """Checks the fence and keeps the key pinned for the length of the block. Gives the pin's id."""
        pin = await self._join((lease_id, user), key, seen)
        try:
            await self._set(pin, PinDeviceRequest(lease_id=lease_id, holder=user, key=key, pin_id=pin.pin_id))
            yield pin.pin_id
        finally:
            pin.uses -= 1
            if not pin.uses and pin.journaled is None:
                self._forget(pin)
            elif not pin.uses:
                pin.holding = None
                self._start_clearing(pin.pin_id, self._clear(pin))

    def clear_inherited(self, seen: Snapshot) -> None:
        """The last host of this name may be cut off and still relaying, but not past its leases' expiries."""
        for key in seen.states:
            if (pin := seen.session_pin(key)) and self._is_inherited(pin.lab_host, pin.pin_id):
                lease = seen.leases.get(pin.lease_id)
                is_over = lease is None or seen.deadline_of(lease) + _TIME_TO_CUT.total_seconds() < seen.asked_at
                if is_over and key not in self._pins and pin.pin_id not in self._clearing:
                    self._start_clearing(pin.pin_id, self._unpin(key, pin.pin_id))

    def _is_inherited(self, lab_host: str, pin_id: str) -> bool:
        return lab_host == self._hub.name and not pin_id.startswith(self._id_prefix) and pin_id not in self._recovered

    async def _join(self, holding: tuple[str, str], key: str, seen: Snapshot) -> _Pin:
        try:
            async with asyncio.timeout(_LONGEST_WAIT.total_seconds()):
                while (pin := self._pins.get(key)) and pin.holding != holding:
                    await pin.cleared.wait()
        except TimeoutError as error:
            raise Unavailable(f"An earlier session on {key} is still being closed. Try again.") from error
        if pin is None:
            found = seen.session_pin(key)
            if found and self._is_inherited(found.lab_host, found.pin_id):
                pin = _Pin(found.pin_id, key, holding)
            else:
                pin_id = f"{self._id_prefix}/{uuid4()}"
                pin = _Pin(pin_id, key, holding, self._write("INSERT INTO pins VALUES (?, ?)", pin_id, key))
            self._pins[key] = pin
        pin.uses += 1
        return pin

    async def _set(self, pin: _Pin, request: PinDeviceRequest) -> None:
        try:
            if pin.journaled:
                await asyncio.shield(pin.journaled)
            await self._hub.peer.change(self._hub.api.PinDevice, request, None, timeout=_CALL_TIMEOUT)
        except sqlite3.Error as error:
            raise Unavailable(f"The agent cannot write to its state folder, so nothing was sent: {error}.") from error
        except OutcomeUnknown as error:
            raise Unavailable("The hub did not answer, so nothing was sent. Try again.") from error
        except PinConflict as error:
            raise Unavailable(
                f"An earlier session on {pin.key} is still being closed, perhaps by another agent. Try again."
            ) from error

    async def _clear(self, pin: _Pin) -> None:
        await self._unpin(pin.key, pin.pin_id)
        with suppress(sqlite3.Error):  # The next start then unpins it again, which changes nothing.
            await self._write("DELETE FROM pins WHERE pin_id = ?", pin.pin_id)
        self._forget(pin)

    async def _unpin(self, key: str, pin_id: str) -> None:
        request = UnpinDeviceRequest(key=key, pin_id=pin_id)
        while True:
            try:
                await self._hub.peer.change(self._hub.api.UnpinDevice, request, None, timeout=_CALL_TIMEOUT)
            except NotAvailableToYou:
                logs.warning("pin_set_under_another_name", key=key, pin_id=pin_id)
            except BedkeeperError:
                await asyncio.sleep(_RETRY_PAUSE.total_seconds())
                continue
            return

    def _forget(self, pin: _Pin) -> None:
        if self._pins.get(pin.key) is pin:
            del self._pins[pin.key]
        pin.cleared.set()

    def _start_clearing(self, pin_id: str, clearing: Coroutine[Any, Any, None]) -> None:
        self._clearing[pin_id] = task = asyncio.create_task(clearing, context=contextvars.Context())
        task.add_done_callback(exit_on_failure)
        task.add_done_callback(lambda _: self._clearing.pop(pin_id))

    def _write(self, statement: str, *values: str) -> asyncio.Future[object]:
        """In the order of the calls, on one thread."""
        return asyncio.wrap_future(self._thread.submit(self._sql.execute, statement, values))
