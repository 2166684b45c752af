"""Makes a mutation safe to repeat: its answer is stored under its request id, in its own transaction.

A refusal is stored only for a caller that has lost an answer. That earlier try may yet arrive, and must not do what the
caller has been told was refused.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from google.protobuf.message import Message
from google.rpc.status_pb2 import Status

from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.contract.statuses import error_in, status_of
from bedkeeper.errors import BedkeeperError, Refused, RequestIdReused
from bedkeeper_common.arguments import checked_text
from bedkeeper_common.callers import Caller
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.digests import arguments_digest

if TYPE_CHECKING:  # A lab host has no database driver.
    from bedkeeper_common.database import Connection, Database

MAX_REQUEST_ID = 128
_LOCK_REQUEST = "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))"
# Before the digest of a stored refusal.
_REFUSED = "refused "

_Answer = TypeVar("_Answer", bound=Message)


class RequestKey(NamedTuple):
    caller: str
    request_id: str
    digest: str
    keeps_refusal: bool = False
    # The service that chose the id for `caller`, if one did.
    actor: str = ""

    @property
    def requester(self) -> str:
        """Whose id it is. A user can guess the ids that a service will use for them, and must not spend one."""
        return self.caller if self.actor in ("", self.caller) else f"{self.actor} {self.caller}"


def request_key(caller: Caller, request_id: str, arguments: Message) -> RequestKey:
    checked = checked_text(request_id, "request_id", MAX_REQUEST_ID)
    keeps_refusal = bool(checked) and caller.has_lost_an_answer
    return RequestKey(caller.name, checked, arguments_digest(arguments), keeps_refusal, caller.actor)


def reused() -> RequestIdReused:
    return RequestIdReused("This request id was used before with other arguments. Use a new id for a new request.")


def encoded(refusal: Refused) -> bytes:
    return bytes(status_of(refusal).SerializeToString())


def refusal_in(stored: bytes) -> BedkeeperError:
    return error_in(Status.FromString(stored)) or reused()


async def once(
    database: Database, key: RequestKey, answer_type: type[_Answer], change: Callable[[Connection], Awaitable[_Answer]]
) -> _Answer:
    """Run `change` in a transaction, unless this request already has an answer. The schema needs a `requests` table."""

    async def attempt() -> _Answer:
        async with database.transaction() as connection:
            if not key.request_id:
                return await change(connection)
            if (earlier := await _lock_and_find_answer(connection, database.schema, key)) is not None:
                return answer_type.FromString(earlier)
            answer = await change(connection)
            await _save(connection, database.schema, key, key.digest, answer.SerializeToString())
            return answer

    return await keeping_refusal(database, key, answer_type, attempt())


async def keeping_refusal(
    database: Database, key: RequestKey, answer_type: type[_Answer], attempt: Awaitable[_Answer]
) -> _Answer:
    """For an attempt that may be refused before it gets to `once`."""
    try:
        return await attempt
    except Refused as refusal:
        if key.keeps_refusal:
            async with database.transaction() as connection:
                if (earlier := await _lock_and_find_answer(connection, database.schema, key)) is not None:
                    return answer_type.FromString(earlier)
                await _save(connection, database.schema, key, _REFUSED + key.digest, encoded(refusal))
        raise


async def earlier_answer(connection: Connection, schema: str, key: RequestKey) -> bytes | None:
    """Raises a stored refusal."""
    find_answer = f"SELECT digest, answer FROM {schema}.requests WHERE caller = $1 AND request_id = $2"
    if (earlier := await connection.fetchrow(find_answer, key.requester, key.request_id)) is None:
        return None
    if earlier["digest"] != key.digest:
        raise refusal_in(earlier["answer"]) if earlier["digest"] == _REFUSED + key.digest else reused()
    return bytes(earlier["answer"])


def delete_expired(database: Database) -> AsyncIterator[int]:
    """The chore that forgets request ids, once the time for which they are promised is over."""
    return delete_in_steps(
        database, f"{database.schema}.requests", "created_at < now() - $1::interval", REQUEST_IDS_LAST
    )


async def _lock_and_find_answer(connection: Connection, schema: str, key: RequestKey) -> bytes | None:
    # A duplicate that arrives at the same time waits here, and then finds the answer.
    await connection.execute(_LOCK_REQUEST, f"{schema} {key.requester} {key.request_id}")
    return await earlier_answer(connection, schema, key)


async def _save(connection: Connection, schema: str, key: RequestKey, digest: str, answer: bytes) -> None:
    save_answer = f"INSERT INTO {schema}.requests (caller, request_id, digest, answer) VALUES ($1, $2, $3, $4)"
    await connection.execute(save_answer, key.requester, key.request_id, digest, answer)
