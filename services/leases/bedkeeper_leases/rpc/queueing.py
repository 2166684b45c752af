"""The RPCs of the queue."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.contract.limits import DEFAULT_WAIT
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.callers import Caller, Load, allow
from bedkeeper_leases.acquire_requests import acquire_command
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.commands import Leave
from bedkeeper_leases.queue_positions import positions_in
from bedkeeper_leases.rpc.base import ACQUIRING_SERVICES, HOLDING_SERVICES, Servicer, page_for
from bedkeeper_leases.service import sender_of
from bedkeeper_leases.waiting import waiter_name

_LONGEST_TIMEOUT = timedelta(days=7)


class Queueing(Servicer):
    @allow(FEATURE_BEDS, services=ACQUIRING_SERVICES)
    async def WaitForLease(
        self, request: api.WaitForLeaseRequest, caller: Caller
    ) -> AsyncIterator[api.WaitForLeaseResponse]:
        timeout = checked_duration(request.timeout, "wait") if request.HasField("timeout") else DEFAULT_WAIT
        if timeout > _LONGEST_TIMEOUT:
            raise LimitExceeded(f"A wait lasts at most {_LONGEST_TIMEOUT.days} days. Give a shorter one.")
        command = acquire_command(request.acquire, caller, self._leases.confirm_within)
        await self._leases.members.catch_up(caller.user)
        async with aclosing(self._waits.wait(request, command, timeout, caller)) as news:
            async for each in news:
                yield each

    @allow(FEATURE_BEDS, services=ACQUIRING_SERVICES)
    async def LeaveQueue(self, request: api.LeaveQueueRequest, caller: Caller) -> api.LeaveQueueResponse:
        request_id = request.request_id or request.undo.request_id
        if not (request.run_id or request_id):
            raise InvalidArgument("Give the request_id or the run_id that the waiting request had.")
        name = waiter_name(caller, run_id=request.run_id, request_id=request_id, is_service_run=request.is_service_run)
        undo = sender_of(caller, request.undo) if request.HasField("undo") else None
        # A user could name a run that a service has started in their name.
        run_id = request.run_id if request.run_id and caller.service else None
        await self._leases.store.change(Leave(waiter=name, undo=undo, run_id=run_id), sender_of(caller))
        return api.LeaveQueueResponse()

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListWaiters(self, request: api.ListWaitersRequest, caller: Caller) -> api.ListWaitersResponse:
        viewer, page, keys = self._leases.viewer(caller), page_for(request), set(checked_keys(request.keys))
        positions = [
            position
            for position in positions_in(await self._leases.queries.queue()).values()
            if position.waiter["rank"] > int(page.cursor or 0) and (not keys or position.concerns(keys))
        ]
        shown, token = page.cut(positions, lambda position: position.waiter["rank"])
        return api.ListWaitersResponse(waiters=[position.shown_to(viewer) for position in shown], next_page_token=token)
