"""The agents table. Change it only under `trust.changing`, which runs changes one at a time, except to `announce`."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import asyncpg

from bedkeeper.api.identity.v1 import agent_service_pb2 as api
from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.contract.agents import ABSENT_AFTER
from bedkeeper.errors import AlreadyExists, NotFound, Unauthenticated
from bedkeeper_common.callers import Caller
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Connection, Database
from bedkeeper_identity import issuing

# So long, a host that returns is told why it was ended, and not just that it is unknown.
_ENDED_RETENTION = timedelta(days=90)
LISTENING_PERIOD = timedelta(seconds=4)
_NEW_CODE = "An admin gets a new code with `bedkeeper agent add {name}`."

_INVITE = """
    INSERT INTO identity.agents (agent_id, name, code_digest, code_expires_at) VALUES ($1, $2, $3, now() + $4::interval)
    ON CONFLICT ON CONSTRAINT one_agent_per_code DO NOTHING RETURNING true
"""
_END = """
    UPDATE identity.agents SET ended_at = now(), end_reason = $3
    WHERE name = $1 AND (joined_at IS NOT NULL) = $2 AND ended_at IS NULL
"""
_BY_CODE = """
    SELECT agent_id, name, secret_digest, ended_at, end_reason, code_expires_at <= now() AS has_expired
    FROM identity.agents WHERE code_digest = $1
"""
_BY_SECRET = "SELECT name, ended_at, end_reason FROM identity.agents WHERE secret_digest = $1"
_JOIN = """
    UPDATE identity.agents SET secret_digest = $2, endpoint = $3, version = $4, joined_at = now(), last_seen_at = now()
    WHERE agent_id = $1
"""
# An absence is known by its `last_seen_at`. If an agent that is starting moved that, it would seem to have gone again.
_ANNOUNCE = """
    UPDATE identity.agents
    SET endpoint = $2, version = $3, is_serving = $4, last_seen_at = CASE WHEN $4 THEN now() ELSE last_seen_at END
    WHERE secret_digest = $1 AND ended_at IS NULL RETURNING name, agent_id::text
"""
# A longer gap in `listening` is an outage of the hub. The clock of an agent's silence stops there.
_OUTAGE_BEGAN = "(SELECT noted_at + interval '10 s' FROM identity.listening)"
_IS_PRESENT = f"is_serving AND greatest(last_seen_at, excused_at) > least(now(), {_OUTAGE_BEGAN}) - $1::interval"
_NOTE_LISTENING = f"""
    WITH excused AS (
        UPDATE identity.agents SET excused_at = now()
        WHERE {_OUTAGE_BEGAN} < now() AND ended_at IS NULL AND {_IS_PRESENT}
    )
    UPDATE identity.listening SET noted_at = greatest(noted_at, now())
"""
_ABSENT = f"""
    SELECT name, max(last_seen_at) FROM identity.agents WHERE joined_at IS NOT NULL
    GROUP BY name HAVING NOT bool_or(ended_at IS NULL AND {_IS_PRESENT})
"""
# A row for each name: its agent if one has joined, and else its code.
_CURRENT = f"""
    SELECT DISTINCT ON (name) name, agent_id::text, endpoint, version, joined_at, last_seen_at,
        {_IS_PRESENT} AS is_present,
        max(code_expires_at) FILTER (WHERE joined_at IS NULL) OVER (PARTITION BY name) AS code_expires_at
    FROM identity.agents WHERE ended_at IS NULL AND (joined_at IS NOT NULL OR code_expires_at > now())
"""
_GET = f"{_CURRENT} AND name = $2 ORDER BY name, joined_at NULLS LAST"
_LIST = f"{_CURRENT} AND name > $2 ORDER BY name, joined_at NULLS LAST LIMIT $3"
_LIST_ABSENT = f"""
    SELECT agent.* FROM ({_CURRENT} AND name > $2 ORDER BY name, joined_at NULLS LAST) agent
    WHERE joined_at IS NOT NULL AND is_present IS NOT TRUE ORDER BY name LIMIT $3
