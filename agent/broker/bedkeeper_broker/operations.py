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
    RequestIdReused,
    Unavailable,
    UnderMaintenance,
)
from bedkeeper_broker import rules
from bedkeeper_broker.device_queue import RETRY_PAUSE, Dependencies, DeviceQueue
from bedkeeper_broker.instruments import InstrumentRegistry
from bedkeeper_broker.journal import Journal, ShortLease
from bedkeeper_broker.sending import PreparedOperation, command_unknown
from bedkeeper_common.arguments import checked_duration, checked_text
from bedkeeper_common.callers import Caller
from bedkeeper_common.request_ids import RequestKey, refusal_in, request_key, reused
from bedkeeper_common.tasks import to_completion

_MOST_WAITING = 1000
_MAX_STATION = 128
# A short lease is released as soon as its work is done, so its length matters only while the broker is down.
_SHORT_LEASE_MARGIN, _LONGEST_SHORT_LEASE = timedelta(seconds=30), timedelta(hours=1)


async def execute(request: ExecuteRequest, registry: InstrumentRegistry, caller: Caller) -> ExecuteResponse:
    key, journal = request_key(caller, request.request_id or str(uuid4()), request), registry.dependencies.journal
    try:
        return await _execute_in_queue(request, key, registry, caller)
    except Refused as refusal:
        if key.keeps_refusal:
            await journal.keep_refusal(key, refusal)
            if (answer := await _earlier_answer(journal, key)) is not None:
                return answer
        raise


async def _earlier_answer(journal: Journal, key: RequestKey) -> ExecuteResponse | None:
    if (earlier := await journal.earlier(key.caller, key.request_id)) is None:
        return None
    if not earlier.digest:
        raise RequestIdReused("This request id was used long ago, and its answer has been deleted. Use a new id.")
    if earlier.digest != key.digest:
        raise reused()
    if earlier.answer is None:
        raise refusal_in(earlier.refusal) if earlier.refusal else command_unknown(earlier.trouble)
    return earlier.answer


async def _execute_in_queue(
    request: ExecuteRequest, key: RequestKey, registry: InstrumentRegistry, caller: Caller
) -> ExecuteResponse:
    instrument = await registry.find(request.device)
    queue, dependencies = registry.queue_of(instrument.key), registry.dependencies
    rules.require_sendable(request.commands, instrument)
    timeout = checked_duration(request.timeout if request.HasField("timeout") else instrument.timeout, "timeout")
    if timeout > LONGEST_TIMEOUT or queue.waiting >= _MOST_WAITING:
        raise LimitExceeded(
            f"A timeout is at most 10 minutes, and a device's queue holds {_MOST_WAITING:,} operations."
        )
    station = checked_text(request.station, "station", _MAX_STATION)
    operation = Operation(request_id=key.request_id, user=caller.name, acted_by=caller.user.acted_by, station=station)
    prepared = PreparedOperation(instrument, request.commands, timeout, operation, key.digest)
    queue.waiting += 1
    try:
        async with queue.lock:
            # Checked under the lock, where no duplicate of this request can be in progress.
            if (answer := await _earlier_answer(dependencies.journal, key)) is not None:
                return answer
            await dependencies.journal.require_room(caller.name)
            return await to_completion(_send(prepared, request.lease_id, queue, dependencies, caller))
    finally:
        queue.waiting -= 1


async def _send(
    prepared: PreparedOperation, lease_id: str, queue: DeviceQueue, dependencies: Dependencies, caller: Caller
) -> ExecuteResponse:
    instrument, open_resource = prepared.instrument, dependencies.open_resources.of(prepared.instrument.resource)
    is_read = rules.are_listed_reads(prepared.commands, instrument)
    if is_read and instrument.access == ACCESS_SHARED_READ:
        return await prepared.send_to(open_resource, dependencies.journal)
    view = await dependencies.leases.read(instrument.key, lease_id)
    lease, is_leased = view.lease, instrument.key in view.lease.keys
    if view.state.purpose == PURPOSE_MAINTENANCE and view.state.lease_id != lease.lease_id:
        if is_read:
            return await prepared.send_to(open_resource, dependencies.journal)
        if not is_leased:
            holder = view.holder_as_seen_by(caller)
            raise UnderMaintenance(
                f"{instrument.names[0]} is under maintenance by {holder or 'another user'}. Nothing was sent.",
                key=instrument.key,
                holder=holder,
            )
    if is_leased:
        return await _with_lease(lease, prepared, queue, caller, is_short=False).send_to(
            open_resource, dependencies.journal
        )
    if instrument.access != ACCESS_TIME_SHARED:
        raise FencingStale(f"This command needs your lease on {instrument.names[0]}. Book it first. Nothing was sent.")
    if queue.pin and queue.pin.is_short:
        await queue.release_pin()
    return await _send_with_short_lease(prepared, queue, dependencies, caller)


async def _send_with_short_lease(
    prepared: PreparedOperation, queue: DeviceQueue, dependencies: Dependencies, caller: Caller
) -> ExecuteResponse:
    asked, open_resource = (
        ShortLease(caller.user, _short_lease_request(prepared)),
        dependencies.open_resources.of(prepared.instrument.resource),
    )
    await dependencies.journal.add_short_lease(asked)
    try:
        short = await _acquire(asked.request, dependencies, caller)
    except Refused:
        await dependencies.journal.remove_short_lease(asked)
        raise
    try:
        return await _with_lease(short, prepared, queue, caller, is_short=True).send_to(
            open_resource, dependencies.journal
        )
    finally:
        with suppress(BedkeeperError):  # The queue's watch retries, or else the registry does.
            if queue.pin and queue.pin.lease_id == short.lease_id:
                await queue.release_pin(is_finished=True)
            else:
                await dependencies.leases.release(prepared.instrument.key, short.lease_id)
            await dependencies.journal.remove_short_lease(asked)


def _with_lease(
    lease: Lease, prepared: PreparedOperation, queue: DeviceQueue, caller: Caller, *, is_short: bool
) -> PreparedOperation:
    prepared.operation.lease_id, prepared.operation.purpose = lease.lease_id, lease.purpose
    prepared.operation.station = prepared.operation.station or lease.station
    return replace(prepared, fence=partial(queue.fence, prepared.instrument, lease, caller, is_short=is_short))


def _short_lease_request(prepared: PreparedOperation) -> AcquireLeaseRequest:
    length = min(4 * len(prepared.commands) * prepared.timeout + _SHORT_LEASE_MARGIN, _LONGEST_SHORT_LEASE)
    return AcquireLeaseRequest(
        keys=KeySet(keys=[prepared.instrument.key]),
        duration=to_duration(length),
        station=prepared.operation.station,
        request_id=str(uuid4()),
    )


async def _acquire(request: AcquireLeaseRequest, dependencies: Dependencies, caller: Caller) -> Lease:
    has_lost_an_answer = False
    give_up_at = time.monotonic() + _SHORT_LEASE_MARGIN.total_seconds()
    while True:
        try:
            return await dependencies.leases.acquire(request, caller.ticket, has_lost_an_answer=has_lost_an_answer)
        except (Unavailable, OutcomeUnknown) as error:
            # A grant whose answer was lost would keep everyone off the device until it expired.
            has_lost_an_answer = has_lost_an_answer or isinstance(error, OutcomeUnknown)
            if not has_lost_an_answer or time.monotonic() > give_up_at:
                raise Unavailable("The lease service did not answer, so nothing was sent. Try again.") from error
        await asyncio.sleep(RETRY_PAUSE.total_seconds())
