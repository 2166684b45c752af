"""The RPCs for cleaning, claims and health."""

import asyncio
from datetime import timedelta
from ipaddress import ip_interface

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.fitness_pb2 import CheckVerdict, ClaimResult, ResetOutcome, UnitWork
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_duration, checked_id, required_reason
from bedkeeper_common.callers import Caller, Load, Service, allow
from bedkeeper_leases import commands
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.rpc.base import Servicer
from bedkeeper_leases.units import unit_commands

_LONGEST_CLAIM = timedelta(hours=1)
_LONGEST_REASON = 500
_for_lab_hosts = allow(services=(Service.ORCHESTRATOR,), load=Load.UNLIMITED, is_routine=True)


class Fitness(Servicer):
    @allow(services=(Service.INVENTORY,), is_routine=True)
    async def SetUnits(self, request: api.SetUnitsRequest, _: Caller) -> api.SetUnitsResponse:
        queries = self._leases.queries
        if not request.only_compare:
            for command in await asyncio.to_thread(list, unit_commands(request, await queries.unit_keys())):
                await self._leases.store.change(command)
        digest, reported = await queries.units_digest_and_reports()
        return api.SetUnitsResponse(is_current=digest == request.digest, reported_keys=reported)

    @allow(services=(Service.ORCHESTRATOR,), empty_if_denied=True, is_routine=True)
    async def ListUnitWork(self, request: api.ListUnitWorkRequest, _: Caller) -> api.ListUnitWorkResponse:
        return api.ListUnitWorkResponse(
            units=[UnitWork(**row) for row in await self._leases.queries.work_of(request.lab_host)]
        )

    @_for_lab_hosts
    async def ClaimKeys(self, request: api.ClaimKeysRequest, _: Caller) -> api.ClaimKeysResponse:
        if (duration := checked_duration(request.duration, "duration")) > _LONGEST_CLAIM:
            raise InvalidArgument("A claim for a check lasts at most an hour.")
        command = commands.Claim(
            lab_host=request.lab_host,
            unit=checked_keys([request.unit])[0],
            claim_id=checked_id(request.claim_id, "claim id"),
            duration=duration,
        )
        return api.ClaimKeysResponse(**await self._leases.store.change(command, _sender(request.lab_host)))

    @_for_lab_hosts
    async def EndClaim(self, request: api.EndClaimRequest, _: Caller) -> api.EndClaimResponse:
        command = commands.EndClaim(
            lab_host=request.lab_host,
            claim_id=checked_id(request.claim_id, "claim id"),
            results=list(map(_checked_result, request.results)),
        )
        return api.EndClaimResponse(**await self._leases.store.change(command, _sender(request.lab_host)))

    @allow(services=(Service.ORCHESTRATOR,))
    async def RequestCheck(self, request: api.RequestCheckRequest, caller: Caller) -> api.RequestCheckResponse:
        command = commands.RequestCheck(keys=checked_keys(request.keys), may_maintain=caller.has(FEATURE_MAINTENANCE))
        await self._leases.change(command, request, caller)
        return api.RequestCheckResponse()

    @allow(services=(Service.ORCHESTRATOR,))
    async def ReportKeys(self, request: api.ReportKeysRequest, caller: Caller) -> api.ReportKeysResponse:
        command = commands.Report(
            unit=request.unit,
            keys=checked_keys(request.keys),
            reason=required_reason(request.reason),
            may_maintain=caller.has(FEATURE_MAINTENANCE),
        )
        await self._leases.change(command, request, caller)
        return api.ReportKeysResponse()


def _sender(lab_host: str) -> commands.Sender:
    return commands.Sender(f"agent:{lab_host}", f"agent:{lab_host}")


def _checked_result(result: ClaimResult) -> commands.ClaimResult:
    try:
        return commands.ClaimResult(
            keys=checked_keys(result.keys),
            verdict=CheckVerdict.Name(result.verdict),
            # It may quote a device, which can print anything.
            reason="".join(c if c.isprintable() else " " for c in result.reason[:_LONGEST_REASON]).strip() or None,
            reset_id=result.reset_id if result.reset_id.isprintable() else "",
            reset_outcome=ResetOutcome.Name(result.reset_outcome),
            has_read_addresses=result.has_read_addresses,
            addresses=[str(ip_interface(each).ip) for each in result.addresses],
        )
    except ValueError as error:
        raise InvalidArgument(f"A result is wrong: {error}.") from error
