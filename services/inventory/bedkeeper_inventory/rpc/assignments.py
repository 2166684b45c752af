"""AssignmentService."""

import asyncio
from functools import partial

from bedkeeper.api.inventory.v1 import assignment_service_pb2 as api
from bedkeeper.api.inventory.v1.assignment_pb2 import Assignment
from bedkeeper.contract.keys import fold
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_inventory.assignments import assignments_of, sealed
from bedkeeper_inventory.catalog import Catalog

_MANIFESTS_KEPT = 2


class AssignmentServicer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._by_manifest: SharedCache[dict[str, Assignment]] = SharedCache(_MANIFESTS_KEPT)

    @allow(services=(Service.ORCHESTRATOR, Service.DISPATCH), is_routine=True)
    async def GetAssignment(self, request: api.GetAssignmentRequest, _: Caller) -> api.GetAssignmentResponse:
        (digest, version), agent = await self._catalog.present(), fold(request.agent)
        every = await self._by_manifest.get(digest, partial(self._work_out, digest)) if digest else {}
        assignment = every.get(agent) or sealed(agent, Assignment())
        return api.GetAssignmentResponse(
            digest=assignment.digest,
            assignment=None if request.known_digest == assignment.digest else assignment,
            manifest_digest=digest,
            observations_version=version,
        )

    @allow(services=(Service.DISPATCH,))
    async def GetLoginChanges(self, request: api.GetLoginChangesRequest, _: Caller) -> api.GetLoginChangesResponse:
        found = (each.values for each in await self._catalog.login_changes(request.after_version))
        asked = set(request.paths)
        changes = [api.LoginChange(path=path, endpoint=endpoint) for path, endpoint in found if path in asked]
        return api.GetLoginChangesResponse(changes=changes)

    async def _work_out(self, digest: str) -> dict[str, Assignment]:
        return await asyncio.to_thread(assignments_of, (await self._catalog.snapshot(digest)).manifest)
