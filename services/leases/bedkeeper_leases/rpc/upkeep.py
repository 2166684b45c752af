"""The RPCs with which an admin looks after the lab's records, and the orchestrator announces its stop."""

from functools import partial

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_duration, required_reason
from bedkeeper_common.callers import Caller, Service, Users, allow
from bedkeeper_common.cleaning import run_chore
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.audit import audit
from bedkeeper_leases.cleaner import Cleaner
from bedkeeper_leases.commands import Reopen
from bedkeeper_leases.rpc.base import Servicer


class Upkeep(Servicer):
    @allow(Users.ADMINS)
    async def AuditLeases(self, request: api.AuditLeasesRequest, _: Caller) -> api.AuditLeasesResponse:
        return await audit(self._leases.store, rebuild=request.rebuild)

    @allow(Users.ADMINS)
    async def PruneHistory(self, request: api.PruneHistoryRequest, _: Caller) -> api.PruneHistoryResponse:
        age = checked_duration(request.older_than, "age")
        if age < REQUEST_IDS_LAST:
            raise InvalidArgument("Keep at least 7 days, for which request ids are promised to be remembered.")
        await self._leases.store.catch_up()
        deleted = await run_chore(partial(Cleaner(self._leases.store).prune_history, age))
        return api.PruneHistoryResponse(events_deleted=deleted)

    @allow(Users.ADMINS)
    async def ReopenLab(self, request: api.ReopenLabRequest, caller: Caller) -> api.ReopenLabResponse:
        command = Reopen(keys=checked_keys(request.keys), reason=required_reason(request.reason))
        answer = await self._leases.change(command, request, caller)
        return api.ReopenLabResponse(was_closed=answer["was_closed"])

    @allow(services=(Service.ORCHESTRATOR,))
    async def PrepareForStop(self, _request: api.PrepareForStopRequest, _: Caller) -> api.PrepareForStopResponse:
        await self._planned_stop.prepare(is_own_stop=False)
        return api.PrepareForStopResponse()
