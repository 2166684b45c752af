"""Takes an operation through its instrument's queue, under the lease that its access mode needs."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from uuid import uuid4

from bedkeeper.api.broker.v1.broker_service_pb2 import ExecuteRequest, ExecuteResponse, Operation
from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_SHARED_READ, ACCESS_TIME_SHARED
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, KeySet, Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest
from bedkeeper.contract.limits import LONGEST_TIMEOUT
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import (
    BedkeeperError,
    FencingStale,
    LimitExceeded,
    OutcomeUnknown,
    Refused,
    Unavailable,
    UnderMaintenance,
)
from bedkeeper_broker import rules
from bedkeeper_broker.device_queue import RETRY_PAUSE, Lane, Workshop
from bedkeeper_broker.instruments import Rack
from bedkeeper_broker.journal import Journal, ShortLease
from bedkeeper_broker.sending import Sending, unknown
from bedkeeper_common.arguments import checked_duration, checked_text
from bedkeeper_common.callers import Caller
from bedkeeper_common.request_ids import RequestKey, refusal_in, request_key, reused
from bedkeeper_common.tasks import to_completion

_MOST_WAITING = 1000
_MAX_STATION = 128
# A short lease is released as soon as its work is done, so its length matters only while the broker is down.
_SHORT_LEASE_MARGIN, _LONGEST_SHORT_LEASE = timedelta(seconds=30), timedelta(hours=1)


async def execute(request: ExecuteRequest, rack: Rack, caller: Caller) -> ExecuteResponse:
    key, journal = request_key(caller, request.request_id or str(uuid4()), request), rack.shop.journal
    try:
        return await _in_turn(request, key, rack, caller)
    except Refused as refusal:
        if key.keeps_refusal:
            await journal.keep_refusal(key, refusal)
            if (answer := await _earlier_answer(journal, key)) is not None:
                return answer
        raise


async def _earlier_answer(journal: Journal, key: RequestKey) -> ExecuteResponse | None:
    if (earlier := await journal.earlier(key.caller, key.request_id)) is None:
        return None
    if earlier.digest != key.digest:
        raise reused()
    if earlier.answer is None:
        raise refusal_in(earlier.refusal) if earlier.refusal else unknown(earlier.trouble)
    return earlier.answer


async def _in_turn(request: ExecuteRequest, key: RequestKey, rack: Rack, caller: Caller) -> ExecuteResponse:
    instrument = await rack.find(request.device)
    lane, shop = rack.lane(instrument.key), rack.shop
    rules.require_sendable(request.commands, instrument)
    timeout = checked_duration(request.timeout if request.HasField("timeout") else instrument.timeout, "timeout")
    if timeout > LONGEST_TIMEOUT or lane.waiting >= _MOST_WAITING:
        raise LimitExceeded(
            f"A timeout is at most 10 minutes, and a device's queue holds {_MOST_WAITING:,} operations."
        )
    station = checked_text(request.station, "station", _MAX_STATION)
    operation = Operation(request_id=key.request_id, user=caller.name, station=station)
    sending = Sending(instrument, request.commands, timeout, operation, key.digest)
    lane.waiting += 1
    try:
        async with lane.queue:
            # Here, where no twin of it can still be on its way.
            if (answer := await _earlier_answer(shop.journal, key)) is not None:
                return answer
            return await to_completion(_send(sending, request.lease_id, lane, shop, caller))
    finally:
        lane.waiting -= 1


async def _send(sending: Sending, lease_id: str, lane: Lane, shop: Workshop, caller: Caller) -> ExecuteResponse:
    instrument, port = sending.instrument, shop.ports.of(sending.instrument.resource)
    is_read = rules.are_listed_reads(sending.commands, instrument)
    if is_read and instrument.access == ACCESS_SHARED_READ:
        return await sending.through(port, shop.journal)
    lease = await shop.leases.lease(lease_id, caller) if lease_id else Lease()
    is_leased = instrument.key in lease.keys
    if is_read or not is_leased:
        state = await shop.leases.state_of(instrument.key, caller)
        if state.purpose == PURPOSE_MAINTENANCE and state.lease_id != lease.lease_id:
            if is_read:
                return await sending.through(port, shop.journal)
            raise UnderMaintenance(
                f"{instrument.names[0]} is under maintenance by {state.holder or 'another user'}. Nothing was sent.",
                key=instrument.key,
                holder=state.holder,
            )
    if is_leased:
        return await _under(lease, sending, lane, caller, is_short=False).through(port, shop.journal)
    if instrument.access != ACCESS_TIME_SHARED:
        raise FencingStale(f"This command needs your lease on {instrument.names[0]}. Book it first. Nothing was sent.")
    if lane.pin and lane.pin.is_short:
        await lane.settle()
    return await _under_short_lease(sending, lane, shop, caller)


async def _under_short_lease(sending: Sending, lane: Lane, shop: Workshop, caller: Caller) -> ExecuteResponse:
    asked, port = ShortLease(caller.user, _short_lease_request(sending)), shop.ports.of(sending.instrument.resource)
    await shop.journal.add_short_lease(asked)
    try:
        short = await _acquire(asked.request, shop, caller)
    except Refused:
        await shop.journal.remove_short_lease(asked)
        raise
    try:
        return await _under(short, sending, lane, caller, is_short=True).through(port, shop.journal)
    finally:
        with suppress(BedkeeperError):  # The lane's watch goes on trying, or else the rack does.
            if lane.pin and lane.pin.lease_id == short.lease_id:
                await lane.settle(is_orderly=True)
            else:
                await shop.leases.release(short.lease_id, caller)
            await shop.journal.remove_short_lease(asked)


def _under(lease: Lease, sending: Sending, lane: Lane, caller: Caller, *, is_short: bool) -> Sending:
    sending.operation.lease_id, sending.operation.purpose = lease.lease_id, lease.purpose
    sending.operation.station = sending.operation.station or lease.station
    return replace(sending, fence=partial(lane.fence, sending.instrument, lease.lease_id, caller, is_short=is_short))


def _short_lease_request(sending: Sending) -> AcquireLeaseRequest:
    length = min(4 * len(sending.commands) * sending.timeout + _SHORT_LEASE_MARGIN, _LONGEST_SHORT_LEASE)
    return AcquireLeaseRequest(
        keys=KeySet(keys=[sending.instrument.key]),
        duration=to_duration(length),
        station=sending.operation.station,
        note="for one operation",
        request_id=str(uuid4()),
    )


async def _acquire(request: AcquireLeaseRequest, shop: Workshop, caller: Caller) -> Lease:
    caller = replace(caller, has_lost_an_answer=False)
    give_up_at = time.monotonic() + _SHORT_LEASE_MARGIN.total_seconds()
    while True:
        try:
            return (await shop.leases.peer.change(shop.leases.api.AcquireLease, request, caller)).lease
        except (Unavailable, OutcomeUnknown) as error:
            # A grant whose answer was lost would keep everyone off the device until it expired.
            caller = replace(caller, has_lost_an_answer=caller.has_lost_an_answer or isinstance(error, OutcomeUnknown))
            if not caller.has_lost_an_answer or time.monotonic() > give_up_at:
                raise Unavailable("The lease service did not answer, so nothing was sent. Try again.") from error
        await asyncio.sleep(RETRY_PAUSE.total_seconds())
