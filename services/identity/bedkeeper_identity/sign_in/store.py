"""The accounts and sign_ins tables."""

from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from bedkeeper_common.database import Connection

_USER_OF = "SELECT user_name FROM identity.accounts WHERE issuer = $1 AND subject = $2"
_LINK = """
    INSERT INTO identity.accounts (issuer, subject, user_name) VALUES ($1, $2, $3)
    ON CONFLICT ON CONSTRAINT one_account_per_user DO UPDATE SET issuer = $1, subject = $2
"""
_ADD = """
    INSERT INTO identity.sign_ins (token_id, secret_digest, issuer, subject, ci_rule, refresh_token)
    VALUES ($1, $2, $3, $4, $5, $6)
"""
_FIND = """
    SELECT token_id, t.subject, issuer, s.subject, ci_rule, expires_at - now(), revoked_at IS NOT NULL
    FROM identity.sign_ins s JOIN identity.tokens t USING (token_id) WHERE secret_digest = $1
"""
_OF_PERSON = """
    SELECT token_id FROM identity.sign_ins JOIN identity.tokens t USING (token_id)
    WHERE t.subject = $1 AND ci_rule IS NULL AND revoked_at IS NULL AND expires_at > now()
"""
_BEGIN_ASKING = """
    UPDATE identity.sign_ins SET asking_until = now() + $2::interval
    WHERE token_id = $1 AND refresh_token IS NOT NULL AND coalesce(asking_until < now(), true) RETURNING refresh_token
"""
_END_ASKING = """
    UPDATE identity.sign_ins SET asking_until = NULL, refresh_token = coalesce($2, refresh_token) WHERE token_id = $1
"""


@dataclass(frozen=True)
class Record:
    token_id: UUID
    user: str
    issuer: str
    subject: str
    ci_rule: str | None
    time_left: timedelta
    is_revoked: bool


async def user_of(connection: Connection, issuer: str, subject: str) -> str | None:
    name: str | None = await connection.fetchval(_USER_OF, issuer, subject)
    return name


async def link(connection: Connection, issuer: str, subject: str, user: str) -> None:
    await connection.execute(_LINK, issuer, subject, user)


async def add(
    connection: Connection,
    token_id: UUID,
    secret_digest: bytes,
    issuer: str,
    subject: str,
    *,
    ci_rule: str | None = None,
    refresh_token: bytes | None = None,
) -> None:
    await connection.execute(_ADD, token_id, secret_digest, issuer, subject, ci_rule, refresh_token)


async def find(connection: Connection, secret_digest: bytes) -> Record | None:
    row = await connection.fetchrow(_FIND, secret_digest)
    return Record(*row) if row else None


async def live_of_person(connection: Connection, user: str) -> list[UUID]:
    return [token_id for (token_id,) in await connection.fetch(_OF_PERSON, user)]


async def begin_asking(connection: Connection, token_id: UUID, at_most: timedelta) -> bytes | None:
    """The encrypted refresh token. None if there is none, or if another replica is using it."""
    stored: bytes | None = await connection.fetchval(_BEGIN_ASKING, token_id, at_most)
    return stored


async def end_asking(connection: Connection, token_id: UUID, refresh_token: bytes | None) -> None:
    await connection.execute(_END_ASKING, token_id, refresh_token)
