"""One page of the list of beds. Inventory chooses its beds, and then makes their rows from their own key states."""

from bedkeeper.api.inventory.v1 import bed_pb2 as beds
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetListScopeRequest, ListBedsRequest
from bedkeeper.api.leases.v1.lease_service_pb2 import KEY_DETAIL_GROUPED, KEY_DETAIL_NAMES, ListKeysResponse
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.bed_filters import filters_by_state
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.callers import Caller
from bedkeeper_common.digests import without
from bedkeeper_orchestrator.dependencies import Dependencies, closure_in
from bedkeeper_orchestrator.workflows import inventory_version

_FROZEN = beds.BedFilter(states=[beds.AVAILABILITY_FROZEN])
_UNHEALTHY = beds.BedFilter(healths=[beds.HEALTH_STATE_UNHEALTHY])


async def page_of_beds(deps: Dependencies, listed: api.ListBedsRequest, caller: Caller) -> api.ListBedsResponse:
    need, teams = listed.need if listed.HasField("need") else None, caller.user.teams
    asked = GetListScopeRequest(
        page_size=listed.page_size, page_token=listed.page_token, filter=listed.filter, need=need, teams=teams
    )
    if need is not None or filters_by_state(listed.filter):
        if listed.only_names:
            raise InvalidArgument("only_names takes no need, and no filter but one by name. Leave one of them out.")
        view = await _states_to_choose_by(deps, listed, caller)
        asked.MergeFrom(GetListScopeRequest(key_states=view.keys, closure=closure_in(view)))
    scope = await deps.inventory.read(deps.bed_api.GetListScope, asked, caller)
    if not scope.manifest_digest:
        return api.ListBedsResponse()
    page = api.ListBedsResponse(
        manifest_digest=scope.manifest_digest,
        next_page_token=scope.next_page_token,
        previous_page_token=scope.previous_page_token,
        beds_in_lab=scope.beds_in_lab,
    )
    if listed.only_names:
        page.beds.extend(beds.BedMatch(bed=name) for name in scope.beds)
        return page
    request = ListBedsRequest(**inventory_version(scope), beds=scope.beds, filter=listed.filter, need=need, teams=teams)
    for start in range(0, len(scope.key_prefixes), keys.MAX_KEYS):
        prefixes = scope.key_prefixes[start : start + keys.MAX_KEYS]
        view = await deps.lease_view(prefixes, caller, KEY_DETAIL_GROUPED, with_health=True)
        request.MergeFrom(ListBedsRequest(key_states=view.keys, closure=None if start else closure_in(view)))
    is_their_page = not (scope.next_page_token if listed.unknowns_last else listed.page_token)
    if is_their_page and need is None and not listed.filter.ByteSize():
        request.with_lab_unknowns = True
        for state in (await deps.lease_view(keys.DEVICES, caller, KEY_DETAIL_NAMES)).keys:
            request.keys_in_use.extend([state.key, *state.same_keys])
    found = await deps.inventory.read(deps.bed_api.ListBeds, request, caller)
    page.beds.extend(found.beds)
    page.unknowns.extend(found.unknowns)
    page.kept_for_other_teams.extend(() if caller.is_admin else found.kept_for_other_teams)
    return page


async def is_kept_for_other_teams(deps: Dependencies, bed: str, caller: Caller) -> bool:
    if caller.is_admin:
        return False
    request = ListBedsRequest(beds=[bed], teams=caller.user.teams)
    return bool((await deps.inventory.read(deps.bed_api.ListBeds, request, caller)).kept_for_other_teams)


async def _states_to_choose_by(deps: Dependencies, listed: api.ListBedsRequest, caller: Caller) -> ListKeysResponse:
    """Of the whole lab, and no more of each key than the filter needs."""
    return await deps.lease_view(
        keys.DEVICES,
        caller,
        KEY_DETAIL_GROUPED,
        with_health=not {beds.HEALTH_STATE_HEALTHY, beds.HEALTH_STATE_NOT_CHECKED}.isdisjoint(listed.filter.healths),
        only_out_of_use=not listed.HasField("need") and without(listed.filter, "name") in (_FROZEN, _UNHEALTHY),
    )
