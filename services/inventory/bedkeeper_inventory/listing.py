"""Which beds a page of the list shows. Without a filter or a need, the work does not grow with the lab."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.inventory.v1.bed_service_pb2 import (
    GetListScopeRequest,
    GetListScopeResponse,
    ListBedsRequest,
    ListBedsResponse,
)
from bedkeeper.contract.bed_filters import filters_by_state
from bedkeeper.contract.key_states import is_free
from bedkeeper.contract.keys import BED, SHARED, bed_of, fold
from bedkeeper.contract.natural_order import natural_key
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_text
from bedkeeper_common.digests import digest_of
from bedkeeper_common.paging import Page, page_of
from bedkeeper_inventory import facts, matching, ranking
from bedkeeper_inventory.catalog import Snapshot
from bedkeeper_inventory.manifest.model import Bed
from bedkeeper_inventory.manifest.nodes import MAX_TEXT
from bedkeeper_inventory.needs import Requirement, requirement_of
from bedkeeper_inventory.policy.choosing import is_for_other_teams, kept_out
from bedkeeper_inventory.ranking import LeaseView, RankedBed


def scope_of_page(known: Snapshot, request: GetListScopeRequest) -> GetListScopeResponse:
    wanted, beds = _checked(request.filter), known.manifest.beds
    is_search, part = request.HasField("need"), fold(wanted.name)
    listed = f"beds {digest_of(wanted)} {is_search and digest_of(request.need)}"
    page = page_of(request.page_size, request.page_token, listed)
    view = ranking.lease_view(request.key_states, request.closure, known.manifest)
    ranked: dict[str, RankedBed] = {}
    if is_search:
        requirement = requirement_of(request.need, known.manifest)
        best_first = ranked_for(known, beds.values(), requirement, request.teams, view, by_name=natural_key)
        ranked = {fold(each.candidate.bed.name): each for each in best_first}
    order = list(ranked) if is_search else _in_natural_order(known, wanted, view)
    start = int(page.cursor or 0) if is_search else bisect_right(order, natural_key(page.cursor), key=natural_key)

    def is_listed(place: int) -> bool:
        if part not in (name := order[place]):
            return False
        if not filters_by_state(wanted):
            return True
        row = ranking.row(ranked[name], view) if is_search else ranking.whole_bed_row(beds[name], view)
        return _passes(row, wanted)

    def cursor_after(place: int) -> str:
        return str(place + 1) if is_search else order[place]

    following = list(islice(filter(is_listed, range(start, len(order))), page.size + 1))
    places, next_token = page.cut(following, cursor_after)
    shown = [beds[order[place]] for place in places]
    earlier = filter(is_listed, reversed(range(min(start, len(order)))))
    return GetListScopeResponse(
        **known.version_fields,
        beds=[bed.name for bed in shown],
        key_prefixes=dict.fromkeys(prefix for bed in shown for prefix in facts.device_scope(bed)),
        next_page_token=next_token,
        previous_page_token=_previous_token(page, earlier, cursor_after) if page.cursor else "",
        beds_in_lab=len(beds),
    )


def rows_of_page(known: Snapshot, request: ListBedsRequest) -> ListBedsResponse:
    manifest = known.manifest
    view = ranking.lease_view(request.key_states, request.closure, manifest)
    requirement, shown = requirement_of(request.need, manifest), list(map(manifest.bed, request.beds))
    rows = [ranking.row_for(bed, requirement, view) for bed in shown]
    response = ListBedsResponse(
        **known.version_fields,
        beds=[row for row in rows if _passes(row, request.filter)] if filters_by_state(request.filter) else rows,
        kept_for_other_teams=[bed.name for bed in shown if is_for_other_teams(manifest, bed, request.teams)],
    )
    if request.with_lab_unknowns:
        in_use = {key for key, state in view.items() if not is_free(state)}.union(request.keys_in_use)
        response.unknowns.extend([*facts.dropped_keys(manifest, in_use), *facts.withheld_devices(manifest.shared)])
    own = (device for bed in shown for device in bed.devices if device.key_prefix != SHARED)
    response.unknowns.extend(facts.withheld_devices(own))
    return response


def ranked_for(
    known: Snapshot,
    beds: Iterable[Bed],
    requirement: Requirement,
    teams: Collection[str],
    view: LeaseView,
    by_name: Callable[[str], Sequence[str]] = fold,
) -> list[RankedBed]:
    """Raises if none of the beds could ever meet the need."""
    known.index.conditions.require_known_names(requirement.conditions)
    matched = [kept_out(known.manifest, bed, requirement, teams) or matching.match(bed, requirement) for bed in beds]
    return ranking.ranked(matched, view, by_name)


def _passes(row: api.BedMatch, wanted: api.BedFilter) -> bool:
    """Whether its state does. Its name is judged before the row is made."""
    return (
        (not wanted.holder.strip() or wanted.holder.strip().lower() in row.holders)
        and (not wanted.states or row.availability in wanted.states)
        and (not wanted.healths or row.health.state in wanted.healths)
    )


def _in_natural_order(known: Snapshot, wanted: api.BedFilter, view: LeaseView) -> Sequence[str]:
    """The folded names of the beds that may pass."""
    needs_no_key = {api.AVAILABILITY_FREE_IN_RECORDS, api.AVAILABILITY_WITHHELD}
    is_obstructed = wanted.states and needs_no_key.isdisjoint(wanted.states)
    if not (wanted.holder.strip() or is_obstructed or set(wanted.healths) == {api.HEALTH_STATE_UNHEALTHY}):
        return known.index.in_natural_order
    names = {name for key in view for name in ((bed_of(key),) if key.startswith(BED) else known.index.using(key))}
    return sorted(filter(known.manifest.beds.__contains__, names), key=natural_key)


def _previous_token(page: Page, earlier: Iterable[int], cursor_after: Callable[[int], str]) -> str:
    before_that = next(islice(earlier, page.size, None), None)
    return "" if before_that is None else page.token(cursor_after(before_that))


def _checked(wanted: api.BedFilter) -> api.BedFilter:
    checked_text(wanted.name, "name", MAX_TEXT)
    checked_text(wanted.holder, "holder", MAX_TEXT)
    for given, known in ((wanted.states, api.Availability.values()), (wanted.healths, api.HealthState.values())):
        if unknown := [each for each in given if not each or each not in known]:
            raise InvalidArgument(f"The filter has no state or health number {unknown[0]}. Give one of the enum's.")
    return wanted
