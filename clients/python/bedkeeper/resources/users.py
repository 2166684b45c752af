"""`Client.users`: users and their tokens. Mostly for admins."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.api.identity.v1.sign_in_service_pb2 import LinkAccountRequest, LinkAccountResponse
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.limits import LONGEST_TOKEN_WARNING
from bedkeeper.errors import BedkeeperError, InvalidArgument
from bedkeeper.resources.options import DurationLike, duration_of
from bedkeeper.transport.connection import Connection

_WARNING_TIMEOUT = timedelta(seconds=2)


class Users:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def me(self) -> api.WhoAmIResponse:
        return self._connection.call(api.WhoAmIRequest(), api.WhoAmIResponse)

    def current_token(self) -> str:
        """The token that this client sends, once the lab has taken it. A sign-in's is short: ask for each use."""
        self.me()
        return self._connection.bearer.token()

    def token_warning(self) -> str:
        """A sentence if the token or the sign-in is in the last quarter of its life and its last week, or else "".

        Before that week it makes no call. It is empty too if the lab does not answer.
        """
        bearer = self._connection.bearer
        if not 0 < bearer.ends_at() - time.time() <= LONGEST_TOKEN_WARNING.total_seconds():
            return ""
        try:
            info: api.TokenInfo = self._connection.once(api.WhoAmIRequest(), _WARNING_TIMEOUT).token_info
        except BedkeeperError:
            return ""
        left = timedelta(seconds=max(0, info.expires_at.seconds - int(time.time())))
        if left > min(LONGEST_TOKEN_WARNING, timedelta(seconds=info.expires_at.seconds - info.issued_at.seconds) / 4):
            return ""
        if bearer.is_refreshed:
            return f"Your sign-in ends in {format_duration(left, parts=2)}. Run `bedkeeper login` again."
        return f"Your token expires in {format_duration(left, parts=2)}. Ask an admin for a new one."

    def add(
        self,
        name: str,
        *,
        admin: bool = False,
        features: Iterable[str] | None = None,
        lifetime: DurationLike | None = None,
        teams: Iterable[str] = (),
    ) -> api.CreateUserResponse:
        """The answer holds the user's first token."""
        request = api.CreateUserRequest(
            name=name,
            role=_role(admin),
            assignment=_assignment(features),
            token_lifetime=duration_of(lifetime),
            teams=_names(teams, "teams"),
        )
        return self._connection.call(request, api.CreateUserResponse)

    def update(
        self,
        name: str,
        *,
        admin: bool | None = None,
        features: Iterable[str] | None = None,
        priority_ceiling: int | None = None,
        acts_for: Iterable[str] | None = None,
        teams: Iterable[str] | None = None,
    ) -> api.User:
        """`acts_for` replaces the list of people for whom the user may act, and `teams` all of the user's teams."""
        request = api.UpdateUserRequest(
            name=name,
            role=_role(admin),
            assignment=_assignment(features),
            priority_ceiling=priority_ceiling,
            acts_for=None if acts_for is None else api.UserNames(names=_names(acts_for, "acts_for")),
            teams=None if teams is None else api.TeamNames(names=_names(teams, "teams")),
        )
        return self._connection.call(request, api.UpdateUserResponse).user

    def disable(self, name: str, *, reason: str = "") -> api.User:
        """Revoke all of a user's tokens, and let them have no new one until they are enabled."""
        return self._connection.call(api.DisableUserRequest(name=name, reason=reason), api.DisableUserResponse).user

    def enable(self, name: str, *, reason: str = "") -> api.User:
        return self._connection.call(api.EnableUserRequest(name=name, reason=reason), api.EnableUserResponse).user

    def link(self, name: str, subject: str) -> api.User:
        """Let the provider's account with this "sub" claim sign in as the user, in place of any account before it."""
        return self._connection.call(LinkAccountRequest(user=name, subject=subject), LinkAccountResponse).user

    def history(self, name: str = "") -> Iterator[api.Change]:
        """Changes to users and tokens, newest first. With no name they are your own, or for an admin everyone's."""
        for page in self._connection.pages(api.ListChangesRequest(user=name), api.ListChangesResponse):
            yield from page.changes

    def all(self) -> Iterator[api.User]:
        for page in self._connection.pages(api.ListUsersRequest(), api.ListUsersResponse):
            yield from page.users

    def issue_token(self, name: str, *, lifetime: DurationLike | None = None) -> api.IssueTokenResponse:
        request = api.IssueTokenRequest(user=name, lifetime=duration_of(lifetime))
        return self._connection.call(request, api.IssueTokenResponse)

    def tokens(self, name: str = "") -> Iterator[api.TokenInfo]:
        for page in self._connection.pages(api.ListTokensRequest(user=name), api.ListTokensResponse):
            yield from page.tokens

    def refusals(self, name: str = "") -> Iterator[api.Refusal]:
        """Recent refused calls, newest first. With no name they are your own, or for an admin everyone's."""
        for page in self._connection.pages(api.ListRefusalsRequest(user=name), api.ListRefusalsResponse):
            yield from page.refusals

    def revoke_token(self, token_id: str) -> list[api.TokenInfo]:
        return list(self._connection.call(api.RevokeTokensRequest(token_id=token_id), api.RevokeTokensResponse).tokens)

    def revoke_all_tokens(self, name: str) -> list[api.TokenInfo]:
        return list(self._connection.call(api.RevokeTokensRequest(user=name), api.RevokeTokensResponse).tokens)


def _names(names: Iterable[str], argument: str) -> Iterable[str]:
    if isinstance(names, str):
        raise InvalidArgument(f"Give {argument} as a list of names.")
    return names


def _role(admin: bool | None) -> api.Role.ValueType:
    return {None: api.ROLE_UNSPECIFIED, False: api.ROLE_USER, True: api.ROLE_ADMIN}[admin]


def _assignment(features: Iterable[str] | None) -> api.Assignment | None:
    if features is None:
        return None
    known = words_of(api.Feature)
    words = [word.strip().lower() for word in features]
    if unknown := [word for word in words if word not in known]:
        raise InvalidArgument(f"There is no feature {unknown[0]!r}. Choose among {', '.join(known)}.")
    return api.Assignment(features=[known[word] for word in words])
