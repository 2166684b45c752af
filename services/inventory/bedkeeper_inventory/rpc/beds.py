"""BedService."""

import asyncio
from ipaddress import ip_interface

from cachetools import LRUCache

from bedkeeper.api.inventory.v1 import bed_service_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import BUILD_VERDICT_UNSPECIFIED, Observation
from bedkeeper.contract.keys import SHARED, fold
from bedkeeper.errors import InvalidArgument, LimitExceeded, NoMatchingBed
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_common.digests import digest_of
from bedkeeper_common.paging import page_of
from bedkeeper_inventory import facts, listing, matching, ranking
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.doubt import probe_records
from bedkeeper_inventory.needs import MAX_ENTRIES, requirement_of
from bedkeeper_inventory.observations import DeviceId, Kind, ObservationRecord, is_news
from bedkeeper_inventory.planning import Planner
from bedkeeper_inventory.plans import Plans

_SHORT_LIST_BYTES = 2048
_DESCRIPTIONS_KEPT, _LARGEST_DESCRIPTION_KEPT = 1024, 8192
_for_services = allow(services=(Service.ORCHESTRATOR, Service.DISPATCH))


class BedServicer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._plans = Plans()
        self._described: LRUCache[tuple[str, int, bytes], bytes] = LRUCache(_DESCRIPTIONS_KEPT)

    @_for_services
    async def SearchBeds(self, request: api.SearchBedsRequest, _: Caller) -> api.SearchBedsResponse:
        known = await self._catalog.snapshot(request.manifest_digest, request.observations_version)
        page = page_of(request.page_size, request.page_token, f"search {digest_of(request.need)}")
        start = int(page.cursor or 0)

        def search() -> api.SearchBedsResponse:
            view = ranking.lease_view(request.key_states, request.closure, known.manifest)
            beds = [known.manifest.bed(name) for name in request.only_beds] or known.manifest.beds.values()
            requirement = requirement_of(request.need, known.manifest)
            ranked_beds = listing.ranked_for(known, beds, requirement, request.teams, view)
            shown, token = page.cut(ranked_beds[start:], lambda _: start + page.size)
            return api.SearchBedsResponse(
                **known.version_fields,
                beds=[ranking.row(each, view) for each in shown],
                key_states_read=ranking.states_read(shown, view),
                next_page_token=token,
            )

        return await asyncio.to_thread(search)

    @_for_services
    async def GetListScope(self, request: api.GetListScopeRequest, _: Caller) -> api.GetListScopeResponse:
        digest, version = await self._catalog.present()
        if not digest:
            return api.GetListScopeResponse()
        known = await self._catalog.snapshot(digest, version)
        return await asyncio.to_thread(listing.scope_of_page, known, request)

    @_for_services
    async def ListBeds(self, request: api.ListBedsRequest, _: Caller) -> api.ListBedsResponse:
        if not (request.manifest_digest or (await self._catalog.present())[0]):
            return api.ListBedsResponse()
        known = await self._catalog.snapshot(request.manifest_digest, request.observations_version)
        return await asyncio.to_thread(listing.rows_of_page, known, request)

    @_for_services
    async def GetBedScope(self, request: api.GetBedScopeRequest, _: Caller) -> api.GetBedScopeResponse:
        known = await self._catalog.snapshot(request.manifest_digest, request.observations_version)
        return api.GetBedScopeResponse(
            **known.version_fields, key_prefixes=facts.scope(known.manifest.bed(request.bed))
        )

    @_for_services
    async def GetBedFacts(self, request: api.GetBedFactsRequest, _: Caller) -> api.GetBedFactsResponse:
        if len(request.resolve) > MAX_ENTRIES:
            raise LimitExceeded(f"At most {MAX_ENTRIES} addresses are resolved at once.")
        known = await self._catalog.snapshot(request.manifest_digest, request.observations_version)

        def compute() -> api.GetBedFactsResponse:
            bed, view = (
                known.manifest.bed(request.bed),
                ranking.lease_view(request.key_states, request.closure, known.manifest),
            )
            return api.GetBedFactsResponse(
                **known.version_fields,
                facts=facts.bed_facts(known.manifest, bed, view),
                status=ranking.whole_bed_row(bed, view),
                resolutions=facts.resolve(known.manifest, bed, view, request.resolve),
            )

        return await asyncio.to_thread(compute)

    @_for_services
    async def PlanBooking(self, request: api.PlanBookingRequest, _: Caller) -> api.PlanBookingResponse:
        known = await self._catalog.snapshot(request.manifest_digest, request.observations_version)
        plan = await self._plans.get(known, request.booking, request.most_alternatives, request.longest_tie)
        response = api.PlanBookingResponse(
            **known.version_fields,
            alternatives_digest=plan.digest,
            may_have_more=plan.may_have_more,
            depends_on_doubt=plan.depends_on_doubt,
        )
        if request.with_alternatives or len(plan.alternatives) <= _SHORT_LIST_BYTES:
            response.alternatives.ParseFromString(plan.alternatives)
        return response

    @allow(services=(Service.ORCHESTRATOR,))
    async def DescribeBooking(self, request: api.DescribeBookingRequest, _: Caller) -> api.DescribeBookingResponse:
        known = await self._catalog.snapshot(request.manifest_digest, request.observations_version)
        asked = (known.digest, known.version, request.SerializeToString(deterministic=True))
        if (described := self._described.get(asked)) is None:
            manifest = known.manifest.with_in_use({}) if request.was_in_use else known.manifest
            planner = Planner(manifest, request.booking, follows_pools=not request.was_in_use)
            for name in [part.label for part in request.parts] or [request.bed]:
                if not request.was_in_use and planner.passes_over(name, known.index):
                    raise NoMatchingBed(f"{name} is in doubt, and another bed meets the need. Book again.")
            described = (
                planner.describe_several(request.parts, request.keys)
                if request.parts
                else planner.describe(request.bed, request.keys)
            ).SerializeToString()
            if len(described) + len(asked[2]) <= _LARGEST_DESCRIPTION_KEPT:
                self._described[asked] = described
        response = api.DescribeBookingResponse(**known.version_fields)
        response.booking.ParseFromString(described)
        return response

    @allow(services=(Service.DISPATCH,))
    async def GetBuildNames(self, request: api.GetBuildNamesRequest, _: Caller) -> api.GetBuildNamesResponse:
        builds = (await self._catalog.snapshot(request.manifest_digest)).manifest.builds
        return api.GetBuildNamesResponse(
            names=sorted(builds.family_of(fold(request.build))), observations_version=(await self._catalog.present())[1]
        )

    @allow(services=(Service.ORCHESTRATOR,), is_routine=True)
    async def SelectNewFindings(
        self, request: api.SelectNewFindingsRequest, _: Caller
    ) -> api.SelectNewFindingsResponse:
        known, findings = await self._catalog.snapshot(""), request.findings
        bed = known.manifest.beds.get(fold(findings.bed))
        devices = known.manifest.shared if findings.shared_devices else bed.devices if bed else ()
        news = api.RecordFindingsRequest(
            bed=findings.bed, shared_devices=findings.shared_devices, read_after=known.version
        )
        for device in devices:
            if device.name in findings.builds and is_news(findings.builds[device.name], device.observed_build):
                news.builds[device.name].CopyFrom(findings.builds[device.name])
            if device.name in findings.addresses and is_news(
                findings.addresses[device.name], device.observed_addresses
            ):
                news.addresses[device.name].CopyFrom(findings.addresses[device.name])
        return api.SelectNewFindingsResponse(findings=news if news.builds or news.addresses else None)

    @_for_services
    async def RecordFindings(self, request: api.RecordFindingsRequest, _: Caller) -> api.RecordFindingsResponse:
        await self._catalog.record(_observations_in(request) + await self._probes_in(request))
        bed = (await self._catalog.snapshot("")).manifest.beds.get(fold(request.bed)) if request.builds else None
        read = set(map(fold, request.builds))
        devices = [device for device in bed.devices if fold(device.name) in read] if bed else []
        return api.RecordFindingsResponse(build=matching.builds_of(devices, BUILD_VERDICT_UNSPECIFIED))

    async def _probes_in(self, request: api.RecordFindingsRequest) -> list[ObservationRecord]:
        if not request.HasField("probe_failure"):
            return []
        bed = (await self._catalog.snapshot("")).manifest.beds.get(fold(request.bed))
        read_after = request.read_after if request.HasField("read_after") else None
        return list(probe_records(bed, request.probe_failure, read_after)) if bed else []


def _observations_in(request: api.RecordFindingsRequest) -> list[ObservationRecord]:
    try:
        for observation in request.addresses.values():
            for value in observation.values:
                ip_interface(value)
    except ValueError as error:  # Once stored, it would fail every later read.
        raise InvalidArgument(f"A reading of addresses is wrong: {error}.") from error
    shared = set(map(fold, request.shared_devices))
    read_after = request.read_after if request.HasField("read_after") else None
    marks = {Kind.CHANGING: request.changing, Kind.UNCHANGED: request.unchanged}
    upgraded = dict.fromkeys(request.builds if request.upgraded_to else (), Observation(values=[request.upgraded_to]))
    observations = {Kind.BUILD: request.builds, Kind.ADDRESSES: request.addresses, Kind.UPGRADED: upgraded}

    def device_id(name: str) -> DeviceId:
        return SHARED if fold(name) in shared else fold(request.bed), fold(name)

    return [
        ObservationRecord(kind, *device_id(name), attempt=request.attempt)
        for kind, names in marks.items()
        for name in names
    ] + [
        ObservationRecord(kind, *device_id(name), observation, request.attempt, read_after)
        for kind, by_device in observations.items()
        for name, observation in by_device.items()
    ]
