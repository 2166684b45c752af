"""One pin for all the uses of a device. It is journaled before the hub has it, and until the hub has cleared it."""

import asyncio
import contextvars
import sqlite3
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import uuid4

from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import PinDeviceRequest, UnpinDeviceRequest
from bedkeeper.contract.times import format_utc
from bedkeeper.errors import BedkeeperError, NotAvailableToYou, OutcomeUnknown, PinConflict, Unavailable
from bedkeeper_agent.guard.snapshot import Snapshot
from bedkeeper_agent.hub import Hub
from bedkeeper_common import logs
from bedkeeper_common.sqlite_thread import SqliteThread
from bedkeeper_common.tasks import exit_on_failure

_RETRY_PAUSE = timedelta(milliseconds=500)
_CALL_TIMEOUT = _LONGEST_WAIT = timedelta(seconds=5)
# For the last host of this name to have cut its sessions, once their lease had run out by its own clock.
_TIME_TO_CUT = timedelta(seconds=10)
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS pins (pin_id TEXT PRIMARY KEY, key TEXT NOT NULL);
    -- Those that would outlive this process. After its id, the columns are the fields of _Command.
    CREATE TABLE IF NOT EXISTS commands (
        command_id TEXT NOT NULL,
        pin_id TEXT NOT NULL,
        key TEXT NOT NULL,
        lease_id TEXT NOT NULL,
        user TEXT NOT NULL,
        began_at TEXT NOT NULL
    );
