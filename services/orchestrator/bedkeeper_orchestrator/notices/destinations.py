"""The SQL of destinations, and of the deliveries that wait for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import quote

from bedkeeper.api.orchestrator.v1.notice_pb2 import Destination, Notice
from bedkeeper.contract.destinations import is_webhook, scheme_of
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper.errors import LimitExceeded, NotFound
from bedkeeper_common.database import Connection

MAX_DESTINATIONS = 32
_USER = "{user}"
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper destinations', 0))"
_COUNT_OTHERS = "SELECT count(*) FROM orchestrator.destinations WHERE name <> $1"
_PUT = """
    INSERT INTO orchestrator.destinations (name, url, secret, is_personal, kinds) VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT ON CONSTRAINT one_destination_per_name
    DO UPDATE SET url = $2, secret = $3, is_personal = $4, kinds = $5, failure = ''
"""
# Only those that wait out a back-off: one that is due sooner may be on its way.
_TRY_AGAIN = """
    UPDATE orchestrator.deliveries SET next_try_at = now() WHERE destination = $1 AND next_try_at > now() + $2
"""
_LIST = """
    SELECT d.name, d.url, d.is_personal, d.kinds, d.given_up, d.last_delivered_at, d.failure,
        (SELECT count(*) FROM orchestrator.deliveries w WHERE w.destination = d.name) AS waiting
    FROM orchestrator.destinations d WHERE $1 IN ('', d.name) ORDER BY d.name
"""
_TARGET = "SELECT url, secret FROM orchestrator.destinations WHERE name = $1"
_REMOVE = "DELETE FROM orchestrator.destinations WHERE name = $1 RETURNING name"
_DUE = """
    SELECT d.name FROM orchestrator.destinations d
    WHERE EXISTS (SELECT FROM orchestrator.deliveries w WHERE w.destination = d.name AND w.next_try_at <= now())
"""
_CLAIM = """
    UPDATE orchestrator.deliveries w SET tries = w.tries + 1, next_try_at = clock_timestamp() + $2
    FROM orchestrator.notices n, orchestrator.destinations d
    WHERE n.serial = w.notice AND d.name = w.destination AND (w.notice, w.destination, w.person) = (
        SELECT notice, destination, person FROM orchestrator.deliveries
        WHERE destination = $1 AND next_try_at <= now() ORDER BY next_try_at, notice LIMIT 1 FOR UPDATE SKIP LOCKED
    )
    RETURNING d.url, d.secret, w.notice, w.person, w.tries, n.record, now() - n.created_at AS age
"""
_THIS = "destination = $1 AND notice = $2 AND person = $3"
_DELETE = f"DELETE FROM orchestrator.deliveries WHERE {_THIS}"
_PUT_OFF = f"UPDATE orchestrator.deliveries SET next_try_at = clock_timestamp() + $4 WHERE {_THIS}"
_NOTE_TRY = """
    UPDATE orchestrator.destinations SET failure = $2, given_up = given_up + $3,
        last_delivered_at = CASE WHEN $2 = '' THEN clock_timestamp() ELSE last_delivered_at END
    WHERE name = $1
"""


@dataclass(frozen=True)
class Target:
    url: str = field(repr=False)
    secret: str = field(repr=False)

    def for_person(self, person: str) -> "Target":
        return Target(self.url.replace(_USER, quote(person, safe="")), self.secret)


@dataclass(frozen=True)
class Delivery:
    destination: str
    serial: int
    person: str
    target: Target
    notice: Notice
    # Including this one.
    tries: int
    age: timedelta


async def put(connection: Connection, name: str, target: Target, kinds: Sequence[int], claim: timedelta) -> None:
    await connection.execute(_LOCK)
    if await connection.fetchval(_COUNT_OTHERS, name) >= MAX_DESTINATIONS:
        raise LimitExceeded(f"A lab has at most {MAX_DESTINATIONS} destinations. Remove one first.")
    await connection.execute(_PUT, name, target.url, target.secret, _USER in target.url, kinds)
    await connection.execute(_TRY_AGAIN, name, claim)


async def listed(connection: Connection, name: str = "") -> list[Destination]:
    return [
        Destination(
            name=row["name"],
            is_webhook=is_webhook(row["url"]),
            scheme=scheme_of(row["url"]),
            is_personal=row["is_personal"],
            kinds=row["kinds"],
            waiting=row["waiting"],
            given_up=row["given_up"],
            last_delivered_at=to_timestamp(row["last_delivered_at"]),
            failure=row["failure"],
        )
        for row in await connection.fetch(_LIST, name)
    ]


async def target_of(connection: Connection, name: str) -> Target:
    if (row := await connection.fetchrow(_TARGET, name)) is None:
        raise _not_found(name)
    return Target(*row)


async def remove(connection: Connection, name: str) -> None:
    if not await connection.fetchval(_REMOVE, name):
        raise _not_found(name)


async def due(connection: Connection) -> list[str]:
    return [name for (name,) in await connection.fetch(_DUE)]


async def claim(connection: Connection, name: str, lasting: timedelta) -> Delivery | None:
    if (row := await connection.fetchrow(_CLAIM, name, lasting)) is None:
        return None
    target, notice = Target(row["url"], row["secret"]).for_person(row["person"]), Notice.FromString(row["record"])
    return Delivery(name, row["notice"], row["person"], target, notice, row["tries"], row["age"])


async def record_try(connection: Connection, delivery: Delivery, failure: str, retry_in: timedelta | None) -> None:
    """With no `retry_in`, the delivery is over."""
    # The destination first, which is the order in which `put` and `remove` take their locks.
    await connection.execute(_NOTE_TRY, delivery.destination, failure, int(bool(failure) and retry_in is None))
    key = (delivery.destination, delivery.serial, delivery.person)
    if retry_in is None:
        await connection.execute(_DELETE, *key)
    else:
        await connection.execute(_PUT_OFF, *key, retry_in)


def _not_found(name: str) -> NotFound:
    return NotFound(f"There is no destination {name!r}. See `bedkeeper destination list`.")
