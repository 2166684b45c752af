"""The users table."""

import asyncpg

from bedkeeper.api.identity.v1.identity_service_pb2 import ROLE_ADMIN, User
from bedkeeper.errors import AlreadyExists, InvalidArgument, NotFound
from bedkeeper_common.database import Connection

_COLUMNS = "name, role, features, priority_ceiling, revision, acts_for, teams"
_INSERT = f"""
    INSERT INTO identity.users ({_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7)
    ON CONFLICT ON CONSTRAINT one_user_per_name DO NOTHING RETURNING true
"""
_UPDATE = """
    UPDATE identity.users
    SET role = $2, features = $3, priority_ceiling = $4, revision = $5, acts_for = $6, teams = $7
    WHERE name = $1
"""
_FIRST_UNKNOWN = "SELECT min(name) FROM (SELECT unnest($1::text[]) EXCEPT SELECT name FROM identity.users) gone (name)"
_HAS_CI_JOB = """
    SELECT true FROM identity.sign_ins JOIN identity.tokens t USING (token_id)
    WHERE t.subject = $1 AND ci_rule IS NOT NULL AND revoked_at IS NULL AND expires_at > now() LIMIT 1
"""
_SET_DISABLED = "UPDATE identity.users SET disabled = $2, revision = revision + 1 WHERE name = $1"
_GET = f"SELECT {_COLUMNS}, disabled FROM identity.users WHERE name = $1"
_LIST = f"SELECT {_COLUMNS}, disabled FROM identity.users WHERE name > $1 ORDER BY name LIMIT $2"


async def insert(connection: Connection, user: User) -> None:
    if not await connection.fetchval(_INSERT, *_values(user)):
        raise AlreadyExists(f"The user {user.name} exists already. Issue them a token, or choose another name.")


async def update(connection: Connection, user: User) -> None:
    # Whoever was given a mistyped name later on would be acted for.
    if unknown := await connection.fetchval(_FIRST_UNKNOWN, list(user.acts_for)):
        raise NotFound(f"There is no user {unknown} to act for. Add them first.")
    # A change of rights reaches the tokens that exist.
    if user.role == ROLE_ADMIN and await connection.fetchval(_HAS_CI_JOB, user.name):
        raise InvalidArgument(
            f"A CI job is signed in as {user.name}, and a CI job is never an admin. "
            f"First run `bedkeeper user revoke {user.name}`."
        )
    await connection.execute(_UPDATE, *_values(user))


async def set_disabled(connection: Connection, name: str, *, disabled: bool) -> User:
    await connection.execute(_SET_DISABLED, name, disabled)
    return await get(connection, name)


async def find(connection: Connection, name: str) -> User | None:
    row = await connection.fetchrow(_GET, name)
    return _user(row) if row else None


async def get(connection: Connection, name: str) -> User:
    if (user := await find(connection, name)) is None:
        raise NotFound(f"There is no user {name}. List the users to check the name.")
    return user


async def listed(connection: Connection, after: str = "", limit: int | None = None) -> list[User]:
    return [_user(row) for row in await connection.fetch(_LIST, after, limit)]


def _values(user: User) -> tuple[object, ...]:
    features, acts_for, teams = list(user.features), list(user.acts_for), list(user.teams)
    return user.name, user.role, features, user.priority_ceiling, user.revision, acts_for, teams


def _user(row: asyncpg.Record) -> User:
    return User(**dict(row))