"""
_PINS = "SELECT pin_id, key FROM pins UNION SELECT pin_id, key FROM commands"
_OLDEST_COMMANDS = "SELECT pin_id, key, lease_id, user, min(began_at) FROM commands GROUP BY pin_id, user"


@dataclass(frozen=True)
class _Command:
    pin_id: str
    key: str
    lease_id: str
    user: str
    began_at: str

    def warning(self, *, hides_holders: bool) -> str:
        who = f"the holder of lease {self.lease_id}" if hides_holders else self.user
        return (
            f"A command that {who} began on {self.key} at {self.began_at} may still be running, since the agent "
            "died while it was open. `bedkeeper sessions` lists the commands"
        )


@dataclass(eq=False)
class _Pin:
    pin_id: str
    key: str
    # Its holder and their colleagues share the pin. None once the pin is being cleared.
    lease_id: str | None
    # None for a pin that the last host of this name set.
    journaled: asyncio.Future[Any] | None = None
    uses: int = 0
    freeze_reason: str = ""
    cleared: asyncio.Event = field(default_factory=asyncio.Event)


class SessionPins:
    """Open it only with the state folder locked: it takes the pins in the journal for those of a dead process."""

    def __init__(self, hub: Hub, journal: Path) -> None:
        self._hub = hub
        self._sql = SqliteThread(journal, _SCHEMA)
        self._id_prefix = str(uuid4())
        self._pins: dict[str, _Pin] = {}
        self._clearing: dict[str, asyncio.Task[None]] = {}
        self._recovered: dict[str, str] = dict(self._sql.connection.execute(_PINS))
        # A command that the dead process left open counts as a use of its pin, while its user has the device.
        self._orphans: dict[_Command, _Pin] = {}
        commands = [_Command(*row) for row in self._sql.connection.execute(_OLDEST_COMMANDS)]
        for pin_id, key in self._recovered.items():
            self._pins[key] = pin = _Pin(pin_id, key, None)
            if left_open := [each for each in commands if each.pin_id == pin_id]:
                pin.lease_id, pin.uses = left_open[0].lease_id, len(left_open)
                pin.journaled = asyncio.get_running_loop().create_future()
                pin.journaled.set_result(None)
                self._orphans |= dict.fromkeys(left_open, pin)
            else:
                self._start_clearing(pin_id, self._clear(pin))

    async def close(self) -> None:
        """What the hub has not cleared by then stays in the journal, for the next start."""
        if tasks := list(self._clearing.values()):
            for task in (await asyncio.wait(tasks, timeout=_LONGEST_WAIT.total_seconds()))[1]:
                task.cancel()
            await asyncio.wait(tasks)
        self._sql.close()

    @asynccontextmanager
    async def pinned(self, lease_id: str, user: str, key: str, seen: Snapshot) -> AsyncIterator[str]:
        """Checks the fence and keeps the key pinned for the length of the block. Gives the pin's id."""
        pin = await self._join(lease_id, key, seen)
        try:
            await self._set(pin, PinDeviceRequest(lease_id=lease_id, holder=user, key=key, pin_id=pin.pin_id))
            yield pin.pin_id
        finally:
            self._leave(pin)

    async def note_command(self, command_id: str, lease_id: str, user: str, key: str) -> None:
        """Only while the key is `pinned`."""
        began_at = format_utc(datetime.now(UTC))
        command = _Command(self._pins[key].pin_id, key, lease_id, user, began_at)
        try:
            await self._sql.run("INSERT INTO commands VALUES (?, ?, ?, ?, ?, ?)", command_id, *astuple(command))
        except sqlite3.Error as error:
            raise _cannot_write(error) from error

    def forget_command(self, command_id: str) -> None:
        """If this write fails, the row goes with its pin."""
        self._sql.start("DELETE FROM commands WHERE command_id = ?", command_id)

    def freeze_for_orphans(self, seen: Snapshot) -> None:
        """Nothing can stop such a command, or prove that it has stopped. So a freeze takes the place of its cut."""
        for command, pin in list(self._orphans.items()):
            standing = seen.session_pin(pin.key)
            if seen.why_not(command.lease_id, command.user, pin.key) or not standing or standing.pin_id != pin.pin_id:
                # The hub ignores this for a pin that an admin has cleared.
                pin.freeze_reason = command.warning(hides_holders=seen.answer.hides_holders)
                del self._orphans[command]
                self._leave(pin)

    def clear_inherited(self, seen: Snapshot) -> None:
        """The last host of this name may be cut off and still relaying, but not past its leases' expiries."""
        for key in seen.states:
            if (pin := seen.session_pin(key)) and self._is_inherited(pin.lab_host, pin.pin_id):
                lease = seen.leases.get(pin.lease_id)
                is_over = lease is None or seen.deadline_of(lease) + _TIME_TO_CUT.total_seconds() < seen.asked_at
                if is_over and key not in self._pins and pin.pin_id not in self._clearing:
                    self._start_clearing(pin.pin_id, self._unpin(key, pin.pin_id))

    def _leave(self, pin: _Pin) -> None:
        pin.uses -= 1
        if not pin.uses and pin.journaled is None:
            self._forget(pin)
        elif not pin.uses:
            pin.lease_id = None
            self._start_clearing(pin.pin_id, self._clear(pin))

    def _is_inherited(self, lab_host: str, pin_id: str) -> bool:
        return lab_host == self._hub.name and not pin_id.startswith(self._id_prefix) and pin_id not in self._recovered

    async def _join(self, lease_id: str, key: str, seen: Snapshot) -> _Pin:
        try:
            async with asyncio.timeout(_LONGEST_WAIT.total_seconds()):
                while (pin := self._pins.get(key)) and pin.lease_id != lease_id:
                    await pin.cleared.wait()
        except TimeoutError as error:
            raise Unavailable(f"An earlier session on {key} is still being closed. Try again.") from error
        if pin is None:
            found = seen.session_pin(key)
            if found and self._is_inherited(found.lab_host, found.pin_id):
                pin = _Pin(found.pin_id, key, lease_id)
            else:
                pin_id = f"{self._id_prefix}/{uuid4()}"
                pin = _Pin(pin_id, key, lease_id, self._sql.run("INSERT INTO pins VALUES (?, ?)", pin_id, key))
            self._pins[key] = pin
        pin.uses += 1
        return pin

    async def _set(self, pin: _Pin, request: PinDeviceRequest) -> None:
        try:
            if pin.journaled:
                await asyncio.shield(pin.journaled)
            await self._hub.peer.change(self._hub.api.PinDevice, request, None, timeout=_CALL_TIMEOUT)
        except sqlite3.Error as error:
            raise _cannot_write(error) from error
        except OutcomeUnknown as error:
            raise Unavailable("The hub did not answer, so nothing was sent. Try again.") from error
        except PinConflict as error:
            raise Unavailable(
                f"An earlier session on {pin.key} is still being closed, perhaps by another agent. Try again."
            ) from error

    async def _clear(self, pin: _Pin) -> None:
        await self._unpin(pin.key, pin.pin_id, pin.freeze_reason)
        with suppress(sqlite3.Error):  # The next start then unpins it again, which changes nothing.
            await self._sql.run("DELETE FROM commands WHERE pin_id = ?", pin.pin_id)
            await self._sql.run("DELETE FROM pins WHERE pin_id = ?", pin.pin_id)
        self._forget(pin)

    async def _unpin(self, key: str, pin_id: str, freeze_reason: str = "") -> None:
        request = UnpinDeviceRequest(key=key, pin_id=pin_id, freeze_reason=freeze_reason)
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


def _cannot_write(error: sqlite3.Error) -> Unavailable:
    return Unavailable(f"The agent cannot write to its state folder, so nothing was sent: {error}.")
