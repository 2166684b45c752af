"""Each workflow's decision: from its parameters and a context to a result or a lease request.

A projection reads the present unless it is given a stored run's context. The inventory RPCs that it calls are pure
functions of their requests, so the same context always gives the same projection.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol, TypedDict

from bedkeeper.api.inventory.v1 import bed_service_pb2 as inventory
from bedkeeper.api.inventory.v1.bed_pb2 import BookingNeed
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE
from bedkeeper.api.leases.v1.lease_service_pb2 import KEY_DETAIL_GROUPED, AcquireLeaseRequest
from bedkeeper.api.orchestrator.v1 import run_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.callers import Caller, Load
from bedkeeper_orchestrator.declarations import Declaration
from bedkeeper_orchestrator.dependencies import Dependencies, closure_in
from bedkeeper_orchestrator.job_orders import acquire_of, is_check, is_lease_for_job


class InventoryVersion(TypedDict, total=False):
    """Names one state of the inventory. Empty means the present."""

    manifest_digest: str
    observations_version: int


class _HasInventoryVersion(Protocol):
    manifest_digest: str
    observations_version: int


def inventory_version(message: _HasInventoryVersion) -> InventoryVersion:
    return {"manifest_digest": message.manifest_digest, "observations_version": message.observations_version}


@dataclass(frozen=True)
class Projection:
    context: api.Context
    result: api.Result | None = None
    lease_request: AcquireLeaseRequest | None = None
    # The digest of the alternatives.
    plan: str = ""
    # A bed in doubt meets the need.
    depends_on_doubt: bool = False


@dataclass(frozen=True)
class Workflow:
    kind: api.Workflow.ValueType
    declaration: Declaration
    project: Callable[[Dependencies, api.Run, Caller], Awaitable[Projection]]


async def project_search(deps: Dependencies, run: api.Run, caller: Caller) -> Projection:
    query, frozen = run.parameters.bed_search, run.context
    request = inventory.SearchBedsRequest(need=query.need, page_size=query.page_size, teams=frozen.teams)
    if frozen.manifest_digest:
        if not frozen.beds:
            return Projection(frozen, api.Result(search=api.SearchResult()))
        request.manifest_digest, read_at = frozen.manifest_digest, frozen.read_at
        request.observations_version = frozen.observations_version
        request.only_beds.extend(frozen.beds)
        request.key_states.extend(frozen.key_states)
    else:
        view = await deps.lease_view(keys.DEVICES, caller, KEY_DETAIL_GROUPED)
        request.page_token, read_at = query.page_token, view.read_at
        request.MergeFrom(inventory.SearchBedsRequest(key_states=view.keys, closure=closure_in(view)))
    found = await deps.inventory.read(deps.bed_api.SearchBeds, request, caller)
    next_page = found.next_page_token or run.result.search.next_page_token
    if not frozen.manifest_digest and any(row.health.agent for row in found.beds):
        found = await _with_health(deps, run, found, caller)
    context = api.Context(
        **inventory_version(found),
        key_states=found.key_states_read,
        read_at=read_at,
        beds=[row.bed for row in found.beds],
        teams=frozen.teams,
    )
    return Projection(context, api.Result(search=api.SearchResult(beds=found.beds, next_page_token=next_page)))


async def _with_health(
    deps: Dependencies, run: api.Run, page: inventory.SearchBedsResponse, caller: Caller
) -> inventory.SearchBedsResponse:
    """Ranks a page again. When its free beds were checked is read only now, so that the cost follows the page."""
    query = run.parameters.bed_search
    prefixes = {keys.bed_prefix(row.bed) for row in page.beds if row.health.agent}
    view = await deps.lease_view(sorted(prefixes), caller, KEY_DETAIL_GROUPED, with_health=True)
    others = [state for state in page.key_states_read if not state.key.startswith(tuple(prefixes))]
    request = inventory.SearchBedsRequest(
        **inventory_version(page),
        need=query.need,
        page_size=query.page_size,
        only_beds=[row.bed for row in page.beds],
        teams=run.context.teams,
        key_states=[*others, *view.keys],
        closure=closure_in(view),
    )
    return await deps.inventory.read(deps.bed_api.SearchBeds, request, caller)


async def project_facts(deps: Dependencies, run: api.Run, caller: Caller) -> Projection:
    query, context, closure = run.parameters.bed_facts, run.context, None
    if not context.manifest_digest:
        asked = inventory.GetBedScopeRequest(bed=query.bed)
        scope = await deps.inventory.read(deps.bed_api.GetBedScope, asked, caller)
        view = await deps.lease_view(scope.key_prefixes, caller, with_health=True)
        context = api.Context(**inventory_version(scope), key_states=view.keys, read_at=view.read_at)
        closure = closure_in(view)
    request = inventory.GetBedFactsRequest(
        **inventory_version(context),
        bed=query.bed,
        key_states=context.key_states,
        resolve=query.resolve,
        closure=closure,
    )
    found = await deps.inventory.read(deps.bed_api.GetBedFacts, request, caller)
    return Projection(
        api.Context(**inventory_version(context), key_states=found.facts.key_states, read_at=context.read_at),
        api.Result(facts=api.FactsResult(facts=found.facts, status=found.status, resolutions=found.resolutions)),
    )


async def project_booking(deps: Dependencies, run: api.Run, caller: Caller) -> Projection:
    acquire = acquire_of(run.parameters)
    asked = inventory.PlanBookingRequest(
        **inventory_version(run.context),
        booking=booking_of(run),
        most_alternatives=run.context.most_alternatives,
        longest_tie=run.context.longest_tie,
    )
    plan = await deps.inventory.read(deps.bed_api.PlanBooking, asked, caller)
    context = api.Context(**inventory_version(plan), most_alternatives=asked.most_alternatives * plan.may_have_more)
    context.allow_doubt, context.longest_tie = run.context.allow_doubt, run.context.longest_tie
    context.teams.extend(run.context.teams)
    return Projection(
        context, None, _lease_request(run, acquire, plan), plan.alternatives_digest, plan.depends_on_doubt
    )


def booking_of(run: api.Run) -> BookingNeed:
    booking = acquire_of(run.parameters).booking
    booking.allow_doubt |= run.context.allow_doubt
    booking.teams[:] = run.context.teams
    return booking


def _lease_request(run: api.Run, acquire: api.Acquire, plan: inventory.PlanBookingResponse) -> AcquireLeaseRequest:
    request = AcquireLeaseRequest(
        run_id=run.run_id,
        reservation_id=run.reservation_id,
        # A run from before ties were marked must replay to the request that it made.
        is_check=is_check(run.parameters) and bool(run.context.longest_tie),
        is_service_run=is_lease_for_job(run.parameters),
        duration=acquire.duration if acquire.HasField("duration") else None,
        note=acquire.note,
        station=acquire.station,
        tenure=acquire.tenure if acquire.HasField("tenure") else None,
    )
    if plan.HasField("alternatives"):
        request.alternatives.CopyFrom(plan.alternatives)
    else:
        request.alternatives_digest = plan.alternatives_digest
    return request


_BEDS = Declaration((*keys.DEVICES, keys.ADDRESS), timedelta(days=366))
# By the name of the field in Parameters.
WORKFLOWS = {
    "bed_search": Workflow(api.WORKFLOW_BED_SEARCH, Declaration(), project_search),
    "bed_facts": Workflow(api.WORKFLOW_BED_FACTS, Declaration(), project_facts),
    "bed_booking": Workflow(api.WORKFLOW_BED_BOOKING, _BEDS, project_booking),
    "bed_job": Workflow(api.WORKFLOW_BED_JOB, _BEDS, project_booking),
    "bed_observe": Workflow(api.WORKFLOW_BED_OBSERVE, _BEDS, project_booking),
    "bed_upgrade": Workflow(api.WORKFLOW_BED_UPGRADE, _BEDS, project_booking),
}


def workflow_of(parameters: api.Parameters) -> Workflow:
    name = parameters.WhichOneof("workflow")
    if name is None:
        raise InvalidArgument(f"Choose a workflow by setting one of these parameters: {', '.join(WORKFLOWS)}.")
    if name == "bed_booking" and parameters.bed_booking.WhichOneof("action") is None:
        raise InvalidArgument("Say what the booking is to do: set acquire, extend or release.")
    acquire = parameters.bed_booking.acquire
    if acquire.tenure.purpose == PURPOSE_MAINTENANCE and not acquire.booking.bed:
        raise InvalidArgument("Maintenance interrupts whoever has the bed, so name the bed.")
    return WORKFLOWS[name]


def waits(acquire: api.Acquire) -> bool:
    return acquire.HasField("wait") or acquire.tenure.purpose == PURPOSE_MAINTENANCE


def queues(run: api.Run) -> bool:
    """A reservation never does, so reserved maintenance interrupts nobody."""
    return waits(acquire_of(run.parameters)) and not run.reservation_id


def changes_a_lease(parameters: api.Parameters) -> bool:
    """Whether the run extends or releases, which needs no context and no projection."""
    return parameters.bed_booking.WhichOneof("action") in ("extend", "release")


def load_of(parameters: api.Parameters) -> Load:
    if parameters.WhichOneof("workflow") in ("bed_search", "bed_facts"):
        return Load.EXPENSIVE
    return Load.WAITING if waits(acquire_of(parameters)) else Load.ORDINARY
