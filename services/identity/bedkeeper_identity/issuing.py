"""The tokens table, and the signing of what it records."""

from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import timedelta
from uuid import UUID, uuid4

import asyncpg
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from bedkeeper.api.identity.v1.identity_service_pb2 import TokenInfo, User
from bedkeeper.errors import NotAvailableToYou, Unauthenticated
from bedkeeper_common import tokens
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Connection, Database

# An expired token is refused without its record, which stays this long only for people to see.
_EXPIRED_TOKEN_RETENTION = timedelta(days=90)
_INFO = 'token_id::text, subject AS "user", issued_at, expires_at, revoked_at'
# A JWT counts whole seconds, and the record must agree with it.
_ISSUE = f"""
    INSERT INTO identity.tokens (token_id, subject, service, rights, key_id, issued_at, expires_at, agent_id)
    SELECT $1, $2, $3, $4, key_id, now(), date_trunc('second', now() + $5::interval), $6
    FROM identity.signing_keys ORDER BY created_at DESC LIMIT 1
    RETURNING {_INFO}
"""
_CLAIMS = """
    SELECT subject, service, agent_id::text, rights, expires_at, key_id, private_key
    FROM identity.tokens JOIN identity.signing_keys USING (key_id) WHERE token_id = $1
"""
# A ticket ends no later than the token that it came from.
_TICKET_TERMS = """
    SELECT date_trunc('second', least(now() + $2::interval, expires_at)) AS expires_at, now(), k.key_id, k.private_key
    FROM identity.tokens, (SELECT key_id, private_key FROM identity.signing_keys ORDER BY created_at DESC LIMIT 1) k
    WHERE token_id = $1 AND revoked_at IS NULL
"""
# A sign-in moves to the newest key, so retiring an old one ends only those that have not been refreshed since.
_SHORT_TERMS = f"""
    UPDATE identity.tokens SET key_id = k.newest
    FROM (SELECT key_id AS newest, private_key FROM identity.signing_keys ORDER BY created_at DESC LIMIT 1) k
    WHERE token_id = $1 AND revoked_at IS NULL
    RETURNING date_trunc('second', least(now() + $2::interval, expires_at)) AS ends_at, now(),
        key_id, private_key, {_INFO}
"""
_EXTEND = "UPDATE identity.tokens SET expires_at = date_trunc('second', now() + $2::interval) WHERE token_id = $1"
_IS_DISABLED = "SELECT disabled FROM identity.users WHERE name = $1"
_GET = f"SELECT {_INFO} FROM identity.tokens WHERE token_id = $1"
_LIST = f"SELECT serial, {_INFO} FROM identity.tokens WHERE subject = $1 AND serial > $2 ORDER BY serial LIMIT $3"
_NEWEST_VALID_FOR = f"""
    SELECT {_INFO} FROM identity.tokens WHERE subject = $1 AND revoked_at IS NULL AND expires_at > now() + $2::interval
        AND key_id = (SELECT key_id FROM identity.signing_keys ORDER BY created_at DESC LIMIT 1)
    ORDER BY serial DESC LIMIT 1
"""
_REVOKE = f"""
    WITH revoked AS (
        UPDATE identity.tokens SET revoked_at = coalesce(revoked_at, now())
        WHERE token_id = $1 OR subject = $2 RETURNING serial, {_INFO}
    )
    SELECT serial, token_id, "user", issued_at, expires_at, revoked_at FROM revoked ORDER BY serial
"""


async def issue(connection: Connection, bearer: Caller, lifetime: timedelta) -> TokenInfo:
    if await connection.fetchval(_IS_DISABLED, bearer.name):
        raise NotAvailableToYou(
            f"The user {bearer.name} is disabled. An admin undoes that with `bedkeeper user enable {bearer.name}`."
        )
    [row] = await connection.fetch(
        _ISSUE, uuid4(), bearer.name, bearer.service, bearer.user.SerializeToString(), lifetime, bearer.agent_id or None
    )
    return _info(row)


async def signed(connection: Connection, info: TokenInfo) -> str:
    """The token for a record. It is the same every time, which is how a repeated request gets its first answer."""
    [row] = await connection.fetch(_CLAIMS, UUID(info.token_id))
    bearer = Caller(User.FromString(row["rights"]), row["service"] and Service(row["service"]), info.token_id)
    if row["agent_id"]:
        bearer = replace(bearer, agent=row["subject"].partition(":")[2], agent_id=row["agent_id"])
    return _sign(tokens.Claims(bearer, row["expires_at"]), row)


async def ticket(connection: Connection, bearer: Caller, agent_id: str, lifetime: timedelta) -> tuple[str, timedelta]:
    """A ticket, and how long it lasts. It needs no record: it is valid only while the bearer's token is."""
    if (row := await connection.fetchrow(_TICKET_TERMS, UUID(bearer.token_id), lifetime)) is None:
        raise Unauthenticated("The token has been revoked. Ask an admin for a new one.")
    return _sign(tokens.Claims(bearer, row["expires_at"], agent_id), row), row["expires_at"] - row["now"]


async def short_token(
    connection: Connection, token_id: UUID, user: User, lifetime: timedelta
) -> tuple[str, timedelta, TokenInfo]:
    """A token with a record's id that ends sooner than the record, how long it lasts, and the record."""
    if (row := await connection.fetchrow(_SHORT_TERMS, token_id, lifetime)) is None:
        raise Unauthenticated("The sign-in has been ended or revoked. Sign in again.")
    bearer = Caller(tokens.own_rights(user), token_id=str(token_id))
    claims = tokens.Claims(bearer, row["ends_at"], sign_in_ends_at=row["expires_at"])
    return _sign(claims, row), row["ends_at"] - row["now"], _info(row)


async def extend(connection: Connection, token_id: UUID, lifetime: timedelta) -> None:
    await connection.execute(_EXTEND, token_id, lifetime)


async def find(connection: Connection, token_id: UUID) -> TokenInfo | None:
    row = await connection.fetchrow(_GET, token_id)
    return _info(row) if row else None


async def newest_valid_for(connection: Connection, subject: str, at_least: timedelta) -> TokenInfo | None:
    row = await connection.fetchrow(_NEWEST_VALID_FOR, subject, at_least)
    return _info(row) if row else None


async def listed(connection: Connection, subject: str, after: int, limit: int) -> list[tuple[int, TokenInfo]]:
    """Tokens with their serial numbers, oldest first."""
    return [(row["serial"], _info(row)) for row in await connection.fetch(_LIST, subject, after, limit)]


async def revoke(connection: Connection, *, token_id: UUID | None = None, subject: str = "") -> list[TokenInfo]:
    return [_info(row) for row in await connection.fetch(_REVOKE, token_id, subject)]


def delete_expired(database: Database) -> AsyncIterator[int]:
    return delete_in_steps(database, "identity.tokens", "expires_at < now() - $1::interval", _EXPIRED_TOKEN_RETENTION)


def _sign(claims: tokens.Claims, key: asyncpg.Record) -> str:
    return tokens.sign(claims, key_id=key["key_id"], key=Ed25519PrivateKey.from_private_bytes(key["private_key"]))


def _info(row: asyncpg.Record) -> TokenInfo:
    return TokenInfo(**{name: value for name, value in row.items() if name in TokenInfo.DESCRIPTOR.fields_by_name})
