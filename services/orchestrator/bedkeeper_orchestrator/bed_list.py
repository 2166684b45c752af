"""One page of the list of beds, for which only that page's key states are read."""

from bedkeeper.api.inventory.v1.bed_service_pb2 import GetListScopeRequest, ListBedsRequest, ListBedsResponse
from bedkeeper.api.leases.v1.lease_service_pb2 import KEY_DETAIL_GROUPED, KEY_DETAIL_NAMES
from bedkeeper.contract import keys
from bedkeeper_common.callers import Caller
from bedkeeper_orchestrator.dependencies import Dependencies, closure_in
from bedkeeper_orchestrator.workflows import inventory_version


async def page_of_beds(deps: Dependencies, size: int, token: str, caller: Caller) -> ListBedsResponse:
    asked = GetListScopeRequest(page_size=size, page_token=token)
    scope = await deps.inventory.read(deps.bed_api.GetListScope, asked, caller)
    if not scope.manifest_digest:
        return ListBedsResponse()
    request = ListBedsRequest(**inventory_version(scope), page_size=size, page_token=token)
    for start in range(0, len(scope.key_prefixes), keys.MAX_KEYS):
        prefixes = scope.key_prefixes[start : start + keys.MAX_KEYS]
        view = await deps.lease_view(prefixes, caller, KEY_DETAIL_GROUPED, with_health=True)
        request.MergeFrom(ListBedsRequest(key_states=view.keys, closure=None if start else closure_in(view)))
    if not token:  # The first page names the held keys that the manifest lacks.
        for state in (await deps.lease_view(keys.DEVICES, caller, KEY_DETAIL_NAMES)).keys:
            request.keys_in_use.extend([state.key, *state.same_keys])
    return await deps.inventory.read(deps.bed_api.ListBeds, request, caller)
