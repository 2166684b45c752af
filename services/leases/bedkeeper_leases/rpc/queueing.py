"""The RPCs of the queue."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.callers import Caller, allow
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.places import places_in
from bedkeeper_leases.rpc.base import AGENTS, page_for
from bedkeeper_leases.rpc.granting import Granting
from bedkeeper_leases.service import command_of
from bedkeeper_leases.waiting import waiter_name

_DEFAULT_TIMEOUT = timedelta(seconds=60)
_LONGEST_TIMEOUT = timedelta(days=7)


class Queueing(Granting):
    @allow(FEATURE_BEDS, services=AGENTS)
    async def WaitForLease(
        self, request: api.WaitForLeaseRequest, caller: Caller
    ) -> AsyncIterator[api.WaitForLeaseResponse]:
        timeout = checked_duration(request.timeout, "wait") if request.HasField("timeout") else _DEFAULT_TIMEOUT
        if timeout > _LONGEST_TIMEOUT:
            raise LimitExceeded(f"A wait lasts at most {_LONGEST_TIMEOUT.days} days. Give a shorter one.")
        wish = self._wish(request.acquire, caller) | {"timeout": timeout.total_seconds()}
        async with aclosing(self._waits.wait(request.acquire, wish, caller)) as news:
            async for each in news:
                yield each

    @allow(FEATURE_BEDS, services=AGENTS)
    async def LeaveQueue(self, request: api.LeaveQueueRequest, caller: Caller) -> api.LeaveQueueResponse:
        request_id = request.request_id or request.undo.request_id
        if not (request.run_id or request_id):
            raise InvalidArgument("Give the request_id or the run_id that the waiting request had.")
        name = waiter_name(caller, run_id=request.run_id, request_id=request_id)
        undo = {"undo": command_of("acquire", request.undo, caller, {})} if request.HasField("undo") else {}
        await self._leases.store.change({"action": "leave", "caller": caller.name, "waiter": name, **undo})
        return api.LeaveQueueResponse()

    @allow(FEATURE_BEDS, services=AGENTS, empty_if_denied=True)
    async def ListWaiters(self, request: api.ListWaitersRequest, caller: Caller) -> api.ListWaitersResponse:
        viewer, page, keys = self._leases.viewer(caller), page_for(request), set(checked_keys(request.keys))
        places = [
            place
            for place in places_in(await self._leases.store.queue()).values()
            if place.waiter["rank"] > int(page.cursor or 0) and (not keys or place.concerns(keys))
        ]
        shown, token = page.cut(places, lambda place: place.waiter["rank"])
        return api.ListWaitersResponse(waiters=[place.shown_to(viewer) for place in shown], next_page_token=token)
