"""The async forms of what the client's calls give."""

# To a type checker these are subclasses of the blocking classes, so they have the same data and fit the same arguments.
# mypy: disable-error-code="assignment, misc"

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from bedkeeper import bookings
from bedkeeper.aio.forms import AsyncForm, awaitable, awaitable_as, block, iterable
from bedkeeper.aio.threads import call_soon, run_blocking
from bedkeeper.errors import LeaseLost
from bedkeeper.holding import held_bed, held_lease
from bedkeeper.resources import instruments

if TYPE_CHECKING:
    from bedkeeper.bookings import Booking as _BookingData
    from bedkeeper.holding.held_bed import HeldBed as _HeldBedData
    from bedkeeper.holding.held_lease import Holding as _HoldingData
else:
    _BookingData = _HeldBedData = _HoldingData = object

_Holding = TypeVar("_Holding", bound="Holding")


class Instrument(AsyncForm):
    query = awaitable(instruments.Instrument.query)
    query_bytes = awaitable(instruments.Instrument.query_bytes)
    write = awaitable(instruments.Instrument.write)
    sequence = awaitable(instruments.Instrument.sequence)
    operations = iterable(instruments.Instrument.operations)


class Booking(AsyncForm, _BookingData):
    login = awaitable(bookings.Booking.login)
    power = awaitable(bookings.Booking.power)
    if TYPE_CHECKING:

        async def on(self, bed: str) -> Booking: ...  # type: ignore[override]


Booking.on = awaitable_as(Booking, bookings.Booking.on)


class Holding(AsyncForm, _HoldingData):
    """For `async with`. If the lease is lost, the block is cancelled and `LeaseLost` comes out of it."""

    checkpoint = awaitable(held_lease.Holding.checkpoint)
    fence = awaitable(held_lease.Holding.fence)
    device = block(held_lease.Holding.device)
    release = awaitable(held_lease.Holding.release)
    keep = awaitable(held_lease.Holding.keep)
    mark_lost = awaitable(held_lease.Holding.mark_lost)
    share_deadline = awaitable(held_lease.Holding.share_deadline)

    async def __aenter__(self: _Holding) -> _Holding:
        self._guard = _LossGuard()
        self._blocking.loss_listeners.append(self._guard.tell)
        if lost := self._blocking.lost:
            await self.__aexit__(type(lost), lost, None)
            raise lost
        return self

    async def __aexit__(self, kind: type[BaseException] | None, failure: BaseException | None, trace: object) -> None:
        lost = self._guard.leave()
        await run_blocking(partial(self._blocking.__exit__, kind, failure, trace))
        if lost and isinstance(failure, asyncio.CancelledError):
            raise lost


class HeldBed(Holding, Booking, _HeldBedData):
    keep_after_failure = awaitable(held_bed.HeldBed.keep_after_failure)
    recheck_if_resumed = awaitable(held_bed.HeldBed.recheck_if_resumed)
    instrument = awaitable_as(Instrument, held_bed.HeldBed.instrument)


class _LossGuard:
    """Cancels the task that made it when it is told of a loss, until `leave`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task: Any = asyncio.current_task()
        self._cancelled_for: LeaseLost | None = None
        # Tasks count their cancellations from Python 3.11.
        self._earlier_cancellations = getattr(self._task, "cancelling", lambda: None)()

    def tell(self, loss: LeaseLost) -> None:
        call_soon(self._loop, partial(self._cancel, loss))

    def leave(self) -> LeaseLost | None:
        """The loss that the task was cancelled for, unless something else has cancelled it too."""
        task, self._task = self._task, None
        if self._cancelled_for and self._earlier_cancellations is not None:
            return self._cancelled_for if task.uncancel() <= self._earlier_cancellations else None
        return self._cancelled_for

    def _cancel(self, loss: LeaseLost) -> None:
        if self._task and self._task.cancel():
            self._cancelled_for = loss