"""


async def invite(connection: Connection, name: str, code_digest: bytes, lifetime: timedelta) -> None:
    await connection.execute(_END, name, False, "a newer code was made for its name")
    if not await connection.fetchval(_INVITE, uuid4(), name, code_digest, lifetime):
        raise AlreadyExists("That code is on record already. Make a new secret for each code.")


async def join(
    connection: Connection, code_digest: bytes, secret_digest: bytes, endpoint: api.AgentEndpoint, version: str
) -> str:
    """Gives the agent's name."""
    if (code := await connection.fetchrow(_BY_CODE, code_digest)) is None:
        raise Unauthenticated(f"This hub has no record of the join code. {_NEW_CODE.format(name='NAME')}")
    name: str = code["name"]
    advice = _NEW_CODE.format(name=name)
    if code["secret_digest"] not in (None, secret_digest):
        raise Unauthenticated(f"The join code has been used, and works only once. {advice}")
    if code["ended_at"]:
        raise Unauthenticated(f"The join code no longer works: {_ending(code)}. {advice}")
    if code["secret_digest"]:
        return name  # Its first answer was lost.
    if code["has_expired"]:
        raise Unauthenticated(f"The join code has expired. {advice}")
    if await connection.fetchrow(_BY_SECRET, secret_digest):
        raise AlreadyExists("That agent_secret is on record already. Make a new one for each code.")
    await _end_agent(connection, name, f"the host at {endpoint.host} joined under its name")
    await connection.execute(_JOIN, code["agent_id"], secret_digest, endpoint.SerializeToString(), version)
    return name


async def announce(
    connection: Connection, secret_digest: bytes, endpoint: api.AgentEndpoint, version: str, *, is_serving: bool
) -> Caller:
    """Locks the agent's row, so that it cannot end, and its name pass to another, before the transaction does."""
    if row := await connection.fetchrow(_ANNOUNCE, secret_digest, endpoint.SerializeToString(), version, is_serving):
        return Caller(User(), agent=row["name"], agent_id=row["agent_id"])
    if ended := await connection.fetchrow(_BY_SECRET, secret_digest):
        raise Unauthenticated(f"This agent has ended: {_ending(ended)}. {_NEW_CODE.format(name=ended['name'])}")
    raise Unauthenticated(
        "The hub has no record of this agent, as happens after a restore from an earlier backup. "
        + _NEW_CODE.format(name="NAME")
    )


async def remove(connection: Connection, name: str, admin: str) -> None:
    reason = f"{admin} removed the agent"
    await connection.execute(_END, name, False, reason)
    await _end_agent(connection, name, reason)


async def get(connection: Connection, name: str) -> api.Agent:
    if (row := await connection.fetchrow(_GET, ABSENT_AFTER, name)) is None:
        raise NotFound(f"There is no agent {name}. An admin adds it with `bedkeeper agent add {name}`.")
    return _agent(row)


async def listed(
    connection: Connection, after: str = "", limit: int | None = None, *, only_absent: bool = False
) -> list[api.Agent]:
    return [
        _agent(row)
        for row in await connection.fetch(_LIST_ABSENT if only_absent else _LIST, ABSENT_AFTER, after, limit)
    ]


async def absent(connection: Connection) -> dict[str, datetime]:
    """When each was last seen. An agent that was removed is absent until another joins under its name."""
    return {row[0]: row[1] for row in await connection.fetch(_ABSENT, ABSENT_AFTER)}


async def note_listening(database: Database) -> AsyncIterator[int]:
    """A chore. After an outage of the hub, it gives the agents that were present the usual time to be heard again."""
    async with database.writing() as connection:
        await connection.execute(_NOTE_LISTENING, ABSENT_AFTER)
    yield 0


def delete_ended(database: Database) -> AsyncIterator[int]:
    ended_at = "coalesce(ended_at, CASE WHEN joined_at IS NULL THEN code_expires_at END)"
    return delete_in_steps(database, "identity.agents", f"{ended_at} < now() - $1::interval", _ENDED_RETENTION)


async def _end_agent(connection: Connection, name: str, reason: str) -> None:
    await connection.execute(_END, name, True, reason)
    await issuing.revoke(connection, subject=Caller(User(), agent=name).name)


def _ending(row: asyncpg.Record) -> str:
    return f"{row['end_reason']} on {row['ended_at'].astimezone(UTC):%Y-%m-%d at %H:%M} UTC"


def _agent(row: asyncpg.Record) -> api.Agent:
    if row["joined_at"] is None:
        return api.Agent(name=row["name"], state=api.AGENT_STATE_INVITED, code_expires_at=row["code_expires_at"])
    return api.Agent(
        name=row["name"],
        agent_id=row["agent_id"],
        state=api.AGENT_STATE_PRESENT if row["is_present"] else api.AGENT_STATE_ABSENT,
        endpoint=api.AgentEndpoint.FromString(row["endpoint"]),
        version=row["version"],
        joined_at=row["joined_at"],
        last_seen_at=row["last_seen_at"],
        code_expires_at=row["code_expires_at"],
    )
