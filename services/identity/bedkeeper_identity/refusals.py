"""The refusals table. It keeps a fixed number of each user's, so one user's script pushes out nobody else's."""

from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from hashlib import sha256

from bedkeeper.api.identity.v1.identity_service_pb2 import Refusal
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Connection, Database

KEPT_FOR = timedelta(days=7)
MOST_PER_USER = 200
# Two batches with the same users in another order would deadlock.
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper refusals', 0))"
_ADD = """
    INSERT INTO identity.refusals AS r ("user", digest, count, refusal) VALUES ($1, $2, $3, $4)
    ON CONFLICT ON CONSTRAINT one_row_per_refusal
    DO UPDATE SET serial = excluded.serial, count = r.count + excluded.count, refusal = excluded.refusal
"""
_TRIM = f"""
    DELETE FROM identity.refusals WHERE "user" = $1 AND serial <= (
        SELECT serial FROM identity.refusals WHERE "user" = $1 ORDER BY serial DESC OFFSET {MOST_PER_USER} LIMIT 1
    )
"""
_LIST = """
    SELECT serial, count, refusal FROM identity.refusals WHERE $1 IN ('', "user") AND serial < $2
    ORDER BY serial DESC LIMIT $3
"""


async def add(connection: Connection, refusals: Sequence[Refusal]) -> None:
    await connection.execute(_LOCK)
    await connection.executemany(
        _ADD, [(each.user, _digest(each), each.count, each.SerializeToString()) for each in refusals]
    )
    await connection.executemany(_TRIM, [(user,) for user in {each.user for each in refusals}])


async def newest(connection: Connection, user: str, before: int, limit: int) -> list[tuple[int, Refusal]]:
    """Each with its serial number. An empty `user` stands for all, and a `before` of 0 for now."""
    found = []
    for serial, count, encoded in await connection.fetch(_LIST, user, before or 2**62, limit):
        refusal = Refusal.FromString(encoded)
        refusal.count = count
        found.append((serial, refusal))
    return found


def delete_expired(database: Database) -> AsyncIterator[int]:
    return delete_in_steps(database, "identity.refusals", "at < now() - $1::interval", KEPT_FOR)


def _digest(refusal: Refusal) -> bytes:
    return sha256(f"{refusal.at.seconds // 60} {refusal.acted_by} {refusal.call} {refusal.message}".encode()).digest()
