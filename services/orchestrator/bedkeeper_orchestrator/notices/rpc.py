"""NoticeService."""

import re
from collections.abc import Iterable
from contextlib import aclosing
from uuid import uuid4

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.orchestrator.v1 import notice_service_pb2 as api
from bedkeeper.api.orchestrator.v1.notice_pb2 import NoticeKind
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.arguments import checked_duration, checked_id, checked_text
from bedkeeper_common.callers import Caller, Load, Users, allow, not_available
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.digests import arguments_digest, without
from bedkeeper_common.paging import page_of
from bedkeeper_common.request_ids import once, request_key
from bedkeeper_orchestrator.notices import destinations, rules, store
from bedkeeper_orchestrator.notices.delivering import CLAIM
from bedkeeper_orchestrator.notices.sending import Sender

_LONGEST_URL = 2000


class NoticeServicer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._store = store.NoticeStore(database)

    @allow(FEATURE_BEDS, empty_if_denied=True, is_routine=True)
    async def ListNotices(self, request: api.ListNoticesRequest, caller: Caller) -> api.ListNoticesResponse:
        scope = arguments_digest(without(request, "page_size", "page_token"))
        page = page_of(request.page_size, request.page_token, scope)
        is_current = request.HasField("current_within")
        lease_id = str(checked_id(request.session_lease_id, "lease id")) if request.session_lease_id else ""
        found = await self._store.listed(
            caller.name,
            with_admins=caller.is_admin and not lease_id,
            current_within=checked_duration(request.current_within, "time to look back") if is_current else None,
            session_lease_id=lease_id,
            before=int(page.cursor or 0),
            limit=page.size + 1,
        )
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListNoticesResponse(notices=[notice for _, notice in rows], next_page_token=token)

    @allow(FEATURE_BEDS)
    async def GetMutedNotices(self, _: api.GetMutedNoticesRequest, caller: Caller) -> api.GetMutedNoticesResponse:
        async with self._database.reading() as connection:
            return api.GetMutedNoticesResponse(muted=await store.muted(connection, caller.name))

    @allow(FEATURE_BEDS)
    async def MuteNotices(self, request: api.MuteNoticesRequest, caller: Caller) -> api.MuteNoticesResponse:
        if caller.user.acted_by:  # Notices are how a person learns what is done in their name.
            raise not_available()
        mute, unmute = _kinds(request.mute), _kinds(request.unmute)
        if set(mute) & set(unmute):
            raise InvalidArgument("A kind cannot be both muted and unmuted.")

        async def change(connection: Connection) -> api.MuteNoticesResponse:
            await store.change_muted(connection, caller.name, mute, unmute)
            return api.MuteNoticesResponse(muted=await store.muted(connection, caller.name))

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.MuteNoticesResponse, change)

    @allow(Users.ADMINS, load=Load.EXPENSIVE)
    async def PutDestination(self, request: api.PutDestinationRequest, caller: Caller) -> api.PutDestinationResponse:
        name, kinds = _name(request.name), _kinds(request.kinds)
        target = destinations.Target(checked_text(request.url.strip(), "URL", _LONGEST_URL), request.secret)
        async with aclosing(Sender()) as sender:
            await sender.require_usable(target.for_person(caller.name))

        async def put(connection: Connection) -> api.PutDestinationResponse:
            await destinations.put(connection, name, target, kinds, CLAIM)
            return api.PutDestinationResponse(destination=(await destinations.listed(connection, name))[0])

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.PutDestinationResponse, put)

    @allow(Users.ADMINS, empty_if_denied=True)
    async def ListDestinations(self, _request: api.ListDestinationsRequest, _: Caller) -> api.ListDestinationsResponse:
        async with self._database.reading() as connection:
            return api.ListDestinationsResponse(destinations=await destinations.listed(connection))

    @allow(Users.ADMINS)
    async def TestDestination(self, request: api.TestDestinationRequest, caller: Caller) -> api.TestDestinationResponse:
        async with self._database.reading() as connection:
            target = await destinations.target_of(connection, _name(request.name))
        notice = rules.of_test(caller.name, request.request_id or str(uuid4()))
        notice.at.FromDatetime(await self._store.now())
        async with aclosing(Sender()) as sender:
            return api.TestDestinationResponse(failure=await sender.send(target.for_person(caller.name), notice))

    @allow(Users.ADMINS)
    async def RemoveDestination(
        self, request: api.RemoveDestinationRequest, caller: Caller
    ) -> api.RemoveDestinationResponse:
        name = _name(request.name)

        async def remove(connection: Connection) -> api.RemoveDestinationResponse:
            await destinations.remove(connection, name)
            return api.RemoveDestinationResponse()

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.RemoveDestinationResponse, remove)


def _name(typed: str) -> str:
    """The error does not quote it, since it may be a URL in the wrong place."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name := typed.strip().lower()):
        raise InvalidArgument("A destination's name is 1 to 64 of a-z, 0-9 and ._- and starts with a letter or digit.")
    return name


def _kinds(given: Iterable[int]) -> list[int]:
    kinds = set(given)
    if unknown := kinds - set(NoticeKind.values()[1:]):
        raise InvalidArgument(f"This lab knows no kind of notice with the number {min(unknown)}.")
    return sorted(kinds)
