"""`Client.notices` and `Client.destinations`."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from bedkeeper.api.orchestrator.v1 import notice_service_pb2 as api
from bedkeeper.api.orchestrator.v1.notice_pb2 import NOTICE_KIND_TEST, Destination, Notice, NoticeKind
from bedkeeper.contract.destinations import SECRET_PREFIX, is_webhook
from bedkeeper.contract.enums import word_for, words_of
from bedkeeper.errors import InvalidArgument
from bedkeeper.resources.options import DurationLike, duration_of
from bedkeeper.transport.connection import Connection

KINDS = {word: kind for word, kind in words_of(NoticeKind).items() if kind != NOTICE_KIND_TEST}


class Notices:
    """Kinds are words, such as "job_ended"."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def all(self, *, current_within: DurationLike | None = None) -> Iterator[Notice]:
        """Newest first. `current_within` gives only those that are so recent or still stand, and no outdated one."""
        request = api.ListNoticesRequest(current_within=duration_of(current_within))
        for page in self._connection.pages(request, api.ListNoticesResponse):
            yield from page.notices

    def muted(self) -> list[str]:
        return _words(self._connection.call(api.GetMutedNoticesRequest(), api.GetMutedNoticesResponse).muted)

    def mute(self, *kinds: str) -> list[str]:
        """Gives all the kinds that are then muted."""
        return _words(self._connection.call(api.MuteNoticesRequest(mute=_kinds(kinds)), api.MuteNoticesResponse).muted)

    def unmute(self, *kinds: str) -> list[str]:
        """Gives the kinds that are still muted."""
        request = api.MuteNoticesRequest(unmute=_kinds(kinds))
        return _words(self._connection.call(request, api.MuteNoticesResponse).muted)


@dataclass(frozen=True)
class StoredDestination:
    destination: Destination
    # With which a webhook's receiver checks signatures. The hub never gives it back.
    secret: str = field(repr=False)


class Destinations:
    """For admins."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def put(self, name: str, url: str, *, kinds: Iterable[str] = (), secret: str = "") -> StoredDestination:
        """Add or replace one. An http or https URL is a webhook, which gets a new secret unless one is given."""
        if is_webhook(url) and not secret:
            secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
        request = api.PutDestinationRequest(name=name, url=url, secret=secret, kinds=_kinds(kinds))
        return StoredDestination(self._connection.call(request, api.PutDestinationResponse).destination, secret)

    def all(self) -> list[Destination]:
        return list(self._connection.call(api.ListDestinationsRequest(), api.ListDestinationsResponse).destinations)

    def test(self, name: str) -> str:
        """Send a test notice now. Gives why that failed, or an empty string."""
        return self._connection.call(api.TestDestinationRequest(name=name), api.TestDestinationResponse).failure

    def remove(self, name: str) -> None:
        self._connection.call(api.RemoveDestinationRequest(name=name), api.RemoveDestinationResponse)


def _kinds(words: Iterable[str]) -> list[NoticeKind.ValueType]:
    try:
        return [KINDS[word.strip().lower().replace("-", "_")] for word in words]
    except KeyError as unknown:
        raise InvalidArgument(f"{unknown} is no kind of notice. The kinds are {', '.join(KINDS)}.") from None


def _words(kinds: Iterable[NoticeKind.ValueType]) -> list[str]:
    return [word_for(NoticeKind, kind) for kind in kinds]
