"""Who changed which user or token. Each entry is written in the transaction of its change, and holds no secret."""

from collections.abc import Iterable

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper_common.database import Connection
from bedkeeper_common.tokens import own_rights

_ADD = 'INSERT INTO identity.history ("user", change) VALUES ($1, $2)'
_BEFORE = "serial < coalesce(nullif($1::bigint, 0), 9223372036854775807)"
_NEWEST = f"SELECT serial, at, change FROM identity.history WHERE {_BEFORE} ORDER BY serial DESC LIMIT $2"
_NEWEST_OF_USER = f"""
    SELECT serial, at, change FROM identity.history WHERE {_BEFORE} AND "user" = $3 ORDER BY serial DESC LIMIT $2
"""


async def record(
    connection: Connection,
    by: str,
    kind: api.ChangeKind.ValueType,
    user: str,
    *,
    before: api.User | None = None,
    after: api.User | None = None,
    token: api.TokenInfo | None = None,
    detail: str = "",
) -> None:
    change = api.Change(by=by, kind=kind, user=user, before=before, after=after, token=token, detail=detail)
    await connection.execute(_ADD, user, change.SerializeToString())


async def user_changed(
    connection: Connection, by: str, before: api.User | None, after: api.User, *, detail: str = ""
) -> None:
    """`before` is None for a new user. It writes nothing if only the revision differs."""
    if before is None:
        kind = api.CHANGE_KIND_USER_ADDED
    elif before.disabled != after.disabled:
        kind = api.CHANGE_KIND_USER_DISABLED if after.disabled else api.CHANGE_KIND_USER_ENABLED
    elif _without_revision(before) != _without_revision(after):
        kind = api.CHANGE_KIND_USER_CHANGED
    else:
        return
    # A user may act for thousands, and a script may add them one by one.
    kept = set(before.acts_for if before else ()) & set(after.acts_for)
    before, after = before and _not_acting_for(before, kept), _not_acting_for(after, kept)
    await record(connection, by, kind, after.name, before=before, after=after, detail=detail)


async def token_issued(connection: Connection, by: str, token: api.TokenInfo, *, detail: str = "") -> None:
    await record(connection, by, api.CHANGE_KIND_TOKEN_ISSUED, token.user, token=token, detail=detail)


async def tokens_revoked(connection: Connection, by: str, tokens: Iterable[api.TokenInfo], *, detail: str = "") -> None:
    """Of these tokens it records those that this transaction has revoked, and that had not expired."""
    now = await connection.fetchval("SELECT now()")
    for token in tokens:
        if token.revoked_at.ToDatetime(now.tzinfo) == now < token.expires_at.ToDatetime(now.tzinfo):
            await record(connection, by, api.CHANGE_KIND_TOKEN_REVOKED, token.user, token=token, detail=detail)


async def newest(connection: Connection, user: str, before: int, limit: int) -> list[tuple[int, api.Change]]:
    """Changes with their serial numbers. An empty `user` is everyone, and a `before` of 0 is no bound."""
    query = (_NEWEST_OF_USER, before, limit, user) if user else (_NEWEST, before, limit)
    found = []
    for serial, at, encoded in await connection.fetch(*query):
        change = api.Change.FromString(encoded)
        change.at.FromDatetime(at)
        found.append((serial, change))
    return found


def _not_acting_for(user: api.User, people: set[str]) -> api.User:
    copy = own_rights(user)
    copy.acts_for.extend(name for name in user.acts_for if name not in people)
    return copy


def _without_revision(user: api.User) -> api.User:
    copy = api.User()
    copy.CopyFrom(user)
    copy.ClearField("revision")
    return copy
