"""Makes a mutation safe to repeat: its answer is stored under its request id, in its own transaction."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message

from bedkeeper.errors import RequestIdReused
from bedkeeper_common.arguments import checked_text
from bedkeeper_common.callers import Caller
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.digests import arguments_digest

MAX_REQUEST_ID = 128
_LOCK_REQUEST = "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))"

_Answer = TypeVar("_Answer", bound=Message)


class RequestKey(NamedTuple):
    caller: str
    request_id: str
    digest: str


def request_key(caller: Caller, request_id: str, arguments: Message) -> RequestKey:
    return RequestKey(caller.name, checked_text(request_id, "request_id", MAX_REQUEST_ID), arguments_digest(arguments))


def reused() -> RequestIdReused:
    return RequestIdReused("This request id was used before with other arguments. Use a new id for a new request.")


async def once(
    database: Database, key: RequestKey, answer_type: type[_Answer], change: Callable[[Connection], Awaitable[_Answer]]
) -> _Answer:
    """Run `change` in a transaction, unless this request already has an answer. The schema needs a `requests` table."""
    save_answer = f"INSERT INTO {database.schema}.requests (caller, request_id, digest, answer) VALUES ($1, $2, $3, $4)"
    async with database.transaction() as connection:
        if not key.request_id:
            return await change(connection)
        # A duplicate that arrives at the same time waits here, and then finds the answer.
        await connection.execute(_LOCK_REQUEST, f"{database.schema} {key.caller} {key.request_id}")
        if (earlier := await earlier_answer(connection, database.schema, key)) is not None:
            return answer_type.FromString(earlier)
        answer = await change(connection)
        await connection.execute(save_answer, key.caller, key.request_id, key.digest, answer.SerializeToString())
        return answer


async def earlier_answer(connection: Connection, schema: str, key: RequestKey) -> bytes | None:
    find_answer = f"SELECT digest, answer FROM {schema}.requests WHERE caller = $1 AND request_id = $2"
    earlier = await connection.fetchrow(find_answer, key.caller, key.request_id)
    if earlier and earlier["digest"] != key.digest:
        raise reused()
    return bytes(earlier["answer"]) if earlier else None
