"""The RPC that reopens a lab after a restore or a failover."""

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper_common.arguments import required_reason
from bedkeeper_common.callers import Caller, Users, allow
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.commands import Reopen
from bedkeeper_leases.rpc.base import Servicer


class Closing(Servicer):
    @allow(Users.ADMINS)
    async def ReopenLab(self, request: api.ReopenLabRequest, caller: Caller) -> api.ReopenLabResponse:
        command = Reopen(keys=checked_keys(request.keys), reason=required_reason(request.reason))
        answer = await self._leases.change(command, request, caller)
        return api.ReopenLabResponse(was_closed=answer["was_closed"])
