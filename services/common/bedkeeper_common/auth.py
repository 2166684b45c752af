"""Verifies tokens locally, against a copy of identity's keys and revocations that is kept fresh."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import Trust, User
from bedkeeper.errors import BedkeeperError, Unauthenticated, Unavailable
from bedkeeper.status import AFTER_LOST_ANSWER
from bedkeeper_common import logs, tokens
from bedkeeper_common.callers import ON_BEHALF_OF, Caller

POLL_PERIOD = timedelta(seconds=2)
_MOST_VERIFIED = 4096
# Tokens with made-up key ids must not turn into a flood of calls to identity.
_SHORTEST_REFRESH_GAP = timedelta(milliseconds=250)

# Given the version held, gives the current trust, or None if that version is current.
FetchTrust = Callable[[int], Awaitable[Trust | None]]


class Authenticator:
    """Goes on with the last trust it saw while identity is down, and admits nobody before it has seen any."""

    def __init__(self, fetch: FetchTrust, last_seen: Trust | None = None) -> None:
        self._fetch = fetch
        self._refreshing = asyncio.Lock()
        self._refreshed_at = -float("inf")
        self._failing = False
        self._verified: dict[str, tokens.Claims] = {}
        self._adopt(last_seen or Trust())

    async def authenticate(self, metadata: Mapping[str, str | bytes]) -> Caller:
        header = str(metadata.get("authorization", ""))
        claims = self._verified.get(header) or await self._verify(header)
        caller = claims.caller
        if claims.expires_at <= datetime.now(UTC):
            raise Unauthenticated("The token has expired. Ask an admin for a new one.")
        if caller.token_id in self._revoked:
            raise Unauthenticated("The token has been revoked. Ask an admin for a new one.")
        if AFTER_LOST_ANSWER in metadata:
            caller = replace(caller, has_lost_an_answer=True)
        if caller.service is not None:
            user = metadata.get(ON_BEHALF_OF)
            return replace(caller, user=User.FromString(user)) if isinstance(user, bytes) else caller
        listed = self._users.get(caller.user.name)
        return replace(caller, user=listed) if listed and listed.revision > caller.user.revision else caller

    async def current_user(self, name: str) -> User | None:
        """A user's rights as identity has them now, or as last seen while it is down."""
        await self.refresh()
        return self._users.get(name)

    async def keep_fresh(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(POLL_PERIOD.total_seconds())

    async def refresh(self) -> None:
        """Return once a fetch that began after this call has succeeded or failed. Concurrent calls share one."""
        asked_at = time.monotonic()
        async with self._refreshing:
            if self._refreshed_at > asked_at:
                return
            await asyncio.sleep(max(0, self._refreshed_at + _SHORTEST_REFRESH_GAP.total_seconds() - time.monotonic()))
            started_at = time.monotonic()
            await self._fetch_once()
            self._refreshed_at = started_at

    async def _fetch_once(self) -> None:
        try:
            trust = await self._fetch(self._version)
        except BedkeeperError as error:
            if not self._failing:
                logs.warning("trust_refresh_failed", reason=error.reason, message=error.message)
            self._failing = True
            return
        self._failing = False
        if trust is not None:
            self._adopt(trust)

    async def _verify(self, header: str) -> tokens.Claims:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated("No token was sent. Set BEDKEEPER_TOKEN, or send 'authorization: Bearer <token>'.")
        if len(self._verified) >= _MOST_VERIFIED:
            self._verified.clear()
        with suppress(Unauthenticated):
            self._verified[header] = claims = tokens.verify(token, self._public_keys)
            return claims
        if tokens.key_id_of(token) not in self._public_keys:
            await self.refresh()  # The key may be newer than the last poll.
        if not self._public_keys:
            raise Unavailable("Tokens cannot be verified until the identity service has been reached once.")
        return tokens.verify(token, self._public_keys)

    def _adopt(self, trust: Trust) -> None:
        self._version = trust.version
        self._public_keys = dict(trust.public_keys)
        self._revoked = frozenset(trust.revoked_token_ids)
        self._users = {user.name: user for user in trust.users}
        self._verified.clear()  # A key may have been withdrawn.
