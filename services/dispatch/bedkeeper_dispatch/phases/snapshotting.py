"""Fixes the definition that a job follows, so that no later publish changes how its gateway is found or read."""

import shlex
from typing import Any

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.assignment_service_pb2 import GetAssignmentRequest
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBedFactsRequest
from bedkeeper.api.inventory.v1.document_service_pb2 import GetDocumentRequest
from bedkeeper.contract.agent_gateways import agent_executor
from bedkeeper.contract.keys import fold
from bedkeeper.errors import InvalidArgument, InvalidDocument, NotFound
from bedkeeper_definitions.files import content_of, parse_definition
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.rules.agent_definitions import agent_definition, bed_definition
from bedkeeper_dispatch.rules.lifecycle import CHANGES
from bedkeeper_dispatch.rules.logins import endpoints_in


async def snapshot_definition(claimed: ClaimedJob) -> None:
    record = claimed.record
    if record.definition:
        # A retry follows the manifest as it is now. It stays with its agent, whose journal knows its earlier requests.
        if claimed.definition.agent and record.round and not record.pinned_keys:
            await _from_manifest(claimed, claimed.definition.agent)
    elif executor := record.placement.booking.facts.executor:
        await _from_document(claimed, executor)
    else:
        await _from_manifest(claimed, await _agent_of(claimed))


async def _from_document(claimed: ClaimedJob, executor: str) -> None:
    deps, job, record = claimed.deps, claimed.job, claimed.record
    try:
        request = GetDocumentRequest(reference=executor)
        found = await deps.inventory.read(deps.document_api.GetDocument, request, claimed.caller)
        parse_definition(found.content)
    except (NotFound, InvalidArgument, InvalidDocument) as error:
        raise NotSent(
            f"doc:{executor} is no executor's definition. An admin runs `bedkeeper gateway connect`."
        ) from error
    record.definition, job.executor, job.definition_digest = found.content, found.version.name, found.version.digest


async def _agent_of(claimed: ClaimedJob) -> str:
    """By the present manifest, since a booking may be older than its bed's move to another agent."""
    deps, bed = claimed.deps, claimed.job.bed
    try:
        found = await deps.inventory.read(deps.bed_api.GetBedFacts, GetBedFactsRequest(bed=bed), claimed.caller)
    except NotFound as error:
        raise NotSent(error.message) from error
    if found.facts.executor or not found.facts.agent:
        raise NotSent(
            f"{bed} has no executor. An admin gives it an agent, or a gateway with `bedkeeper gateway connect`."
        )
    return found.facts.agent


async def _from_manifest(claimed: ClaimedJob, agent: str) -> None:
    deps, job, record = claimed.deps, claimed.job, claimed.record
    found = await deps.inventory.read(
        deps.assignment_api.GetAssignment, GetAssignmentRequest(agent=agent), claimed.caller
    )
    if (bed := next((each for each in found.assignment.beds if fold(each.name) == fold(job.bed)), None)) is None:
        raise NotSent(f"The agent {agent} no longer serves {job.bed}. Submit the job anew.")
    premises = await _premises_of(claimed, agent)
    if not premises and job.order.kind in (api.JOB_KIND_RUN, *CHANGES, api.JOB_KIND_PRECHECK):
        raise NotSent(
            f"{job.bed} has never been connected. An admin runs `bedkeeper bed connect {shlex.quote(job.bed)}`."
        )
    common, lease = agent_definition(agent, premises), await claimed.lease()
    try:
        content = content_of(bed_definition(common, bed, job.order, record.placement.booking, lease.keys))
        parse_definition(content)
    except (ValueError, InvalidDocument) as error:
        raise NotSent(str(error)) from error
    record.definition, job.executor = content, agent_executor(agent)
    record.endpoints.clear()
    record.endpoints.update(endpoints_in(bed, lease.keys))
    record.endpoints_version = found.observations_version


async def _premises_of(claimed: ClaimedJob, agent: str) -> dict[str, Any]:
    deps, request = claimed.deps, GetDocumentRequest(reference=agent_executor(agent))
    try:
        found = await deps.inventory.read(deps.document_api.GetDocument, request, claimed.caller)
        return {name: each.model_dump() for name, each in parse_definition(found.content).premises.items()}
    except (NotFound, InvalidDocument):
        return {}
