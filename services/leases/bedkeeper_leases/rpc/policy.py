"""The RPC that gives the lease service the lab's policy."""

from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_leases import commands
from bedkeeper_leases.rpc.base import Servicer

_DIGEST = "SELECT digest FROM leases.policy"


class Policy(Servicer):
    @allow(services=(Service.INVENTORY,), is_routine=True)
    async def SetPolicy(self, request: api.SetPolicyRequest, _: Caller) -> api.SetPolicyResponse:
        store = self._leases.store
        if request.only_compare:
            return api.SetPolicyResponse(is_current=(await store.fetch(_DIGEST))[0][0] == request.digest)
        rules = [
            commands.KeyRule(
                rule.name,
                list(rule.prefixes),
                list(rule.teams),
                rule.longest.ToTimedelta() if rule.HasField("longest") else None,
            )
            for rule in request.rules
        ]
        quotas = [commands.Quota(bool(quota.team), quota.team or quota.user, quota.most) for quota in request.quotas]
        await store.change(commands.SetPolicy(rules=rules, quotas=quotas, digest=request.digest))
        return api.SetPolicyResponse(is_current=True)
