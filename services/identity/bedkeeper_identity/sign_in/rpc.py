"""SignInService."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from bedkeeper.api.identity.v1 import sign_in_service_pb2 as api
from bedkeeper.errors import InvalidArgument, NotFound, Unauthenticated
from bedkeeper_common.arguments import checked_text
from bedkeeper_common.callers import Caller, Load, Users, allow
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.request_ids import once, request_key
from bedkeeper_identity import rules, trust
from bedkeeper_identity.sign_in import records, store
from bedkeeper_identity.sign_in.crypto import digest_of

if TYPE_CHECKING:
    from bedkeeper_identity.sign_in.ci import CiJobs
    from bedkeeper_identity.sign_in.people import People

_LONGEST_TEXT = 16 * 1024
_LONGEST_SUBJECT = 255
# Callers without a token share their turns, and a provider that hangs must not keep agents from theirs.
_asks_the_provider = allow(Users.WITHOUT_TOKEN, load=Load.WAITING)


class SignInServicer:
    def __init__(
        self,
        database: Database,
        people: People | None = None,
        ci_jobs: CiJobs | None = None,
        token_lifetime: timedelta = timedelta(0),
    ) -> None:
        self._database, self._people, self._ci_jobs, self._token_lifetime = database, people, ci_jobs, token_lifetime

    @allow(Users.WITHOUT_TOKEN, is_routine=True)
    async def GetSignInOptions(self, _request: api.GetSignInOptionsRequest, _: Caller) -> api.GetSignInOptionsResponse:
        if self._people is None:
            return api.GetSignInOptionsResponse()
        settings = self._people.provider.settings
        return api.GetSignInOptionsResponse(issuer=settings.issuer, board_url=settings.board_url or "")

    @_asks_the_provider
    async def StartDeviceSignIn(
        self, _request: api.StartDeviceSignInRequest, _: Caller
    ) -> api.StartDeviceSignInResponse:
        return await self._require_provider().provider.start_device()

    @_asks_the_provider
    async def FinishDeviceSignIn(
        self, request: api.FinishDeviceSignInRequest, _: Caller
    ) -> api.FinishDeviceSignInResponse:
        secret, slow_down = await self._require_provider().finish_device(_given(request.attempt, "attempt"))
        return api.FinishDeviceSignInResponse(
            sign_in=await self._token(secret) if secret else None, slow_down=slow_down
        )

    @_asks_the_provider
    async def StartBrowserSignIn(
        self, _request: api.StartBrowserSignInRequest, _: Caller
    ) -> api.StartBrowserSignInResponse:
        return await self._require_provider().provider.start_browser()

    @_asks_the_provider
    async def FinishBrowserSignIn(
        self, request: api.FinishBrowserSignInRequest, _: Caller
    ) -> api.FinishBrowserSignInResponse:
        attempt, query = _given(request.attempt, "attempt"), _given(request.query, "query")
        secret = await self._require_provider().finish_browser(attempt, query)
        return api.FinishBrowserSignInResponse(sign_in=await self._token(secret))

    @_asks_the_provider
    async def ExchangeIdToken(self, request: api.ExchangeIdTokenRequest, _: Caller) -> api.ExchangeIdTokenResponse:
        if self._ci_jobs is None:
            raise NotFound("This lab has no rules for CI jobs' ID tokens. Ask an admin for a token.")
        secret = await self._ci_jobs.exchange(_given(request.id_token.strip(), "ID token"))
        return api.ExchangeIdTokenResponse(sign_in=await self._token(secret))

    @_asks_the_provider
    async def RefreshSignIn(self, request: api.RefreshSignInRequest, _: Caller) -> api.RefreshSignInResponse:
        secret = _given(request.secret, "secret")
        async with self._database.reading() as connection:
            record = await records.live(connection, secret)
        if not record.ci_rule and self._people and record.issuer == self._people.provider.settings.issuer:
            await self._people.confirm(record, secret)
        elif not (self._ci_jobs and self._ci_jobs.still_admits(record)):
            giver = f"CI rule {record.ci_rule}" if record.ci_rule else "provider"
            why = f"The lab no longer has the {giver} that gave this sign-in."
            await records.end(self._database, record, "service:identity", why)
            raise Unauthenticated(why)
        return api.RefreshSignInResponse(sign_in=await self._token(secret))

    @allow(Users.WITHOUT_TOKEN)
    async def EndSignIn(self, request: api.EndSignInRequest, _: Caller) -> api.EndSignInResponse:
        async with self._database.reading() as connection:
            record = await store.find(connection, digest_of(_given(request.secret, "secret")))
        if record and not record.is_revoked:
            await records.end(self._database, record, record.user, "signed out")
        return api.EndSignInResponse()

    @allow(Users.ADMINS)
    async def LinkAccount(self, request: api.LinkAccountRequest, caller: Caller) -> api.LinkAccountResponse:
        name, subject = rules.user_name(request.user), _given(request.subject, "subject", _LONGEST_SUBJECT)
        people = self._require_provider()

        async def link(connection: Connection) -> api.LinkAccountResponse:
            return api.LinkAccountResponse(user=await people.link(connection, name, subject, caller.name))

        key = request_key(caller, request.request_id, request)
        return await once(self._database, key, api.LinkAccountResponse, trust.changing(link))

    def _require_provider(self) -> People:
        if self._people is None:
            raise NotFound("This lab has no provider to sign in through. Ask an admin for a token.")
        return self._people

    async def _token(self, secret: str) -> api.SignIn:
        return await records.new_token(self._database, secret, self._token_lifetime)


def _given(text: str, name: str, limit: int = _LONGEST_TEXT) -> str:
    if not text:
        raise InvalidArgument(f"The {name} is empty.")
    return checked_text(text, name, limit)
