"""BedService."""

import asyncio
from itertools import islice

from bedkeeper.api.inventory.v1 import bed_service_pb2 as api
from bedkeeper.errors import LimitExceeded
from bedkeeper.keys import fold
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_common.digests import digest_of
from bedkeeper_common.paging import page_of
from bedkeeper_inventory import facts, ranking
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.needs import MAX_ENTRIES, wish_of
from bedkeeper_inventory.planning import Planner

_SHORT_LIST_BYTES = 2048
_for_services = allow(services=(Service.ORCHESTRATOR, Service.DISPATCH))


class BedServicer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @_for_services
    async def SearchBeds(self, request: api.SearchBedsRequest, _: Caller) -> api.SearchBedsResponse:
        digest, manifest = await self._catalog.manifest(request.manifest_digest)
        page = page_of(request.page_size, request.page_token, f"search {digest_of(request.need)}")
        start = int(page.cursor or 0)

        def search() -> api.SearchBedsResponse:
            view = ranking.lease_view(request.key_states)
            beds = [manifest.bed(name) for name in request.only_beds] or manifest.beds.values()
            standings = ranking.ranked(beds, wish_of(request.need, manifest), view)
            shown, token = page.cut(standings[start:], lambda _: start + page.size)
            return api.SearchBedsResponse(
                manifest_digest=digest,
                beds=map(ranking.row, shown),
                key_states_read=ranking.states_read(shown, view),
                next_page_token=token,
            )

        return await asyncio.to_thread(search)

    @_for_services
    async def ListBeds(self, request: api.ListBedsRequest, _: Caller) -> api.ListBedsResponse:
        if not (digest := await self._catalog.current_digest()):
            return api.ListBedsResponse()
        digest, manifest = await self._catalog.manifest(digest)
        page = page_of(request.page_size, request.page_token, "beds")

        def listing() -> api.ListBedsResponse:
            view = ranking.lease_view(request.key_states)
            following = (bed for name, bed in manifest.beds.items() if name > page.cursor)
            shown, token = page.cut(list(islice(following, page.size + 1)), lambda bed: fold(bed.name))
            return api.ListBedsResponse(
                manifest_digest=digest,
                beds=[ranking.whole_bed_row(bed, view) for bed in shown],
                unknowns=[] if page.cursor else facts.dropped_keys(manifest, view),
                next_page_token=token,
            )

        return await asyncio.to_thread(listing)

    @_for_services
    async def GetBedScope(self, request: api.GetBedScopeRequest, _: Caller) -> api.GetBedScopeResponse:
        digest, manifest = await self._catalog.manifest(request.manifest_digest)
        return api.GetBedScopeResponse(manifest_digest=digest, key_prefixes=facts.scope(manifest.bed(request.bed)))

    @_for_services
    async def GetBedFacts(self, request: api.GetBedFactsRequest, _: Caller) -> api.GetBedFactsResponse:
        if len(request.resolve) > MAX_ENTRIES:
            raise LimitExceeded(f"At most {MAX_ENTRIES} addresses are resolved at once.")
        _digest, manifest = await self._catalog.manifest(request.manifest_digest)

        def work_out() -> api.GetBedFactsResponse:
            bed, view = manifest.bed(request.bed), ranking.lease_view(request.key_states)
            return api.GetBedFactsResponse(
                facts=facts.bed_facts(manifest, bed, view),
                status=ranking.whole_bed_row(bed, view),
                resolutions=facts.resolve(bed, view, request.resolve),
            )

        return await asyncio.to_thread(work_out)

    @_for_services
    async def PlanBooking(self, request: api.PlanBookingRequest, _: Caller) -> api.PlanBookingResponse:
        digest, manifest = await self._catalog.manifest(request.manifest_digest)
        plan = await self._catalog.plan(digest, manifest, request.booking)
        response = api.PlanBookingResponse(manifest_digest=digest, alternatives_digest=plan.digest)
        if request.with_alternatives or len(plan.alternatives) <= _SHORT_LIST_BYTES:
            response.alternatives.ParseFromString(plan.alternatives)
        return response

    @_for_services
    async def DescribeBooking(self, request: api.DescribeBookingRequest, _: Caller) -> api.DescribeBookingResponse:
        digest, manifest = await self._catalog.manifest(request.manifest_digest)
        booking = Planner(manifest, request.booking).describe(request.bed, request.keys)
        return api.DescribeBookingResponse(manifest_digest=digest, booking=booking)
