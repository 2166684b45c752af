"""An admin's work on executors: connecting a gateway, and certifying it."""

import json
from typing import Any

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as rpc
from bedkeeper.api.dispatch.v1.job_pb2 import Premise
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.inventory.v1 import document_service_pb2 as documents
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBedFactsRequest
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.keys import fold
from bedkeeper.errors import GatewayUnusable, InvalidArgument, JobConflict, NotFound
from bedkeeper_common.callers import Caller
from bedkeeper_definitions.files import content_of, read_definition, template, tree_of
from bedkeeper_definitions.model import Definition, Topology
from bedkeeper_dispatch import premises
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.gateway_client import GatewayClient, digest_only
from bedkeeper_dispatch.rules.agent_definitions import agent_definition
from bedkeeper_dispatch.rules.replies import Reply
from bedkeeper_dispatch.rules.served_bed import wrong_bed

# The keys of a definition that no template can know.
_LAB_SPECIFIC_KEYS = ("credential", "ca", "insecure", "seats", "changes", "side_effects", "premises")


class Executors:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps

    async def certify(self, record: Record, caller: Caller) -> rpc.CertifyJobResponse:
        job = record.job
        if not (shown := await premises.shown(self._deps.store, job)):
            raise JobConflict(
                "This job is evidence for no premise. Give a conformance test that passed, or a run whose results "
                "echo its ids.",
                job_id=job.job_id,
            )
        current = await self._document(job.executor, caller)
        tree = tree_of(current.content)
        if agent := read_definition(record.definition).agent:
            tree = agent_definition(agent, tree.get("premises") if isinstance(tree, dict) else {})
        certificate = {"version": job.gateway_version, "evidence": job.job_id}
        tree["premises"] = (tree.get("premises") or {}) | {word_for(Premise, each): certificate for each in shown}
        digest, definition = await self._publish(job.executor, tree, current, caller)
        certified = await premises.certified(self._deps.store, job.executor, definition, job.gateway_version)
        return rpc.CertifyJobResponse(
            executor=job.executor, definition_digest=digest, gateway_version=job.gateway_version, certified=certified
        )

    async def connect(self, request: rpc.ConnectGatewayRequest, caller: Caller) -> rpc.ConnectGatewayResponse:
        if not request.bed.strip():
            raise InvalidArgument("Name the bed.")
        executor = await self._executor_of(request.bed, caller)
        current = await self._document(executor, caller)
        tree = _drafted(request, executor, current.content)
        definition = read_definition(content_of(tree))
        if definition.topology is None:
            raise InvalidArgument(f"doc:{executor} has no topology call, so there is nothing to import.")
        topology = await self._read_topology(request.bed, definition, definition.topology, caller)
        export = _without_blanks({name: topology.value.get(name, []) for name in definition.topology.export})
        # The definition first: a bed must not name an executor that is not there.
        seats = (
            dict(request.seats)
            or {s.index: s.device for s in definition.seats}
            or _seats(topology, definition.topology)
        )
        if request.seats or not definition.seats:
            tree["seats"] = [{"index": index, "device": device} for index, device in sorted(seats.items())]
        digest, definition = await self._publish(executor, tree, current, caller)
        importing = documents.PublishDocumentRequest(
            name="beds", import_bed=request.bed, content=json.dumps(export | {"executor": executor}).encode()
        )
        imported = await self._deps.inventory.change(self._deps.document_api.PublishDocument, importing, caller)
        return rpc.ConnectGatewayResponse(
            executor=executor,
            definition_digest=digest,
            gateway_version=topology.version,
            certified=await premises.certified(self._deps.store, executor, definition, topology.version),
            changes=imported.changes,
            seats=seats,
            warnings=[f"{each.message} {each.fix}" for each in imported.warnings],
        )

    async def _read_topology(self, bed: str, definition: Definition, call: Topology, caller: Caller) -> Reply:
        gateway = GatewayClient(self._deps, definition, caller, f"{caller.name}/connect", digest_only)
        acquired = await gateway.call(definition.lease.acquire, {})
        if (lease := gateway.lease_values(acquired)) is None:
            raise GatewayUnusable(acquired.error or "The gateway's lease lacks a field. Check the template.")
        try:
            if mix_up := wrong_bed(acquired, definition, bed):
                raise GatewayUnusable(mix_up)
            topology = await gateway.call(call, lease, version=acquired.version)
        finally:
            await gateway.call(definition.lease.release, lease, version=acquired.version)
        if not topology.is_ok:
            raise GatewayUnusable(topology.error)
        return topology

    async def _executor_of(self, bed: str, caller: Caller) -> str:
        try:
            found = await self._deps.inventory.read(self._deps.bed_api.GetBedFacts, GetBedFactsRequest(bed=bed), caller)
        except NotFound:
            found = None
        return fold((found and found.facts.executor) or f"{'-'.join(bed.split())}-gateway").removeprefix("doc:")

    async def _document(self, name: str, caller: Caller) -> documents.GetDocumentResponse:
        try:
            request = documents.GetDocumentRequest(reference=name)
            return await self._deps.inventory.read(self._deps.document_api.GetDocument, request, caller)
        except NotFound:
            return documents.GetDocumentResponse()

    async def _publish(
        self, name: str, tree: Any, current: documents.GetDocumentResponse, caller: Caller
    ) -> tuple[str, Definition]:
        definition = read_definition(content := content_of(tree))
        # Publishing rewrites the document and loses its comments, so publish only if it has changed.
        if current.content and tree == tree_of(current.content):
            return current.version.digest, definition
        request = documents.PublishDocumentRequest(name=name, content=content, expected_digest=current.version.digest)
        answer = await self._deps.inventory.change(self._deps.document_api.PublishDocument, request, caller)
        return answer.version.digest, definition


def _drafted(request: rpc.ConnectGatewayRequest, executor: str, current: bytes) -> Any:
    if request.renew and not request.template:
        raise InvalidArgument("Name the template to renew the definition from, with --template.")
    if current:
        read_definition(current)
    tree = tree_of(current or template(request.template or "bedkeeper"))
    if request.renew:
        tree = _renewed(tree, tree_of(template(request.template)))
    tree["target"] = request.url.strip()
    if request.secret or not current:
        tree["credential"] = f"${{secret:{request.secret or executor}}}"
    tree |= {name: value for name, value in (("ca", request.ca), ("insecure", request.insecure)) if value}
    if request.approve:
        tree["changes"] = list(dict.fromkeys([*tree.get("changes", ()), *request.approve]))
    return tree


def _renewed(old: Any, new: Any) -> Any:
    if (documents := (old.get("change") or {}).get("documents")) and "documents" in new["change"]:
        new["change"]["documents"] = documents
    return new | {name: old[name] for name in _LAB_SPECIFIC_KEYS if name in old}


def _seats(topology: Reply, call: Topology) -> dict[int, str]:
    indexed = ((device.number(call.index), device.text("/name")) for device in topology.items(call.devices))
    return {int(index): name for index, name in indexed if index is not None and 0 <= index < 2**31 and name}


def _without_blanks(tree: Any) -> Any:
    """A gateway that was told of no services or addresses must not wipe those of the manifest."""
    if isinstance(tree, dict):
        return {name: _without_blanks(value) for name, value in tree.items() if value != []}
    return list(map(_without_blanks, tree)) if isinstance(tree, list) else tree
