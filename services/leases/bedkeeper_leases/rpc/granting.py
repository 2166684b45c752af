"""The RPCs that lead to a lease."""

import asyncio

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper_common.callers import Caller, Load, allow
from bedkeeper_common.digests import digest_of
from bedkeeper_leases import alternatives, commands
from bedkeeper_leases.acquire_requests import acquire_command
from bedkeeper_leases.rpc.base import ACQUIRING_SERVICES, Servicer, lease_id_in


class Granting(Servicer):
    @allow(FEATURE_BEDS, services=ACQUIRING_SERVICES)
    async def AcquireLease(self, request: api.AcquireLeaseRequest, caller: Caller) -> api.AcquireLeaseResponse:
        command = acquire_command(request, caller, self._leases.confirm_within)
        await self._leases.members.catch_up(caller.user)
        answer = await self._leases.change_once_cut(command, request, caller)
        return self._with_lease(api.AcquireLeaseResponse(), answer, caller)

    @allow(services=ACQUIRING_SERVICES)
    async def PutAlternatives(self, request: api.PutAlternativesRequest, caller: Caller) -> api.PutAlternativesResponse:
        digest = digest_of(request.alternatives)
        # Off the loop: checking 100,000 alternatives takes seconds.
        content = await asyncio.to_thread(
            alternatives.storable, request.alternatives, most=alternatives.MAX_ALTERNATIVES
        )
        await self._leases.store.put_list(digest, content, caller.name)
        return api.PutAlternativesResponse(digest=digest)

    @allow(FEATURE_BEDS, services=ACQUIRING_SERVICES, load=Load.UNLIMITED)
    async def ConfirmLease(self, request: api.ConfirmLeaseRequest, caller: Caller) -> api.ConfirmLeaseResponse:
        command = commands.Confirm(lease_id=lease_id_in(request))
        return await self._change(command, request, caller, api.ConfirmLeaseResponse())

    @allow(services=ACQUIRING_SERVICES)
    async def AbandonLease(self, request: api.AbandonLeaseRequest, caller: Caller) -> api.AbandonLeaseResponse:
        command = commands.Abandon(lease_id=lease_id_in(request))
        return await self._change(command, request, caller, api.AbandonLeaseResponse())
