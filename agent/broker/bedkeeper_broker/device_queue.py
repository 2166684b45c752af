"""One instrument's queue, and the pin that keeps the next holder out until the last one's commands are over."""

import asyncio
import contextvars
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import timedelta
from uuid import uuid4

from bedkeeper.api.broker.v1.broker_service_pb2 import Operation
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import KeyState, Lease
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.errors import (
    BedkeeperError,
    NotFound,
    OutcomeUnknown,
    PinConflict,
    Refused,
    RequestIdReused,
    Unavailable,
)
from bedkeeper_broker import rules
from bedkeeper_broker.journal import Journal, Pin, ShortLease
from bedkeeper_broker.open_resources import Ports
from bedkeeper_broker.sending import Sending
from bedkeeper_common import logs
from bedkeeper_common.callers import Caller
from bedkeeper_common.peers import Peer
from bedkeeper_common.tasks import exit_on_failure, to_completion

RETRY_PAUSE = timedelta(milliseconds=500)
_WATCH_FOR = timedelta(hours=1)


class LeaseCalls:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.api = LeaseServiceStub(peer.channel)

    async def lease(self, lease_id: str, caller: Caller) -> Lease:
        return (await self.peer.read(self.api.GetLease, api.GetLeaseRequest(lease_id=lease_id), caller)).lease

    async def release(self, lease_id: str, caller: Caller) -> None:
        with suppress(Refused):
            await self.peer.change(self.api.ReleaseLease, api.ReleaseLeaseRequest(lease_id=lease_id), caller)

    async def state_of(self, key: str, caller: Caller) -> KeyState:
        found = await self.peer.read(self.api.ListKeys, api.ListKeysRequest(prefixes=[key], page_size=1), caller)
        return next((state for state in found.keys if state.key == key), KeyState())


@dataclass(frozen=True)
class Workshop:
    """What all lanes share."""

    journal: Journal
    ports: Ports
    leases: LeaseCalls


