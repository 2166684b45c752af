"""Verifies tokens locally, against a copy of identity's keys and list of tokens that is kept fresh."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import Feature, Trust, User
from bedkeeper.contract.statuses import ACT_FOR, AFTER_LOST_ANSWER
from bedkeeper.errors import BedkeeperError, InvalidArgument, NotAvailableToYou, Unauthenticated, Unavailable
from bedkeeper_common import logs, tokens
from bedkeeper_common.callers import ON_BEHALF_OF, Caller, Service, acting_for, not_available

POLL_PERIOD = timedelta(seconds=2)
_MAX_CACHED_TOKENS = 4096
# What a caller can repeat at will, such as a made-up key id, must not turn into a flood of calls to identity.
_SHORTEST_REFRESH_GAP = timedelta(milliseconds=250)

# Given the version held, gives the current trust, or None if that version is current.
FetchTrust = Callable[[int], Awaitable[Trust | None]]


class ServiceTokenRefused(Unavailable):
    """Another service does not accept this one's own token."""


class Authenticator:
    """Goes on with the last trust it saw while identity is down.

    It admits nobody before it has seen any, nor once identity refuses to answer it: it would never hear of another
    revocation. With `agent_id` it is that agent's, and takes only tickets for it. Without, it takes no ticket.
    """

    def __init__(self, fetch: FetchTrust, last_seen: Trust | None = None, *, agent_id: str = "") -> None:
        self._fetch = fetch
        self._agent_id = agent_id
        self._refreshing = asyncio.Lock()
        self._refreshed_at = -float("inf")
        self._failing = False
        # After a restart it is not known, and the latest that it can be admits the fewest tokens.
        self._answered_at = datetime.now(UTC)
        self._service_token_error = ""
        self._verified: dict[str, tokens.Claims] = {}
        # Ids that identity has been asked about. Only tokens that this lab signed get here, so it stays small.
        self._rechecked_ids: set[str] = set()
        self._set_trust(last_seen or Trust())

    async def authenticate(self, metadata: Mapping[str, str | bytes]) -> Caller:
        caller = await self._bearer(str(metadata.get("authorization", "")), self._agent_id)
        if ACT_FOR in metadata:
            caller = await self._as_person(caller, str(metadata[ACT_FOR]).strip().lower())
        if AFTER_LOST_ANSWER in metadata:
            caller = replace(caller, has_lost_an_answer=True)
        # A ticket names its user itself, or the agent that has seen a service's could act for anyone.
        if caller.service is not None and not caller.ticket and isinstance(user := metadata.get(ON_BEHALF_OF), bytes):
            return replace(caller, user=User.FromString(user))
        return caller

    def signed_for(self, metadata: Mapping[str, str | bytes]) -> Caller | None:
        """Whose token a call that `authenticate` has just refused was made with, if this lab signed it."""
        claims = self._verified.get(str(metadata.get("authorization", "")))
        return claims.caller if claims and not claims.ticket_for else None

    async def ticket_holder(self, ticket: str, agent: Caller) -> Caller:
        """Who has called an agent, by the ticket that this agent shows. It must have been issued for that agent."""
        if not agent.agent_id:
            raise not_available()
        return await self._bearer(f"Bearer {ticket}", agent.agent_id)

    async def require_unrevoked(self, token_id: str) -> None:
        """For what outlasts its ticket, such as a session. Raises `Unauthenticated` once the token is revoked."""
        if not self._is_valid(token_id):
            await self._recheck_token(token_id)

    def why_not(self, token_id: str, name: str, feature: Feature.ValueType) -> str:
        """Why a user's session must end, by the last poll, in words for them. Empty if it may go on."""
        if not self._is_valid(token_id):
            return "Your token has been revoked."
        if name in self._expiries and self._expiries[name] <= datetime.now(UTC):
            return "Your token has expired."
        user = self._users.get(name)
        if (actor := self.acted_by(token_id, name)) and not (user := self._last_seen(name, actor)):
            return f"{actor} may no longer act for {name}."
        if not Caller(user or User()).has(feature):
            return "You no longer have the feature that this needs. Ask an admin of the lab."
        return ""

    @property
    def trust_version(self) -> int:
        return self._version

    def teams_by_user(self) -> dict[str, list[str]]:
        """By the last poll."""
        return {name: list(user.teams) for name, user in self._users.items() if user.teams}

    def acted_by(self, token_id: str, name: str) -> str:
        """Whose token it is, if that is not the user in whose name it was used."""
        subject = self._subjects.get(token_id, name)
        return "" if subject == name else subject

    async def _as_person(self, caller: Caller, name: str) -> Caller:
        if not name:
            raise InvalidArgument(f"The header {ACT_FOR} is empty. Name a person, or leave it out.")
        if name == caller.user.name:
            return caller
        # A ticket's user was settled when it was issued. If they could act in turn, the right would chain.
        if caller.service or caller.agent or caller.ticket:
            raise not_available()
        return replace(caller, user=await self._require_may_act(caller.user.name, name))

    async def _require_may_act(self, actor: str, name: str) -> User:
        if user := self._last_seen(name, actor) or await self.current_user(name, acted_by=actor):
            return user
        if name in self._acts_for.get(actor, ()):
            raise NotAvailableToYou(f"{name} has no valid token, so nobody may act for them. Ask an admin of the lab.")
        raise NotAvailableToYou(
            f"{actor} may not act for {name[:80]!r}. An admin allows that with `bedkeeper user set {actor} --acts-for`."
        )

    async def _bearer(self, header: str, ticket_for: str) -> Caller:
        if self._service_token_error:
            raise ServiceTokenRefused(self._service_token_error)
        claims = self._verified.get(header) or await self._verify(header)
        caller = claims.caller
        if caller.service is Service.BROKER:
            raise Unauthenticated(
                "This broker's token is good for any name, so it is no longer accepted. Upgrade the broker, and get "
                "it a new one with `bedkeeperd service-token broker --name NAME`."
            )
        if claims.ticket_for != ticket_for:
            raise Unauthenticated(
                "An agent takes only a ticket that was issued for it. Get one with AgentService/IssueTicket."
                if ticket_for
                else "That is a ticket, which only its agent takes. Send your token."
            )
        if claims.expires_at <= datetime.now(UTC) and not self._has_expired_in_outage(claims):
            raise Unauthenticated(_expiry_words(claims))
        await self.require_unrevoked(caller.token_id)
        if actor := caller.user.acted_by:
            # A service's ticket serves a job, which must still be followed to its end.
            return caller if caller.service else replace(caller, user=await self._require_may_act(actor, caller.name))
        listed = self._users.get(caller.user.name)
        return replace(caller, user=listed) if listed and listed.revision > caller.user.revision else caller

    def _has_expired_in_outage(self, claims: tokens.Claims) -> bool:
        """A sign-in's token cannot be replaced while identity is down, so it then lasts as a fixed token would."""
        if not (self._failing and claims.sign_in_ends_at):
            return False
        return self._answered_at < claims.expires_at and datetime.now(UTC) < claims.sign_in_ends_at

    async def current_user(self, name: str, *, acted_by: str = "") -> User | None:
        """A user's rights now, or None if they may no longer act: each of their tokens is revoked or has expired.

        With `acted_by`, that user too must have a valid token, and still be allowed to act for them.
        While identity is down it gives the rights last seen, and raises `Unavailable` where it would give None.
        """
        await self.refresh()
        if self._service_token_error:
            raise ServiceTokenRefused(self._service_token_error)
        if (user := self._last_seen(name, acted_by)) is None:
            self._require_identity_reachable(f"The user {name[:80]!r}")
        return user

    async def current_admins(self) -> list[str]:
        """The names of those who have a valid token. While identity is down it gives those last seen."""
        await self.refresh()
        return [name for name, user in self._users.items() if Caller(user).is_admin and self._last_seen(name)]

    def _last_seen(self, name: str, acted_by: str = "") -> User | None:
        has_token = self._valid is None or (name in self._expiries and self._expiries[name] > datetime.now(UTC))
        user = self._users.get(name) if has_token else None
        if user is None or not acted_by:
            return user
        actor = self._last_seen(acted_by)
        return acting_for(user, actor) if actor and name in self._acts_for[acted_by] else None

    async def keep_fresh(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(POLL_PERIOD.total_seconds())

    async def refresh(self, *, at_once: bool = False) -> None:
        """Return once a fetch that began after this call has succeeded or failed. Concurrent calls share one."""
        asked_at = time.monotonic()
        async with self._refreshing:
            if self._refreshed_at > asked_at:
                return
            gap = 0 if at_once and not self._failing else _SHORTEST_REFRESH_GAP.total_seconds()
            await asyncio.sleep(max(0, self._refreshed_at + gap - time.monotonic()))
            started_at = time.monotonic()
            await self._fetch_once()
            self._refreshed_at = started_at

    async def _fetch_once(self) -> None:
        try:
            trust = await self._fetch(0 if self._valid is None else self._version)
        except BedkeeperError as error:
            if isinstance(error, ServiceTokenRefused) and not self._service_token_error:
                self._service_token_error = error.message
                self._failing = False  # So that it is logged after an outage too.
            if not self._failing:
                logs.warning("trust_refresh_failed", reason=error.reason, message=error.message)
            self._failing = True
            return
        self._failing, self._service_token_error, self._answered_at = False, "", datetime.now(UTC)
        if trust is not None:
            self._set_trust(trust)

    async def _verify(self, header: str) -> tokens.Claims:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated("No token was sent. Set BEDKEEPER_TOKEN, or send 'authorization: Bearer <token>'.")
        if (key_id := tokens.key_id_of(token)) not in self._public_keys:
            await self.refresh()  # The key may be newer than the last poll.
            if key_id not in self._public_keys:
                self._require_identity_reachable("The token")
        if len(self._verified) >= _MAX_CACHED_TOKENS:
            self._verified.clear()
        self._verified[header] = claims = tokens.verify(token, self._public_keys)
        return claims

    def _is_valid(self, token_id: str) -> bool:
        return token_id not in self._revoked and (self._valid is None or token_id in self._valid)

    async def _recheck_token(self, token_id: str) -> None:
        """Returns if the token is only newer than the last poll, and raises otherwise."""
        if token_id not in self._revoked and token_id not in self._rechecked_ids:
            await self.refresh(at_once=True)
            if self._is_valid(token_id):
                return
            self._require_identity_reachable("The token")
            # A token is on record before anyone has it, so asking again would change nothing.
            self._rechecked_ids.add(token_id)
        if token_id in self._revoked:
            raise Unauthenticated("The token has been revoked. Ask an admin for a new one.")
        raise Unauthenticated(
            "The lab has no record of this token, as happens after a restore from an earlier backup. "
            "Ask an admin for a new one."
        )

    def _require_identity_reachable(self, what: str) -> None:
        if self._failing:
            raise Unavailable(
                self._service_token_error or f"{what} cannot be checked until the identity service answers. Try again."
            )

    def _set_trust(self, trust: Trust) -> None:
        valid = trust.valid_tokens
        self._version = trust.version
        self._public_keys = dict(trust.public_keys)
        # A snapshot that release 0.1.0 stored lists only the revoked.
        self._valid = frozenset(valid.token_ids) if trust.HasField("valid_tokens") else None
        self._expiries = {name: expiry.ToDatetime(UTC) for name, expiry in valid.last_expiries.items()}
        self._revoked = frozenset(trust.revoked_token_ids)
        self._subjects = dict(valid.subjects)
        self._acts_for = {user.name: frozenset(user.acts_for) for user in trust.users}
        self._users = {user.name: tokens.own_rights(user) for user in trust.users}
        self._verified.clear()  # A key may have been withdrawn.


def _expiry_words(claims: tokens.Claims) -> str:
    if claims.ticket_for:
        return "The ticket has expired. If it is a new one, check the clocks of the lab host and the hub."
    if claims.sign_in_ends_at:
        return "The token has expired. Refresh its sign-in, as `bedkeeper token` does."
    return "The token has expired. Ask an admin for a new one."
