"""One instrument's queue, and the pin that keeps the next holder out until the last one's commands are over."""

import asyncio
import contextvars
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import timedelta
from uuid import uuid4

from bedkeeper.api.broker.v1.broker_service_pb2 import Operation
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.shares import colleagues_of
from bedkeeper.errors import (
    BedkeeperError,
    OutcomeUnknown,
    PinConflict,
    Refused,
    Unavailable,
)
from bedkeeper_broker import rules
from bedkeeper_broker.journal import Journal, Pin, ShortLease
from bedkeeper_broker.lease_client import LeaseClient
from bedkeeper_broker.open_resources import OpenResources
from bedkeeper_broker.sending import PreparedOperation
from bedkeeper_common import logs
from bedkeeper_common.callers import Caller
from bedkeeper_common.tasks import exit_on_failure, to_completion

RETRY_PAUSE = timedelta(milliseconds=500)


@dataclass(frozen=True)
class Dependencies:
    """What all device queues share."""

    journal: Journal
    open_resources: OpenResources
    leases: LeaseClient


class DeviceQueue:
    def __init__(self, key: str, dependencies: Dependencies) -> None:
        # First come, first served. Whoever holds it may call the methods below.
        self.lock = asyncio.Lock()
        self.waiting = 0
        self.pin: Pin | None = None
        self._key = key
        self._dependencies = dependencies
        self._watch: asyncio.Task[None] | None = None
        # None until the safe state has been tried for this pin. Then why it failed, or empty.
        self._safe_state_error: str | None = None

    async def fence(self, instrument: Instrument, lease: Lease, caller: Caller, *, is_short: bool = False) -> int:
        """Checks and pins in one step, so however long this process then pauses, nobody else gets the device."""
        leases, lease_id = self._dependencies.leases, lease.lease_id
        # A colleague's pin is the holder's, so that the end of a share does not switch the holder's device off.
        holder = User(name=lease.holder) if caller.name in colleagues_of(lease) else caller.user
        try:
            if self.pin and self.pin.lease_id != lease_id:
                await leases.check(self._key, lease_id, caller.name)
                await self.release_pin()  # An admin's override has come before the last holder's pin has gone.
            elif self.pin and self.pin.user.name != holder.name and await self._no_longer_holds(self.pin):
                await self.release_pin()  # It has been transferred, and the watch has not noticed yet.
            if self.pin:
                with suppress(PinConflict):
                    return await leases.pin(self.pin, caller.name)
                await self._remove_pin(self.pin)  # An admin has cleared it.
            pin = Pin(str(uuid4()), lease_id, is_short, holder, instrument)
            await self._dependencies.journal.add_pin(pin)
            self.watch_pin(pin)
            try:
                return await leases.pin(pin, caller.name)
            except Refused:
                await self._remove_pin(pin)
                raise
        except OutcomeUnknown as error:
            raise Unavailable("The lease service did not answer, so nothing was sent. Try again.") from error

    def watch_pin(self, pin: Pin) -> None:
        self.pin, self._safe_state_error = pin, None
        self._watch = asyncio.create_task(self._release_pin_after_lease(pin), context=contextvars.Context())
        self._watch.add_done_callback(exit_on_failure)

    async def release_pin(self, *, is_finished: bool = False) -> None:
        """Unpins. The safe state is sent first, unless the holder released the lease or its operation finished."""
        if (pin := self.pin) is None:
            return
        leases = self._dependencies.leases
        if is_finished:
            self._safe_state_error = ""
        if self._safe_state_error is None:
            self._safe_state_error = await self._make_safe(pin) if await self._needs_safe_state(pin) else ""
        trouble = self._safe_state_error
        await leases.unpin(pin, trouble and f"its safe state failed, so it may still be live: {trouble}"[:1000])
        if pin.is_short:
            await leases.release(self._key, pin.lease_id)
        await self._remove_pin(pin)

    async def release_short_lease(self, asked: ShortLease) -> None:
        await self._dependencies.leases.undo(asked)
        await self._dependencies.journal.remove_short_lease(asked)

    async def stop(self) -> None:
        """The pin stays, for the next start."""
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])

    async def _remove_pin(self, pin: Pin) -> None:
        await self._dependencies.journal.remove_pin(pin)
        self.pin = None
        if self._watch:
            self._watch.cancel()

    async def _no_longer_holds(self, pin: Pin) -> bool:
        """Also if a restore has lost the lease."""
        view = await self._dependencies.leases.read(self._key, pin.lease_id)
        return rules.no_longer_holds(view.lease, pin.user.name)

    async def _needs_safe_state(self, pin: Pin) -> bool:
        view = await self._dependencies.leases.read(self._key, pin.lease_id)
        # If an admin has cleared the pin, the device may be someone else's. If it never arrived, nothing was sent, but
        # after a restore a pin that did arrive is just as unknown.
        is_pinned = any(each.pin_id == pin.pin_id for each in view.state.pins)
        if not (is_pinned or await self._dependencies.leases.may_have_lost(pin)):
            return False
        return pin.is_short or rules.needs_safe_state(view.lease, pin.user.name)

    async def _make_safe(self, pin: Pin) -> str:
        instrument = pin.instrument
        if not (commands := rules.safe_state_of(instrument)):
            return ""
        operation = Operation(request_id=str(uuid4()), user="service:broker", lease_id=pin.lease_id)
        open_resource = self._dependencies.open_resources.of(instrument.resource)
        try:
            rules.require_sendable(commands, instrument)
            prepared = PreparedOperation(
                instrument, commands, instrument.timeout.ToTimedelta(), operation, "", is_safe_state=True
            )
            await prepared.send_to(open_resource, self._dependencies.journal)
        except BedkeeperError as error:
            logs.warning("safe_state_failed", key=self._key, reason=error.reason)
            return error.message
        return ""

    async def _release_pin_after_lease(self, pin: Pin) -> None:
        while self.pin is pin:
            try:
                # A short lease's operation holds the lock, so this runs only if the operation failed to unpin.
                if not pin.is_short:
                    await self._wait_for_lease_end(pin)
                async with self.lock:
                    if self.pin is pin:
                        await to_completion(self.release_pin())
            except BedkeeperError:
                await asyncio.sleep(RETRY_PAUSE.total_seconds())

    async def _wait_for_lease_end(self, pin: Pin) -> None:
        async with aclosing(self._dependencies.leases.watch(self._key)) as changes:
            async for _ in changes:
                if await self._no_longer_holds(pin):
                    return
        raise Unavailable("The watch has ended.")