class Lane:
    def __init__(self, key: str, shop: Workshop) -> None:
        # First come, first served. Whoever has it may call the methods below.
        self.queue = asyncio.Lock()
        self.waiting = 0
        self.pin: Pin | None = None
        self._key = key
        self._shop = shop
        self._watch: asyncio.Task[None] | None = None
        # The safe state has been tried for this pin, and why it failed if it did.
        self._safe_state_trouble: str | None = None

    async def fence(self, instrument: Instrument, lease_id: str, caller: Caller, *, is_short: bool = False) -> int:
        """Checks and pins in one step, so however long this process then pauses, nobody else gets the device."""
        leases = self._shop.leases
        try:
            if self.pin and self.pin.lease_id != lease_id:
                check = api.CheckFenceRequest(lease_id=lease_id, keys=[self._key])
                await leases.peer.read(leases.api.CheckFence, check, caller)
                await self.settle()  # An admin's override has come before the last holder's pin has gone.
            elif self.pin and self.pin.user.name != caller.name and await self._has_let_go(self.pin):
                await self.settle()  # It has been transferred, and the watch has not had its turn yet.
            if self.pin:
                with suppress(PinConflict):
                    return await self._repeat_pin(self.pin, caller)
                await self._forget(self.pin)  # An admin has cleared it.
            pin = Pin(str(uuid4()), lease_id, is_short, caller.user, instrument)
            await self._shop.journal.add_pin(pin)
            self.adopt(pin)
            try:
                return await self._repeat_pin(pin, caller)
            except Refused:
                await self._forget(pin)
                raise
        except OutcomeUnknown as error:
            raise Unavailable("The lease service did not answer, so nothing was sent. Try again.") from error

    def adopt(self, pin: Pin) -> None:
        self.pin, self._safe_state_trouble = pin, None
        self._watch = asyncio.create_task(self._outlast(pin), context=contextvars.Context())
        self._watch.add_done_callback(exit_on_failure)

    async def settle(self, *, is_orderly: bool = False) -> None:
        """Unpins, after the safe state unless its holder released it. `is_orderly`: a short lease's work is done."""
        if (pin := self.pin) is None:
            return
        leases, caller = self._shop.leases, Caller(pin.user)
        if is_orderly:
            self._safe_state_trouble = ""
        if self._safe_state_trouble is None:
            self._safe_state_trouble = await self._make_safe(pin) if await self._needs_safe_state(pin) else ""
        if trouble := self._safe_state_trouble:
            reason = f"its safe state failed, so it may still be live: {trouble}"[:1000]
            freeze = api.FreezeKeysRequest(keys=[self._key], reason=reason, request_id=pin.pin_id)
            with suppress(RequestIdReused):  # It was frozen before a restart, in other words.
                await leases.peer.change(leases.api.FreezeKeys, freeze, caller)
        await leases.peer.change(leases.api.UnpinKeys, api.UnpinKeysRequest(pin_id=pin.pin_id), caller)
        if pin.is_short:
            await leases.release(pin.lease_id, caller)
        await self._forget(pin)

    async def give_back(self, asked: ShortLease) -> None:
        """Ends a short lease that may have been granted. Repeating its request is what finds it."""
        leases, caller = self._shop.leases, Caller(asked.user, has_lost_an_answer=True)
        with suppress(Refused):
            granted = await leases.peer.change(leases.api.AcquireLease, asked.request, caller)
            await leases.release(granted.lease.lease_id, caller)
        await self._shop.journal.remove_short_lease(asked)

    async def stop(self) -> None:
        """The pin stays, for the next start."""
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])

    async def _repeat_pin(self, pin: Pin, caller: Caller) -> int:
        leases, request = (
            self._shop.leases,
            api.PinKeysRequest(lease_id=pin.lease_id, pin_id=pin.pin_id, keys=[self._key]),
        )
        return (await leases.peer.change(leases.api.PinKeys, request, caller)).tokens[self._key]

    async def _forget(self, pin: Pin) -> None:
        await self._shop.journal.remove_pin(pin)
        self.pin = None
        if self._watch:
            self._watch.cancel()

    async def _has_let_go(self, pin: Pin) -> bool:
        return rules.has_let_go(await self._shop.leases.lease(pin.lease_id, Caller(pin.user)), pin.user.name)

    async def _needs_safe_state(self, pin: Pin) -> bool:
        leases, caller = self._shop.leases, Caller(pin.user)
        # If the pin never arrived, nothing was sent. If an admin has cleared it, the device may be someone else's.
        if pin.pin_id not in (each.pin_id for each in (await leases.state_of(self._key, caller)).pins):
            return False
        return pin.is_short or rules.needs_safe_state(await leases.lease(pin.lease_id, caller), caller.name)

    async def _make_safe(self, pin: Pin) -> str:
        instrument = pin.instrument
        if not (commands := rules.safe_state_of(instrument)):
            return ""
        operation = Operation(request_id=str(uuid4()), user="service:broker", lease_id=pin.lease_id)
        port = self._shop.ports.of(instrument.resource)
        try:
            rules.require_sendable(commands, instrument)
            sending = Sending(instrument, commands, instrument.timeout.ToTimedelta(), operation, "", is_urgent=True)
            await sending.through(port, self._shop.journal)
        except BedkeeperError as error:
            logs.warning("safe_state_failed", key=self._key, reason=error.reason)
            return error.message
        return ""

    async def _outlast(self, pin: Pin) -> None:
        while self.pin is pin:
            try:
                # A short lease's operation has the queue, so this gets it only if that has failed to settle.
                if not pin.is_short:
                    await self._until_let_go(pin)
                async with self.queue:
                    if self.pin is pin:
                        await to_completion(self.settle())
            except BedkeeperError:
                await asyncio.sleep(RETRY_PAUSE.total_seconds())

    async def _until_let_go(self, pin: Pin) -> None:
        leases, caller = self._shop.leases, Caller(pin.user)
        request = api.WatchEventsRequest(lease_id=pin.lease_id)
        # The first message says that the watch has begun, so no change falls between a read and the next message.
        async with aclosing(leases.peer.follow(leases.api.WatchEvents, request, caller, lasting=_WATCH_FOR)) as news:
            async for _ in news:
                try:
                    if await self._has_let_go(pin):
                        return
                except NotFound:
                    return
        raise Unavailable("The watch has ended.")
