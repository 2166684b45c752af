"""IdentityService."""

from datetime import timedelta
from uuid import UUID

from google.protobuf.duration_pb2 import Duration

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper_common.arguments import checked_duration, checked_id, checked_text
from bedkeeper_common.callers import Caller, Service, Users, allow, not_available
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.paging import page_of
from bedkeeper_common.request_ids import once, request_key
from bedkeeper_common.tokens import own_rights
from bedkeeper_identity import history, issuing, refusals, rules, trust, users

_LONGEST_SUBJECT = 80
_LONGEST_REASON = 500


class IdentityServicer:
    def __init__(self, database: Database) -> None:
        self._database = database

    @allow(Users.ALL)
    async def WhoAmI(self, _: api.WhoAmIRequest, caller: Caller) -> api.WhoAmIResponse:
        async with self._database.reading() as connection:
            return api.WhoAmIResponse(
                user=caller.user if caller.user.acted_by else await users.get(connection, caller.name),
                token_info=await issuing.find(connection, UUID(caller.token_id)),
            )

    @allow(Users.ADMINS)
    async def CreateUser(self, request: api.CreateUserRequest, caller: Caller) -> api.CreateUserResponse:
        user = rules.new_user(request)
        lifetime = _lifetime(request.token_lifetime if request.HasField("token_lifetime") else None)

        async def create(connection: Connection) -> api.CreateUserResponse:
            await users.insert(connection, user)
            await history.user_changed(connection, caller.name, None, user)
            info = await issuing.issue(connection, Caller(user), lifetime)
            await history.token_issued(connection, caller.name, info)
            return api.CreateUserResponse(user=user, token_info=info)

        key = request_key(caller, request.request_id, request)
        response = await once(self._database, key, api.CreateUserResponse, trust.changing(create))
        response.token = await self._signed(response.token_info)
        return response

    @allow(Users.ADMINS)
    async def UpdateUser(self, request: api.UpdateUserRequest, caller: Caller) -> api.UpdateUserResponse:
        name = rules.user_name(request.name)

        async def update(connection: Connection) -> api.UpdateUserResponse:
            before = await users.get(connection, name)
            await users.update(connection, user := rules.updated(before, request))
            await history.user_changed(connection, caller.name, before, user)
            return api.UpdateUserResponse(user=user)

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.UpdateUserResponse, trust.changing(update))

    @allow(Users.ADMINS)
    async def DisableUser(self, request: api.DisableUserRequest, caller: Caller) -> api.DisableUserResponse:
        name, reason = rules.user_name(request.name), checked_text(request.reason, "reason", _LONGEST_REASON)
        if name == caller.name:
            raise InvalidArgument("You cannot disable yourself, as you could not undo it. Ask another admin.")

        async def disable(connection: Connection) -> api.DisableUserResponse:
            before = await users.get(connection, name)
            user = await users.set_disabled(connection, name, disabled=True)
            await history.user_changed(connection, caller.name, before, user, detail=reason)
            await history.tokens_revoked(connection, caller.name, await issuing.revoke(connection, subject=name))
            return api.DisableUserResponse(user=user)

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.DisableUserResponse, trust.changing(disable))

    @allow(Users.ADMINS)
    async def EnableUser(self, request: api.EnableUserRequest, caller: Caller) -> api.EnableUserResponse:
        name, reason = rules.user_name(request.name), checked_text(request.reason, "reason", _LONGEST_REASON)

        async def enable(connection: Connection) -> api.EnableUserResponse:
            before = await users.get(connection, name)
            user = await users.set_disabled(connection, name, disabled=False)
            await history.user_changed(connection, caller.name, before, user, detail=reason)
            return api.EnableUserResponse(user=user)

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.EnableUserResponse, trust.changing(enable))

    @allow(Users.ALL)
    async def ListChanges(self, request: api.ListChangesRequest, caller: Caller) -> api.ListChangesResponse:
        user = _subject(request.user) or ("" if caller.is_admin else caller.name)
        if caller.user.acted_by or (user != caller.name and not caller.is_admin):
            return api.ListChangesResponse()
        page = page_of(request.page_size, request.page_token, f"changes to {user}")
        async with self._database.reading() as connection:
            found = await history.newest(connection, user, int(page.cursor or 0), page.size + 1)
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListChangesResponse(changes=[change for _, change in rows], next_page_token=token)

    @allow(Users.ADMINS, empty_if_denied=True)
    async def ListUsers(self, request: api.ListUsersRequest, _: Caller) -> api.ListUsersResponse:
        page = page_of(request.page_size, request.page_token, "users")
        async with self._database.reading() as connection:
            rows, token = page.cut(await users.listed(connection, page.cursor, page.size + 1), lambda user: user.name)
        return api.ListUsersResponse(users=rows, next_page_token=token)

    @allow(Users.ADMINS)
    async def IssueToken(self, request: api.IssueTokenRequest, caller: Caller) -> api.IssueTokenResponse:
        name = rules.user_name(request.user)
        lifetime = _lifetime(request.lifetime if request.HasField("lifetime") else None)

        async def issue(connection: Connection) -> api.IssueTokenResponse:
            bearer = Caller(own_rights(await users.get(connection, name)))
            info = await issuing.issue(connection, bearer, lifetime)
            await history.token_issued(connection, caller.name, info)
            return api.IssueTokenResponse(token_info=info)

        key = request_key(caller, request.request_id, request)
        response = await once(self._database, key, api.IssueTokenResponse, trust.changing(issue))
        response.token = await self._signed(response.token_info)
        return response

    @allow(Users.ALL)
    async def ListTokens(self, request: api.ListTokensRequest, caller: Caller) -> api.ListTokensResponse:
        subject = _subject(request.user) or caller.name
        if caller.user.acted_by or (subject != caller.name and not caller.is_admin):
            return api.ListTokensResponse()
        page = page_of(request.page_size, request.page_token, f"tokens of {subject}")
        async with self._database.reading() as connection:
            found = await issuing.listed(connection, subject, int(page.cursor or 0), page.size + 1)
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListTokensResponse(tokens=[info for _, info in rows], next_page_token=token)

    @allow(Users.ALL)
    async def RevokeTokens(self, request: api.RevokeTokensRequest, caller: Caller) -> api.RevokeTokensResponse:
        if caller.user.acted_by:
            raise not_available()
        if not (request.token_id or request.user):
            raise InvalidArgument("Say what to revoke: a token id, or a user for all of their tokens.")
        token_id = checked_id(request.token_id, "token id") if request.token_id else None

        async def revoke(connection: Connection) -> api.RevokeTokensResponse:
            revoked = await issuing.revoke(connection, token_id=token_id, subject=_subject(request.user))
            if not caller.is_admin and {info.user for info in revoked} != {caller.name}:
                raise not_available()  # Rolls the revocation back.
            if not revoked:
                raise NotFound("There is no such token or user. List the users and their tokens to check.")
            await history.tokens_revoked(connection, caller.name, revoked)
            return api.RevokeTokensResponse(tokens=revoked)

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.RevokeTokensResponse, trust.changing(revoke))

    @allow(Users.ALL)
    async def ListRefusals(self, request: api.ListRefusalsRequest, caller: Caller) -> api.ListRefusalsResponse:
        user = _subject(request.user) or ("" if caller.is_admin else caller.name)
        if user != caller.name and not caller.is_admin:
            return api.ListRefusalsResponse()
        page = page_of(request.page_size, request.page_token, f"refusals of {user}")
        async with self._database.reading() as connection:
            found = await refusals.newest(connection, user, int(page.cursor or 0), page.size + 1)
        rows, token = page.cut(found, lambda row: row[0])
        return api.ListRefusalsResponse(refusals=[refusal for _, refusal in rows], next_page_token=token)

    @allow(services=tuple(Service), is_routine=True)
    async def RecordRefusals(self, request: api.RecordRefusalsRequest, _: Caller) -> api.RecordRefusalsResponse:
        await self.store_refusals(request)
        return api.RecordRefusalsResponse()

    async def store_refusals(self, request: api.RecordRefusalsRequest) -> None:
        async with self._database.transaction() as connection:
            await refusals.add(connection, request.refusals)

    @allow(services=tuple(Service), is_routine=True, agents=True)
    async def GetTrust(self, request: api.GetTrustRequest, _: Caller) -> api.GetTrustResponse:
        return api.GetTrustResponse(trust=await trust.read(self._database, request.known_version))

    async def _signed(self, info: api.TokenInfo) -> str:
        # The token is on record by now, so losing the database here is a lost answer and not a refusal.
        async with self._database.writing() as connection:
            return await issuing.signed(connection, info)


def _subject(typed: str) -> str:
    return checked_text(typed, "user name", _LONGEST_SUBJECT).strip().lower()


def _lifetime(asked: Duration | None) -> timedelta:
    return rules.DEFAULT_TOKEN_LIFETIME if asked is None else checked_duration(asked, "token lifetime")
