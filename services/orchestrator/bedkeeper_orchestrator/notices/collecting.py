"""Reads the other services' records, and stores the notices that follow from them.

A notice is stored before its source is marked as read, and its id follows from the source. So a crash at any point, or
several replicas at once, can only repeat work.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from bedkeeper.api.dispatch.v1 import notice_source_service_pb2_grpc as dispatch_stubs
from bedkeeper.api.dispatch.v1.notice_source_service_pb2 import ReadJobOutcomesRequest
from bedkeeper.api.identity.v1 import notice_source_service_pb2_grpc as identity_stubs
from bedkeeper.api.identity.v1.agent_service_pb2 import ListAgentsRequest
from bedkeeper.api.identity.v1.agent_service_pb2_grpc import AgentServiceStub
from bedkeeper.api.identity.v1.notice_source_service_pb2 import ReadExpiringTokensRequest
from bedkeeper.api.leases.v1 import notice_source_service_pb2_grpc as lease_stubs
from bedkeeper.api.leases.v1.notice_source_service_pb2 import ReadEndingBookingsRequest, ReadNotableReservationsRequest
from bedkeeper.api.orchestrator.v1 import notice_pb2 as api
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import BedkeeperError
from bedkeeper_common import logs
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.peers import Peer
from bedkeeper_orchestrator.notices import rules
from bedkeeper_orchestrator.notices.store import NoticeStore

EVENT_PERIOD, STATE_PERIOD = timedelta(seconds=1), timedelta(seconds=5)
# How far back a process first looks for closed reservations, and by how much each later look overlaps the last.
_FIRST_LOOK_BACK, _OVERLAP = timedelta(days=7), timedelta(minutes=1)


async def repeat(step: Callable[[], Awaitable[None]], period: timedelta, name: str) -> None:
    """A failure is logged once, and never stops the service: no lease may suffer for a notice."""
    is_failing = False
    while True:
        await asyncio.sleep(period.total_seconds())
        try:
            await step()
            is_failing = False
        except Exception as error:  # noqa: BLE001 (see above)
            if not is_failing and isinstance(error, BedkeeperError):
                logs.info("notices_put_off", step=name, reason=error.reason)
            elif not is_failing:
                logs.fault("notices_failed", error, step=name)
            is_failing = True


class Collector:
    def __init__(
        self, store: NoticeStore, authenticator: Authenticator, identity: Peer, leases: Peer, dispatch: Peer | None
    ) -> None:
        self._store, self._authenticator = store, authenticator
        self._identity, self._leases, self._dispatch = identity, leases, dispatch
        self._lease_api = lease_stubs.NoticeSourceServiceStub(leases.channel)
        self._token_api = identity_stubs.NoticeSourceServiceStub(identity.channel)
        self._agent_api = AgentServiceStub(identity.channel)
        self._reservations_read_at = time.monotonic() - _FIRST_LOOK_BACK.total_seconds()

    def loops(self) -> Iterable[Coroutine[Any, Any, None]]:
        """One for each source, so that a service that is down delays only its own notices."""
        yield repeat(self._collect_lease_events, EVENT_PERIOD, "lease events")
        if self._dispatch:
            job_api = dispatch_stubs.NoticeSourceServiceStub(self._dispatch.channel)
            yield repeat(partial(self._collect_jobs, self._dispatch, job_api.ReadJobOutcomes), EVENT_PERIOD, "jobs")
        for name, kinds, read in (
            ("bookings", [api.NOTICE_KIND_BOOKING_ENDING], self._ending_bookings),
            ("reservations", [api.NOTICE_KIND_RESERVATION_NEAR, api.NOTICE_KIND_RESERVATION_LATE], self._reservations),
            ("tokens", [api.NOTICE_KIND_TOKEN_EXPIRING], self._expiring_tokens),
            ("agents", [api.NOTICE_KIND_AGENT_GONE], self._absent_agents),
        ):
            yield repeat(partial(self._collect_states, kinds, read), STATE_PERIOD, name)

    async def _collect_lease_events(self) -> None:
        while True:
            request = await self._store.cursor()
            batch = await self._leases.read(self._lease_api.ReadNotableEvents, request)
            await self._add(map(rules.of_event, batch.events))
            if request.HasField("since") or batch.cursor != request.after:
                await self._store.move_cursor(batch.cursor)
            if not batch.has_more:
                return

    async def _collect_jobs(self, dispatch: Peer, read_outcomes: Any) -> None:
        request = ReadJobOutcomesRequest()
        while outcomes := (await dispatch.read(read_outcomes, request)).outcomes:
            await self._add(map(rules.of_job, outcomes))
            request = ReadJobOutcomesRequest(acknowledged=[each.outcome_id for each in outcomes])

    async def _collect_states(self, kinds: Collection[int], read: Callable[[], Awaitable[list[api.Notice]]]) -> None:
        # Read first, so that what another replica adds meanwhile is not taken for a state that has passed.
        stored = await self._store.standing(kinds)
        present = {notice.notice_id: notice for notice in await read()}
        new = sorted(present.keys() - stored)
        await self._store.set_stands(stored - present.keys(), False)
        await self._add((present[notice_id] for notice_id in new), stands=True)
        await self._store.set_stands(new, True)  # A state may come back.

    async def _ending_bookings(self) -> list[api.Notice]:
        found = await self._leases.read(self._lease_api.ReadEndingBookings, ReadEndingBookingsRequest())
        return list(map(rules.of_ending_booking, found.leases))

    async def _reservations(self) -> list[api.Notice]:
        """Gives the notices of those that are pending. Those of the closed ones are events, and are stored here."""
        began = time.monotonic()
        within = to_duration(timedelta(seconds=began - self._reservations_read_at) + _OVERLAP)
        request = ReadNotableReservationsRequest(closed_within=within)
        found = await self._leases.read(self._lease_api.ReadNotableReservations, request)
        await self._add([*map(rules.of_reservation, found.closed), *map(rules.of_moved_reservation, found.moved)])
        self._reservations_read_at = began
        return list(map(rules.of_reservation, found.pending))

    async def _expiring_tokens(self) -> list[api.Notice]:
        found = await self._identity.read(self._token_api.ReadExpiringTokens, ReadExpiringTokensRequest())
        return list(map(rules.of_expiring_token, found.tokens))

    async def _absent_agents(self) -> list[api.Notice]:
        request, notices = ListAgentsRequest(page_size=MAX_PAGE_SIZE), []
        while True:
            page = await self._identity.read(self._agent_api.ListAgents, request)
            notices += [rules.of_absent_agent(agent) for agent in page.agents if rules.is_gone(agent)]
            if not page.next_page_token:
                return notices
            request.page_token = page.next_page_token

    async def _add(self, notices: Iterable[api.Notice | None], *, stands: bool | None = None) -> None:
        if found := [notice for notice in notices if notice]:
            is_for_admins = not all(notice.user for notice in found)
            admins = await self._authenticator.current_admins() if is_for_admins else []
            await self._store.add(found, admins, stands=stands)
