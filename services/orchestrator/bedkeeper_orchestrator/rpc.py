"""OrchestratorService."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from uuid import UUID

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1.lease_pb2 import Waiter
from bedkeeper.api.leases.v1.lease_service_pb2 import ListWaitersRequest
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import BedFactsQuery, Parameters, Run, Workflow
from bedkeeper.contract import keys
from bedkeeper.errors import InvalidArgument, Unavailable
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.callers import Caller, Load, Service, Users, allow
from bedkeeper_common.digests import arguments_digest, without
from bedkeeper_common.paging import page_of
from bedkeeper_common.tasks import cancel_and_wait
from bedkeeper_orchestrator.bed_health import check_bed, report_bed
from bedkeeper_orchestrator.bed_list import is_kept_for_other_teams, page_of_beds
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.granting import Listener
from bedkeeper_orchestrator.replays import recheck, replay
from bedkeeper_orchestrator.reservations import Reservations
from bedkeeper_orchestrator.run_ids import run_id_for
from bedkeeper_orchestrator.runs import Runs, may_read
from bedkeeper_orchestrator.schedules import schedules_of
from bedkeeper_orchestrator.store import Store
from bedkeeper_orchestrator.waits.service import Waits
from bedkeeper_orchestrator.workflows import load_of, project_facts


class OrchestratorServicer:
    def __init__(
        self,
        deps: Dependencies,
        store: Store,
        runs: Runs,
        waits: Waits,
        reservations: Reservations,
        endpoints: api.GetEndpointsResponse,
    ) -> None:
        self._deps = deps
        self._store = store
        self._runs = runs
        self._waits = waits
        self._reservations = reservations
        self._endpoints = endpoints

    @allow(Users.ALL)
    async def GetEndpoints(self, _request: api.GetEndpointsRequest, _: Caller) -> api.GetEndpointsResponse:
        return self._endpoints

    @allow(FEATURE_BEDS, may_wait=True, load=lambda request: load_of(request.parameters))
    async def StartRun(self, request: api.StartRunRequest, caller: Caller) -> api.StartRunResponse:
        return await self._runs.start(request, caller, Listener())

    @allow(FEATURE_BEDS, services=(Service.DISPATCH,), load=lambda request: load_of(request.start.parameters))
    async def FollowRun(self, request: api.FollowRunRequest, caller: Caller) -> AsyncIterator[api.FollowRunResponse]:
        positions: asyncio.Queue[Waiter | None] = asyncio.Queue()
        listener = Listener(positions.put_nowait, is_detached=caller.service is Service.DISPATCH)
        starting = asyncio.create_task(self._runs.start(request.start, caller, listener))
        starting.add_done_callback(lambda _: positions.put_nowait(None))
        try:
            while (position := await positions.get()) is not None:
                if positions.empty():  # A slow reader gets only the newest.
                    yield api.FollowRunResponse(waiter=position)
            yield api.FollowRunResponse(answer=starting.result())
        finally:
            await cancel_and_wait(starting)

    @allow(FEATURE_BEDS)
    async def RecheckRun(self, request: api.RecheckRunRequest, caller: Caller) -> api.RecheckRunResponse:
        stored, lease = await self._runs.read(request.run_id, caller)
        return await recheck(self._runs.granting, stored.run, lease, caller)

    @allow(FEATURE_BEDS, services=(Service.DISPATCH,))
    async def CancelRun(self, request: api.CancelRunRequest, caller: Caller) -> api.CancelRunResponse:
        if not request.request_id:
            raise InvalidArgument("Give the request_id of the run to cancel.")
        run_id = run_id_for(caller, request.request_id)
        await self._waits.cancel(run_id, caller)
        return api.CancelRunResponse(lease=await self._runs.cancel(run_id, caller))

    @allow(FEATURE_BEDS)
    async def StartWait(self, request: api.StartWaitRequest, caller: Caller) -> api.StartWaitResponse:
        wait = await self._waits.start(request.acquire, request.request_id, caller, only_once=request.only_once)
        return api.StartWaitResponse(wait=wait)

    @allow(FEATURE_BEDS, is_routine=True)
    async def GetWait(self, request: api.GetWaitRequest, caller: Caller) -> api.GetWaitResponse:
        return api.GetWaitResponse(wait=await self._waits.read(request.wait_id, caller))

    @allow(FEATURE_BEDS, empty_if_denied=True)
    async def ListWaits(self, request: api.ListWaitsRequest, caller: Caller) -> api.ListWaitsResponse:
        owner = request.owner.strip().lower()
        if not caller.is_admin and owner not in ("", caller.name):
            return api.ListWaitsResponse()
        scope = arguments_digest(without(request, "page_size", "page_token"))
        page = page_of(request.page_size, request.page_token, scope)
        found = await self._waits.store.listed(
            owner=owner if caller.is_admin else caller.name,
            needs_attention=request.needs_attention,
            before=int(page.cursor or 0),
            limit=page.size + 1,
        )
        rows, token = page.cut(found, lambda row: row.serial)
        return api.ListWaitsResponse(waits=[row.wait for row in rows], next_page_token=token)

    @allow(FEATURE_BEDS)
    async def CancelWait(self, request: api.CancelWaitRequest, caller: Caller) -> api.CancelWaitResponse:
        wait = await self._waits.read(request.wait_id, caller)
        await self._waits.cancel(UUID(wait.wait_id), caller)
        return api.CancelWaitResponse(wait=await self._waits.read(wait.wait_id, caller))

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def Reserve(self, request: api.ReserveRequest, caller: Caller) -> api.ReserveResponse:
        return api.ReserveResponse(reservation=await self._reservations.reserve(request, caller))

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def GetSchedules(self, request: api.GetSchedulesRequest, caller: Caller) -> api.GetSchedulesResponse:
        return await schedules_of(self._deps, request, caller)

    @allow(FEATURE_BEDS)
    async def GetRun(self, request: api.GetRunRequest, caller: Caller) -> api.GetRunResponse:
        stored, lease = await self._runs.read(request.run_id, caller)
        job = None
        with suppress(Unavailable):
            job = await self._runs.jobs.of(stored.run, caller)
        return api.GetRunResponse(run=stored.run, lease=lease, job=job)

    @allow(FEATURE_BEDS, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListRuns(self, request: api.ListRunsRequest, caller: Caller) -> api.ListRunsResponse:
        owner = request.owner.strip().lower()
        if not caller.is_admin and owner not in ("", caller.name):
            return api.ListRunsResponse()
        if request.workflow not in Workflow.values():
            raise InvalidArgument(f"There is no workflow number {request.workflow}. Give one of the Workflow values.")
        scope = arguments_digest(without(request, "page_size", "page_token"))
        page = page_of(request.page_size, request.page_token, scope)
        found = await self._store.listed(
            owner=owner if caller.is_admin else caller.name,
            workflow=Workflow.Name(request.workflow) if request.workflow else "",
            lease_id=checked_id(request.lease_id, "lease id") if request.lease_id else None,
            before=int(page.cursor or 0),
            limit=page.size + 1,
        )
        rows, token = page.cut(found, lambda stored: stored.serial)
        runs = [without(stored.run, "context", "lease_request", "result") for stored in rows]
        return api.ListRunsResponse(runs=runs, next_page_token=token)

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def ReplayRun(self, request: api.ReplayRunRequest, caller: Caller) -> api.ReplayRunResponse:
        stored, _ = await self._runs.read(request.run_id, caller)
        return await replay(self._deps, self._runs.granting, stored.run, caller)

    @allow(FEATURE_BEDS, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListBeds(self, request: api.ListBedsRequest, caller: Caller) -> api.ListBedsResponse:
        return await page_of_beds(self._deps, request, caller)

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def GetBed(self, request: api.GetBedRequest, caller: Caller) -> api.GetBedResponse:
        unstored = Run(parameters=Parameters(bed_facts=BedFactsQuery(bed=request.bed)))
        result = (await project_facts(self._deps, unstored, caller)).result
        assert result is not None
        states = [state for state in result.facts.facts.key_states if state.key.startswith(keys.DEVICES)]
        reads = (self._deps.lease(lease_id, caller) for lease_id in dict.fromkeys(state.lease_id for state in states))
        leases = [lease for lease in await asyncio.gather(*reads) if lease]
        by_run = {lease.run_id: lease for lease in leases if lease.run_id}
        runs = [stored.run for stored in await self._store.find_all([UUID(run_id) for run_id in by_run])]
        waiters: Sequence[Waiter] = []
        if states:
            queue = ListWaitersRequest(keys=[state.key for state in states][: keys.MAX_KEYS])
            waiters = (await self._deps.leases.read(self._deps.lease_api.ListWaiters, queue, caller)).waiters
        return api.GetBedResponse(
            is_kept_for_other_teams=await is_kept_for_other_teams(self._deps, request.bed, caller),
            waiters=waiters,
            jobs=await self._runs.jobs.open_on(request.bed, caller) if any(state.pins for state in states) else [],
            status=result.facts.status,
            facts=result.facts.facts,
            leases=leases,
            trace_ids={run.run_id: run.trace_id for run in runs if may_read(run, by_run[run.run_id], caller)},
        )

    @allow(FEATURE_BEDS, may_wait=True)
    async def CheckBed(self, request: api.CheckBedRequest, caller: Caller) -> api.CheckBedResponse:
        return await check_bed(self._deps, request, caller)

    @allow(FEATURE_BEDS)
    async def ReportBed(self, request: api.ReportBedRequest, caller: Caller) -> api.ReportBedResponse:
        await report_bed(self._deps, request, caller)
        return api.ReportBedResponse()
