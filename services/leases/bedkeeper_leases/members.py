"""Copies who is in which team from identity into the database, where grants are decided."""

import asyncio
from contextlib import suppress
from hashlib import sha256

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common.auth import POLL_PERIOD, Authenticator
from bedkeeper_leases.commands import Member, SetMembers
from bedkeeper_leases.store import Store

_DIGEST = "SELECT members_digest FROM leases.policy"


class Members:
    def __init__(self, store: Store, authenticator: Authenticator) -> None:
        self._store = store
        self._authenticator = authenticator
        self._copying = asyncio.Lock()
        self._version = 0
        self._teams: dict[str, list[str]] = {}

    async def catch_up(self, user: User) -> None:
        """For a decision about this user, whose teams may be newer than the last poll."""
        if user.teams != self._teams.get(user.name, []):
            await self._authenticator.refresh(at_once=True)
            try:
                await self._copy()
            except OutcomeUnknown as error:  # The caller's own change has not been sent.
                raise Unavailable("The lease service could not store the teams. Try again.") from error

    async def follow_forever(self) -> None:
        while True:
            with suppress(Unavailable, OutcomeUnknown):
                await self._copy()
            await asyncio.sleep(POLL_PERIOD.total_seconds())

    async def _copy(self) -> None:
        async with self._copying:
            if (version := self._authenticator.trust_version) == self._version:
                return
            teams = self._authenticator.teams_by_user()
            members = [Member(name, team) for name in sorted(teams) for team in teams[name]]
            digest = sha256(repr(members).encode()).hexdigest() if members else ""
            # Each new token is a new version, and most change no team.
            if (await self._store.fetch(_DIGEST))[0][0] != digest:
                await self._store.change(SetMembers(members=members, digest=digest, version=version))
            self._version, self._teams = version, teams
