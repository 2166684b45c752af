"""The SQL of notices and of what users have muted."""

from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime, timedelta

from bedkeeper.api.leases.v1.notice_source_service_pb2 import ReadNotableEventsRequest
from bedkeeper.api.orchestrator.v1 import notice_pb2 as api
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper_common.cleaning import delete_in_steps
from bedkeeper_common.database import Connection, Database

RETENTION = timedelta(days=30)
# What a session shows beside the notices about its own lease.
_KINDS_FOR_EVERY_SESSION = (
    api.NOTICE_KIND_TOKEN_EXPIRING,
    api.NOTICE_KIND_RESERVATION_NEAR,
    api.NOTICE_KIND_RESERVATION_MOVED,
    api.NOTICE_KIND_RESERVATION_LATE,
    api.NOTICE_KIND_RESERVATION_CANCELLED,
)
_IS_MUTED = "EXISTS (SELECT FROM orchestrator.muted_notices m WHERE m.recipient = {} AND m.kind = n.kind)"
# One statement, so that no crash leaves a notice without its deliveries. The lock keeps a destination from being
# removed in between.
_ADD = f"""
    WITH added AS (
        INSERT INTO orchestrator.notices (notice_id, record, kind, recipient, lease_id, stands)
        SELECT n.notice_id, n.record, n.kind, n.recipient, n.lease_id, $6
        FROM unnest($1::uuid[], $2::bytea[], $3::integer[], $4::text[], $5::text[])
            AS n (notice_id, record, kind, recipient, lease_id)
        WHERE NOT {_IS_MUTED.format("n.recipient")}
        ON CONFLICT ON CONSTRAINT one_notice_per_id DO NOTHING RETURNING serial, kind, recipient
    )
    INSERT INTO orchestrator.deliveries (destination, notice, person)
    SELECT d.name, n.serial, person
    FROM added n, (SELECT name, kinds, is_personal FROM orchestrator.destinations FOR KEY SHARE) d,
        unnest(CASE WHEN d.is_personal AND n.recipient = '' THEN $7::text[] ELSE ARRAY[n.recipient] END) person
    WHERE (d.kinds = '{{}}' OR n.kind = ANY (d.kinds)) AND NOT {_IS_MUTED.format("person")}
"""
_STANDING = "SELECT notice_id::text FROM orchestrator.notices WHERE stands AND kind = ANY ($1)"
_SET_STANDS = "UPDATE orchestrator.notices SET stands = $2 WHERE notice_id = ANY ($1::uuid[]) AND stands <> $2"
_CURSOR = "SELECT since, after FROM orchestrator.notice_cursor"
_MOVE_CURSOR = "UPDATE orchestrator.notice_cursor SET after = $1"
_LIST = f"""
    SELECT n.serial, n.record, n.stands FROM orchestrator.notices n
    WHERE n.recipient = ANY ($2) AND ($3 = 0 OR n.serial < $3::bigint) AND NOT {_IS_MUTED.format("$1")}
        AND ($5 = '' OR n.lease_id = $5 OR n.kind = ANY ($6)) {{}}
    ORDER BY n.serial DESC LIMIT $4
"""
_IS_CURRENT = "AND (n.stands OR (n.stands IS NULL AND n.created_at > now() - $7::interval))"
_MUTED = "SELECT kind FROM orchestrator.muted_notices WHERE recipient = $1 ORDER BY kind"
_MUTE = "INSERT INTO orchestrator.muted_notices SELECT $1, unnest($2::integer[]) ON CONFLICT DO NOTHING"
_UNMUTE = "DELETE FROM orchestrator.muted_notices WHERE recipient = $1 AND kind = ANY ($2)"


class NoticeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def now(self) -> datetime:
        async with self._database.reading() as connection:
            now: datetime = await connection.fetchval("SELECT clock_timestamp()")
        return now

    async def add(self, notices: Collection[api.Notice], admins: Sequence[str], *, stands: bool | None = None) -> None:
        """Each is stored once, with a delivery for each destination that takes it."""
        if not notices:
            return
        now = await self.now()
        for notice in notices:
            if not notice.HasField("at"):
                notice.at.FromDatetime(now)
        rows = [(each.notice_id, each.SerializeToString(), each.kind, each.user, each.lease_id) for each in notices]
        async with self._database.writing() as connection:
            await connection.execute(_ADD, *zip(*rows, strict=True), stands, admins)

    async def standing(self, kinds: Collection[int]) -> set[str]:
        async with self._database.reading() as connection:
            return {notice_id for (notice_id,) in await connection.fetch(_STANDING, kinds)}

    async def set_stands(self, notice_ids: Collection[str], stands: bool) -> None:
        if notice_ids:
            async with self._database.writing() as connection:
                await connection.execute(_SET_STANDS, notice_ids, stands)

    async def cursor(self) -> ReadNotableEventsRequest:
        async with self._database.reading() as connection:
            [(since, after)] = await connection.fetch(_CURSOR)
        return ReadNotableEventsRequest(since=to_timestamp(since) if after is None else None, after=after)

    async def move_cursor(self, after: int) -> None:
        """A slower replica may move it back, which only repeats some work."""
        async with self._database.writing() as connection:
            await connection.execute(_MOVE_CURSOR, after)

    async def listed(
        self,
        user: str,
        *,
        with_admins: bool = False,
        current_within: timedelta | None,
        session_lease_id: str,
        before: int = 0,
        limit: int,
    ) -> list[tuple[int, api.Notice]]:
        """Newest first, each with its serial."""
        recipients = [user, ""] if with_admins else [user]
        condition, more = ("", ()) if current_within is None else (_IS_CURRENT, (current_within,))
        arguments = (user, recipients, before, limit, session_lease_id, _KINDS_FOR_EVERY_SESSION, *more)
        async with self._database.reading() as connection:
            rows = await connection.fetch(_LIST.format(condition), *arguments)
        found = []
        for serial, record, stands in rows:
            notice = api.Notice.FromString(record)
            notice.is_outdated = stands is False
            found.append((serial, notice))
        return found

    def delete_old(self) -> AsyncIterator[int]:
        """One that still stands is kept, or it would be sent again."""
        is_old = "created_at < now() - $1::interval AND stands IS NOT TRUE"
        return delete_in_steps(self._database, "orchestrator.notices", is_old, RETENTION)


async def muted(connection: Connection, user: str) -> list[api.NoticeKind.ValueType]:
    return [kind for (kind,) in await connection.fetch(_MUTED, user)]


async def change_muted(connection: Connection, user: str, mute: Sequence[int], unmute: Sequence[int]) -> None:
    await connection.execute(_UNMUTE, user, unmute)
    await connection.execute(_MUTE, user, mute)
