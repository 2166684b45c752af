"""The RPCs that use, change or end a lease."""

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE, User
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import MAX_NOTE, checked_id, checked_text, required_reason
from bedkeeper_common.callers import Caller, Users, allow
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.rpc.base import AGENTS, OPERATORS, Servicer, seconds
from bedkeeper_leases.tenure import place_of


class Holding(Servicer):
    @allow(FEATURE_BEDS, services=AGENTS)
    async def ExtendLease(self, request: api.ExtendLeaseRequest, caller: Caller) -> api.ExtendLeaseResponse:
        answer = await self._leases.change(
            "extend",
            request,
            caller,
            holder_only=True,
            duration=seconds(request, "duration"),
            terms=self._leases.terms,
            may_maintain=caller.has(FEATURE_MAINTENANCE),
        )
        return self._with_lease(api.ExtendLeaseResponse(), answer, caller)

    @allow(FEATURE_BEDS, services=AGENTS)
    async def Heartbeat(self, request: api.HeartbeatRequest, caller: Caller) -> api.HeartbeatResponse:
        answer = await self._leases.change("heartbeat", request, caller, holder_only=True)
        return self._with_lease(api.HeartbeatResponse(), answer, caller)

    @allow(FEATURE_BEDS, services=AGENTS)
    async def YieldLease(self, request: api.YieldLeaseRequest, caller: Caller) -> api.YieldLeaseResponse:
        answer = await self._leases.change(
            "yield", request, caller, holder_only=True, process_may_be_running=request.process_may_be_running
        )
        return self._with_lease(api.YieldLeaseResponse(), answer, caller)

    @allow(FEATURE_BEDS)
    async def ReclaimLease(self, request: api.ReclaimLeaseRequest, caller: Caller) -> api.ReclaimLeaseResponse:
        witness = place_of(request.witness)
        if not all(witness.values()):
            raise InvalidArgument("The witness needs its host, boot id and process namespace.")
        answer = await self._leases.change("reclaim", request, caller, holder_only=True, witness=witness)
        return self._with_lease(api.ReclaimLeaseResponse(), answer, caller)

    @allow(FEATURE_BEDS, services=AGENTS)
    async def ReleaseLease(self, request: api.ReleaseLeaseRequest, caller: Caller) -> api.ReleaseLeaseResponse:
        answer = await self._leases.change(
            "release", request, caller, holder_only=True, process_may_be_running=request.process_may_be_running
        )
        return self._with_lease(api.ReleaseLeaseResponse(already_ended="already_ended" in answer), answer, caller)

    @allow(Users.ADMINS)
    async def ForceReleaseLease(
        self, request: api.ForceReleaseLeaseRequest, caller: Caller
    ) -> api.ForceReleaseLeaseResponse:
        answer = await self._leases.change("force_release", request, caller, reason=required_reason(request.reason))
        return self._with_lease(api.ForceReleaseLeaseResponse(already_ended="already_ended" in answer), answer, caller)

    @allow(FEATURE_BEDS)
    async def TransferLease(self, request: api.TransferLeaseRequest, caller: Caller) -> api.TransferLeaseResponse:
        name = checked_text(request.to_user, "user name", MAX_NOTE).strip().lower()
        if name == caller.name:
            raise InvalidArgument("Name another user: a lease cannot be transferred to its own holder.")
        user = await self._authenticator.current_user(name)
        recipient = Caller(user or User())
        answer = await self._leases.change(
            "transfer",
            request,
            caller,
            holder_only=True,
            to_user=name,
            may_hold=recipient.has(FEATURE_BEDS),
            may_maintain=recipient.has(FEATURE_MAINTENANCE),
        )
        return self._with_lease(api.TransferLeaseResponse(), answer, caller)

    @allow(FEATURE_BEDS, services=AGENTS)
    async def CheckFence(self, request: api.CheckFenceRequest, caller: Caller) -> api.CheckFenceResponse:
        lease_id = checked_id(request.lease_id, "lease id")
        answer = await self._leases.store.check_fence(lease_id, caller.name, checked_keys(request.keys))
        tokens = self._leases.accepted(answer, caller)["tokens"]
        return api.CheckFenceResponse(tokens=tokens if caller.service in OPERATORS else None)
