"""The RPCs for the present state and its history."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.limits import MAX_KEYS_PAGE_SIZE
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_duration, checked_time
from bedkeeper_common.callers import Caller, Load, Service, allow
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.queries import EventFilter
from bedkeeper_leases.refusals import no_such_lease
from bedkeeper_leases.rpc.base import HOLDING_SERVICES, Servicer, lease_id_in, page_for
from bedkeeper_leases.usage import report_of
from bedkeeper_leases.views import Viewer, closure_of, moment

_LONGEST_PERIOD = timedelta(days=3660)


class Reading(Servicer):
    @allow(FEATURE_BEDS, services=HOLDING_SERVICES)
    async def GetLease(self, request: api.GetLeaseRequest, caller: Caller) -> api.GetLeaseResponse:
        row = await self._leases.queries.lease(lease_id_in(request))
        if row is None:
            raise no_such_lease()
        return api.GetLeaseResponse(lease=self._leases.viewer(caller).lease(row))

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListLeases(self, request: api.ListLeasesRequest, caller: Caller) -> api.ListLeasesResponse:
        viewer, page = self._leases.viewer(caller), page_for(request)
        holder = caller.name if request.mine else request.holder.strip().lower()
        if holder and not viewer.sees(holder):  # The filter alone would name a hidden holder.
            return api.ListLeasesResponse()
        found = await self._leases.queries.leases(
            holder=holder,
            key_prefix=request.key_prefix,
            host=request.host if request.mine else "",
            with_stopping=request.with_stopping,
            with_shared=request.mine and request.with_shared,
            labels=checked_keys(request.labels),
            after_serial=int(page.cursor or 0),
            limit=page.size + 1,
        )
        rows, token = page.cut(found, lambda row: row["serial"])
        return api.ListLeasesResponse(leases=map(viewer.lease, rows), next_page_token=token)

    @allow(FEATURE_BEDS, services=(*HOLDING_SERVICES, Service.INVENTORY), empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListKeys(self, request: api.ListKeysRequest, caller: Caller) -> api.ListKeysResponse:
        viewer, page = self._leases.viewer(caller), page_for(request, most=MAX_KEYS_PAGE_SIZE)
        prefixes = checked_keys(request.prefixes) if request.prefixes and all(request.prefixes) else [""]
        queries, response = self._leases.queries, api.ListKeysResponse()
        if request.only_out_of_use and request.detail != api.KEY_DETAIL_GROUPED:
            raise InvalidArgument("only_out_of_use needs the detail KEY_DETAIL_GROUPED.")
        if request.detail == api.KEY_DETAIL_GROUPED:
            groups, now = await queries.key_groups(
                prefixes,
                after_key=page.cursor,
                size=page.size,
                with_health=request.with_health,
                only_out_of_use=request.only_out_of_use,
            )
            response.next_page_token = page.token(groups.last_key) if groups.last_key else ""
            response.keys.extend(map(viewer.key_state, groups.states))
            for held in groups.only_held:
                viewer.fill_held_keys(response.keys.add(), held)
        elif request.detail == api.KEY_DETAIL_NAMES:
            named, now = await queries.key_names(prefixes, after_key=page.cursor, limit=page.size + 1)
            names, response.next_page_token = page.cut(named, str)
            if names:
                response.keys.add(key=names[0], same_keys=names[1:])
        else:
            found, now = await queries.key_states(
                prefixes, after_key=page.cursor, limit=page.size + 1, with_health=request.with_health
            )
            rows, response.next_page_token = page.cut(found, lambda row: row["key"])
            response.keys.extend(map(viewer.key_state, rows))
        response.MergeFrom(api.ListKeysResponse(read_at=to_timestamp(now), closure=closure_of(await queries.closure())))
        return response

    @allow(services=(Service.ORCHESTRATOR,), load=Load.UNLIMITED)
    async def ReadKeys(self, request: api.ReadKeysRequest, caller: Caller) -> api.ReadKeysResponse:
        lease_id, viewer = lease_id_in(request) if request.lease_id else None, Viewer(caller, hide_holders=False)
        found = await self._leases.queries.keys_with_leases(list(request.keys), lease_id)
        return api.ReadKeysResponse(
            keys=map(viewer.key_state, found["keys"]),
            leases=map(viewer.lease, found["leases"]),
            read_at=moment(found["now"]),
            hides_holders=self._leases.hide_holders,
        )

    @allow(FEATURE_BEDS, empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListEvents(self, request: api.ListEventsRequest, caller: Caller) -> api.ListEventsResponse:
        viewer, page = self._leases.viewer(caller), page_for(request)
        wanted = EventFilter(
            key=request.key,
            key_prefix=request.key_prefix,
            user=request.user.strip().lower(),
            lease_id=lease_id_in(request) if request.lease_id else None,
            within=checked_duration(request.within, "time to look back") if request.HasField("within") else None,
            after=checked_time(request.after) if request.HasField("after") else None,
            before=checked_time(request.before) if request.HasField("before") else None,
        )
        if wanted.user and not viewer.sees(wanted.user):
            return api.ListEventsResponse()
        before = int(page.cursor) if page.cursor else None
        found = await self._leases.queries.events(wanted, before_sequence=before, limit=page.size + 1)
        rows, token = page.cut(found, lambda row: row["sequence"])
        return api.ListEventsResponse(events=map(viewer.event, rows), next_page_token=token)

    @allow(FEATURE_BEDS, load=Load.EXPENSIVE)
    async def GetUsage(self, request: api.GetUsageRequest, caller: Caller) -> api.GetUsageResponse:
        viewer, bed = self._leases.viewer(caller), keys.fold(request.bed)
        if not 0 < request.within.ToMicroseconds() <= _LONGEST_PERIOD // timedelta.resolution:
            raise InvalidArgument(f"Give a period of more than nothing and at most {_LONGEST_PERIOD.days} days.")
        found, now = await self._leases.queries.usage(
            request.within.ToTimedelta(),
            keys.bed_prefix(bed) if bed else keys.BED,
            None if viewer.sees_everyone() else caller.name,
        )
        return report_of(found, now, bed, viewer)

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES)
    async def WatchEvents(
        self, request: api.WatchEventsRequest, caller: Caller
    ) -> AsyncIterator[api.WatchEventsResponse]:
        async with aclosing(self._watches.watch(request, self._leases.viewer(caller))) as batches:
            async for batch in batches:
                yield batch
