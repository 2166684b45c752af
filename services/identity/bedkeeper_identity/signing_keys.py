"""Rotates the key that signs tokens. The newest key signs, and each is trusted until it is retired."""

from dataclasses import dataclass
from datetime import datetime

from bedkeeper.api.identity.v1.identity_service_pb2 import TokenInfo
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper_common.database import Connection
from bedkeeper_identity import history

_LIVE = "revoked_at IS NULL AND expires_at > now()"
# An agent needs no key: it gets a new token by itself.
_LIST = f"""
    WITH live AS (SELECT DISTINCT key_id, subject FROM identity.tokens WHERE {_LIVE} AND agent_id IS NULL)
    SELECT k.key_id, k.created_at, ARRAY(
        SELECT live.subject FROM live WHERE live.key_id = k.key_id AND NOT EXISTS (
            SELECT FROM live other JOIN identity.signing_keys newer USING (key_id)
            WHERE other.subject = live.subject AND newer.created_at > k.created_at
        )
        ORDER BY 1
    )
    FROM identity.signing_keys k WHERE k.retired_at IS NULL ORDER BY k.created_at DESC
"""
_RETIRE = f"""
    WITH retired AS (UPDATE identity.signing_keys SET retired_at = now() WHERE key_id = $1)
    UPDATE identity.tokens SET revoked_at = now() WHERE key_id = $1 AND {_LIVE}
    RETURNING token_id::text, subject AS "user", issued_at, expires_at, revoked_at
"""


@dataclass(frozen=True)
class SigningKey:
    key_id: str
    created_at: datetime
    # The users and services that have a live token from it, and none from a newer key.
    needed_by: list[str]


async def trusted(connection: Connection) -> list[SigningKey]:
    """Newest first."""
    return [SigningKey(*row) for row in await connection.fetch(_LIST)]


async def retire(connection: Connection, key_id: str, *, force: bool) -> int:
    """Gives the number of tokens that this revokes."""
    newest, *older = await trusted(connection)
    if key_id == newest.key_id:
        raise InvalidArgument("That key signs the new tokens. Rotate first.")
    if (key := next((key for key in older if key.key_id == key_id), None)) is None:
        raise NotFound(f"No trusted key has the id {key_id[:80]!r}. `bedkeeperd signing-key list` shows them.")
    if key.needed_by and not force:
        raise InvalidArgument(
            f"That would lock out {', '.join(key.needed_by)}. Give them new tokens first, or add --force."
        )
    revoked = [TokenInfo(**dict(row)) for row in await connection.fetch(_RETIRE, key_id)]
    await history.tokens_revoked(connection, "bedkeeperd:signing-key", revoked, detail=f"The key {key_id} was retired.")
    return len(revoked)
