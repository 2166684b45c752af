"""Stores and reads a bundle a part at a time, so that neither dispatch nor PostgreSQL holds the whole in memory."""

import hashlib
from collections.abc import AsyncIterator
from datetime import timedelta

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import PutBundlePartRequest
from bedkeeper.contract.bundles import PART_BYTES, require_size
from bedkeeper.contract.digests import is_sha256
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Connection, Database
from bedkeeper_dispatch.store import Store

_UNCHECKED_PARTS_LAST = timedelta(days=1)

_RENEW = """
    UPDATE dispatch.bundles SET stored_at = clock_timestamp()
    WHERE digest = $2 AND EXISTS (SELECT FROM dispatch.uploads WHERE owner = $1 AND digest = $2) RETURNING true
"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper bundle ' || $1 || ' ' || $2, 0))"
_PUT_UNCHECKED = """
    INSERT INTO dispatch.unchecked_parts (owner, digest, position, content) VALUES ($1, $2, $3, $4)
    ON CONFLICT ON CONSTRAINT one_unchecked_part_per_position
    DO UPDATE SET content = excluded.content, stored_at = excluded.stored_at
"""
_UNCHECKED = "SELECT content FROM dispatch.unchecked_parts WHERE owner = $1 AND digest = $2 AND position = $3 FOR SHARE"
# xmax is 0 for a row that was inserted, and not for one that was updated.
_ADD_BUNDLE = """
    INSERT INTO dispatch.bundles (digest, content) VALUES ($1, '')
    ON CONFLICT ON CONSTRAINT one_bundle_per_digest DO UPDATE SET stored_at = excluded.stored_at RETURNING xmax = 0
"""
_ADD_PARTS = """
    INSERT INTO dispatch.bundle_parts
    SELECT digest, position, content FROM dispatch.unchecked_parts WHERE owner = $1 AND digest = $2 AND position <= $3
"""
_ADD_UPLOAD = "INSERT INTO dispatch.uploads (owner, digest) VALUES ($1, $2) ON CONFLICT DO NOTHING"
_DROP_UNCHECKED = "DELETE FROM dispatch.unchecked_parts WHERE owner = $1 AND digest = $2"
_PART = f"""
    SELECT coalesce(
        (SELECT content FROM dispatch.bundle_parts WHERE digest = $1 AND position = $2),
        substring(content FROM $2 + 1 FOR {PART_BYTES})
    )
    FROM dispatch.bundles WHERE digest = $1
"""


class BundlePruned(Exception):
    pass


async def put_part(store: Store, owner: str, part: PutBundlePartRequest) -> bool:
    """True once the owner has the whole bundle stored."""
    require_size(part.size)
    digest, size = part.digest, len(part.content)
    if not is_sha256(digest):
        raise InvalidArgument("The digest is the bundle's SHA-256, in lower-case hex.")
    if part.offset % PART_BYTES or not size or size != min(PART_BYTES, part.size - part.offset):
        raise InvalidArgument("A part starts at a multiple of 1 MiB, and has 1 MiB or all that is left of the bundle.")
    # A repeat is never refused: it may belong to a request that has started its job already.
    if not await store.has_uploaded(owner, digest):
        await store.require_room(owner)
    async with store.database.transaction() as connection:
        # The owner may be sending the same bundle twice at once.
        await connection.execute(_LOCK, owner, digest)
        if await connection.fetchval(_RENEW, owner, digest):
            return True
        await connection.execute(_PUT_UNCHECKED, owner, digest, part.offset, part.content)
        if is_last := part.offset + size == part.size:
            await _accept(connection, owner, digest, part.offset)
    store.storage.add(owner, size)
    return is_last


async def _accept(connection: Connection, owner: str, digest: str, last: int) -> None:
    found = hashlib.sha256()
    for position in range(0, last + 1, PART_BYTES):
        content = await connection.fetchval(_UNCHECKED, owner, digest, position) or b""
        if position < last and len(content) != PART_BYTES:
            raise InvalidArgument(f"The part at {position:,} has not been sent whole. Send the parts in order.")
        found.update(content)
    if found.hexdigest() != digest:
        raise InvalidArgument("The parts do not have this digest. Send them all again.")
    if await connection.fetchval(_ADD_BUNDLE, digest):
        await connection.execute(_ADD_PARTS, owner, digest, last)
    await connection.execute(_ADD_UPLOAD, owner, digest)
    await connection.execute(_DROP_UNCHECKED, owner, digest)


async def parts_of(database: Database, digest: str) -> AsyncIterator[bytes]:
    position = 0
    while position % PART_BYTES == 0:
        async with database.reading() as connection:
            part: bytes | None = await connection.fetchval(_PART, digest, position)
        if part is None:
            raise BundlePruned
        if not part:
            return
        position += len(part)
        yield part


def delete_unchecked_parts(database: Database) -> AsyncIterator[int]:
    return delete_in_steps(
        database, "dispatch.unchecked_parts", "stored_at < now() - $1::interval", _UNCHECKED_PARTS_LAST
    )
