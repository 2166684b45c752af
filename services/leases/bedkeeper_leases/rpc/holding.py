"""The RPCs that use, change or end a lease."""

from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE, User
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import MAX_NOTE, checked_duration, checked_id, checked_text, required_reason
from bedkeeper_common.callers import Caller, Load, Users, allow
from bedkeeper_leases import commands
from bedkeeper_leases.acquire_requests import checked_excess, whereabouts_of
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.rpc.base import HARDWARE_SERVICES, HOLDING_SERVICES, Servicer, lease_id_in

# The range of google.protobuf.Duration.
_LONGEST_DURATION_S = 315_576_000_000


class Holding(Servicer):
    @allow(FEATURE_BEDS, services=HOLDING_SERVICES)
    async def ExtendLease(self, request: api.ExtendLeaseRequest, caller: Caller) -> api.ExtendLeaseResponse:
        duration = checked_duration(request.duration, "duration") if request.HasField("duration") else None
        reason = request.exceed_term_reason
        command = commands.Extend(
            lease_id=lease_id_in(request),
            duration=duration,
            may_maintain=caller.has(FEATURE_MAINTENANCE),
            is_admin=caller.is_admin,
            exceed_term_reason=checked_excess(reason, duration, caller) if reason else None,
        )
        await self._leases.members.catch_up(caller.user)
        return await self._change(command, request, caller, api.ExtendLeaseResponse())

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES, load=Load.UNLIMITED)
    async def KeepLease(self, request: api.KeepLeaseRequest, caller: Caller) -> api.KeepLeaseResponse:
        command = commands.Keep(
            lease_id=lease_id_in(request),
            duration=checked_duration(request.duration, "duration"),
            may_maintain=caller.has(FEATURE_MAINTENANCE),
            is_admin=caller.is_admin,
        )
        response = await self._change(command, request, caller, api.KeepLeaseResponse())
        self._planned_stop.stop_waiting_for(command.lease_id)
        return response

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES, load=Load.UNLIMITED, is_routine=True)
    async def Heartbeat(self, request: api.HeartbeatRequest, caller: Caller) -> api.HeartbeatResponse:
        lease_id, renewer = lease_id_in(request), checked_id(request.renewer, "renewer") if request.renewer else None
        counts_on = request.counts_on.seconds + request.counts_on.nanos / 1e9
        if not 0 <= counts_on <= _LONGEST_DURATION_S:
            raise InvalidArgument("counts_on must be a valid duration, and not negative.")
        answer = await self._leases.store.heartbeat(lease_id, caller.name, renewer, request.number, counts_on)
        response = self._with_lease(api.HeartbeatResponse(), self._leases.accepted(answer, caller), caller)
        response.promised.FromTimedelta(timedelta(seconds=answer["promised_seconds"]))
        if counts_on > answer["lease"]["ttl_seconds"]:
            self._planned_stop.stop_waiting_for(lease_id)
        return response

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES)
    async def YieldLease(self, request: api.YieldLeaseRequest, caller: Caller) -> api.YieldLeaseResponse:
        command = commands.Yield(lease_id=lease_id_in(request), process_may_be_running=request.process_may_be_running)
        return await self._change(command, request, caller, api.YieldLeaseResponse())

    @allow(FEATURE_BEDS)
    async def ReclaimLease(self, request: api.ReclaimLeaseRequest, caller: Caller) -> api.ReclaimLeaseResponse:
        witness = whereabouts_of(request.witness)
        if not all(witness.values()):
            raise InvalidArgument("The witness needs its host, boot id and process namespace.")
        command = commands.Reclaim(lease_id=lease_id_in(request), witness=witness)
        return await self._change(command, request, caller, api.ReclaimLeaseResponse())

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES, load=Load.UNLIMITED)
    async def ReleaseLease(self, request: api.ReleaseLeaseRequest, caller: Caller) -> api.ReleaseLeaseResponse:
        command = commands.Release(lease_id=lease_id_in(request), process_may_be_running=request.process_may_be_running)
        answer = await self._leases.change(command, request, caller)
        self._planned_stop.stop_waiting_for(command.lease_id)
        return self._with_lease(api.ReleaseLeaseResponse(already_ended="already_ended" in answer), answer, caller)

    @allow(Users.ADMINS)
    async def ForceReleaseLease(
        self, request: api.ForceReleaseLeaseRequest, caller: Caller
    ) -> api.ForceReleaseLeaseResponse:
        command = commands.ForceRelease(lease_id=lease_id_in(request), reason=required_reason(request.reason))
        answer = await self._leases.change(command, request, caller)
        return self._with_lease(api.ForceReleaseLeaseResponse(already_ended="already_ended" in answer), answer, caller)

    @allow(FEATURE_BEDS)
    async def TransferLease(self, request: api.TransferLeaseRequest, caller: Caller) -> api.TransferLeaseResponse:
        name = checked_text(request.to_user, "user name", MAX_NOTE).strip().lower()
        if name == caller.name:
            raise InvalidArgument("Name another user: a lease cannot be transferred to its own holder.")
        recipient = Caller(await self._authenticator.current_user(name) or User())
        command = commands.Transfer(
            lease_id=lease_id_in(request),
            to_user=name,
            may_hold=recipient.has(FEATURE_BEDS),
            may_maintain=recipient.has(FEATURE_MAINTENANCE),
            is_admin=recipient.is_admin,
        )
        await self._leases.members.catch_up(recipient.user)
        answer = await self._leases.change_once_cut(command, request, caller)
        return self._with_lease(api.TransferLeaseResponse(), answer, caller)

    @allow(FEATURE_BEDS)
    async def ShareLease(self, request: api.ShareLeaseRequest, caller: Caller) -> api.ShareLeaseResponse:
        name = checked_text(request.user, "user name", MAX_NOTE).strip().lower()
        if name == caller.name:
            raise InvalidArgument("Name another user: a lease cannot be shared with its own holder.")
        colleague = Caller(await self._authenticator.current_user(name) or User())
        command = commands.Share(
            lease_id=lease_id_in(request),
            colleague=name,
            may_hold=colleague.has(FEATURE_BEDS),
            may_maintain=colleague.has(FEATURE_MAINTENANCE),
            is_admin=colleague.is_admin,
        )
        await self._leases.members.catch_up(colleague.user)
        return await self._change(command, request, caller, api.ShareLeaseResponse())

    @allow(FEATURE_BEDS)
    async def UnshareLease(self, request: api.UnshareLeaseRequest, caller: Caller) -> api.UnshareLeaseResponse:
        name = checked_text(request.user, "user name", MAX_NOTE).strip().lower()
        command = commands.Unshare(lease_id=lease_id_in(request), colleague=name)
        return await self._change(command, request, caller, api.UnshareLeaseResponse())

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES, load=Load.UNLIMITED)
    async def CheckFence(self, request: api.CheckFenceRequest, caller: Caller) -> api.CheckFenceResponse:
        answer = await self._leases.store.check_fence(lease_id_in(request), caller.name, checked_keys(request.keys))
        tokens = self._leases.accepted(answer, caller)["tokens"]
        return api.CheckFenceResponse(tokens=tokens if caller.service in HARDWARE_SERVICES else None)
