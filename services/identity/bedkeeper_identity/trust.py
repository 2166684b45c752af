"""What the services poll: the signing keys' public halves, the valid and revoked tokens, and everyone's rights."""

import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from bedkeeper.api.identity.v1.identity_service_pb2 import Trust, ValidTokens
from bedkeeper_common.database import Connection, Database
from bedkeeper_identity import users

# Following the clock keeps a database restored from a backup from reusing a version that services have seen.
_RAISE_VERSION = """
    UPDATE identity.trust_version SET version = greatest(version + 1, extract(epoch FROM clock_timestamp()) * 1000000)
"""
_VERSION = "SELECT version FROM identity.trust_version"
_KEYS = "SELECT key_id, private_key FROM identity.signing_keys WHERE retired_at IS NULL"
_ADD_KEY = "INSERT INTO identity.signing_keys (key_id, private_key) VALUES ($1, $2)"
# An expired token is refused anyway. The extra day covers a service whose clock is behind.
_RECENT = "identity.tokens WHERE expires_at > now() - interval '1 day'"
_REVOKED = f"SELECT token_id::text FROM {_RECENT} AND revoked_at IS NOT NULL"
_VALID = f"SELECT subject, max(expires_at), array_agg(token_id::text) FROM {_RECENT} AND revoked_at IS NULL GROUP BY 1"

_T = TypeVar("_T")


def changing(change: Callable[[Connection], Awaitable[_T]]) -> Callable[[Connection], Awaitable[_T]]:
    """Mark a transaction as one that services must hear of. The version's row lock also runs these one at a time."""

    async def run(connection: Connection) -> _T:
        await connection.execute(_RAISE_VERSION)
        return await change(connection)

    return run


async def ensure_signing_key(database: Database) -> None:
    async with database.transaction() as connection:
        await connection.execute(_RAISE_VERSION)
        if not await connection.fetch(_KEYS):
            await add_signing_key(connection)


async def add_signing_key(connection: Connection) -> str:
    await connection.execute(_ADD_KEY, key_id := secrets.token_hex(8), Ed25519PrivateKey.generate().private_bytes_raw())
    return key_id


async def read(database: Database, known_version: int) -> Trust | None:
    """The current trust, or None if it is the known version."""
    async with database.reading() as connection:
        # The version is read first, so a change that lands during the other reads is fetched again at the next poll.
        version = await connection.fetchval(_VERSION)
        if version == known_version:
            return None
        # Then the tokens, so that their keys and users are among those that are read next.
        valid_tokens = ValidTokens()
        for subject, last_expiry, token_ids in await connection.fetch(_VALID):
            valid_tokens.token_ids.extend(token_ids)
            valid_tokens.subjects.update(dict.fromkeys(token_ids, subject))
            valid_tokens.last_expiries[subject].FromDatetime(last_expiry)
        return Trust(
            version=version,
            valid_tokens=valid_tokens,
            public_keys={
                key_id: Ed25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()
                for key_id, private_key in await connection.fetch(_KEYS)
            },
            revoked_token_ids=[token_id for (token_id,) in await connection.fetch(_REVOKED)],
            users=await users.listed(connection),
        )
