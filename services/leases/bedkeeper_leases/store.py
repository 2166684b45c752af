"""The lease service's SQL. A change is one round trip, and is decided in `functions/`."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from bedkeeper_common.database import Database
from bedkeeper_leases.batching import Batches
from bedkeeper_leases.commands import THE_SERVICE, Command, Sender
from bedkeeper_leases.views import Row

_CHANGE = "SELECT leases.change($1)"
# For a lease with nothing in doubt. No other lease's end can change this answer, so no deadline need be applied first.
_CLEAR_FENCE = """
    SELECT (
        SELECT jsonb_object_agg(k.key, k.token) FROM leases.keys k
        WHERE k.key = ANY (wanted) AND k.lease_id = l.lease_id AND k.freezes IS NULL
            AND k.pins #> '{broker,holder}' IS NULL
        HAVING count(*) = cardinality(wanted)
    )
    FROM leases.leases l, coalesce($3::text[], l.keys) wanted
    WHERE l.lease_id = $1 AND l.holder = $2 AND l.state = 'LEASE_STATE_ACTIVE' AND l.yield_by IS NULL
        AND l.expires_at > clock_timestamp()
"""
_CHECK_FENCE = "SELECT leases.check_fence($1, $2, $3)"
_NOTICE_RESTORE = "SELECT leases.change('[]') WHERE leases.has_moved()"
_PIN_HISTORY = """
    SELECT jsonb_build_object('disturbance', (SELECT to_jsonb(e) FROM leases.events e WHERE e.sequence = h.disturbed))
    FROM leases.pins p, leases.pin_history(p) h WHERE p.service = $1 AND p.pin_id = $2 AND h.pinned IS NOT NULL
"""
_LAST_CLOSURE = """
    SELECT to_jsonb(e) FROM leases.event_keys k JOIN leases.events e ON e.sequence = k.sequence
    WHERE k.key = 'lab' AND e.kind = 'EVENT_KIND_FROZEN' AND e.actor = 'service:leases' ORDER BY k.sequence DESC LIMIT 1
"""
_STORE_LIST = "SELECT leases.store_list($1, $2)"
_CATCH_UP = "SELECT leases.catch_up()"
_GET_LEASE = "SELECT to_jsonb(l) FROM leases.leases l WHERE l.lease_id = $1"
_LIST_LEASES = """
    SELECT to_jsonb(l) FROM (
        SELECT l.* FROM leases.leases l WHERE l.ended_at IS NULL
        UNION ALL
        SELECT l.* FROM leases.leases l WHERE $6 AND l.stop_by IS NOT NULL
    ) l
    WHERE l.serial > $1 AND $2 IN ('', l.holder) AND $5 IN ('', l.process->>'host')
        AND ($3 = '' OR EXISTS (SELECT FROM unnest(l.keys) named WHERE starts_with(named, $3)))
    ORDER BY l.serial LIMIT $4
"""
# A range, unlike starts_with() on a parameter, can always use the index. U+10FFFF sorts after every character.
_LIST_KEYS = """
    SELECT leases.key_state(page.key) FROM (
        SELECT DISTINCT found.key FROM unnest($1::text[]) prefix, LATERAL (
            (
                SELECT k.key FROM leases.keys k
                WHERE (k.lease_id IS NOT NULL OR k.pins IS NOT NULL OR k.freezes IS NOT NULL)
                    AND k.key > $2 AND k.key >= prefix AND k.key < prefix || chr(1114111)
                ORDER BY k.key LIMIT $3
            )
            UNION ALL
            SELECT e.key FROM leases.earmarks e WHERE e.key > $2 AND e.key >= prefix AND e.key < prefix || chr(1114111)
        ) found
        ORDER BY found.key LIMIT $3
    ) page ORDER BY page.key
"""
_LIST_EVENTS = """
    SELECT to_jsonb(e) FROM leases.events e
    WHERE {of_key} AND {of_prefix}
        AND $3 IN ('', e.actor, e.lease->>'holder')
        AND ($4::uuid IS NULL OR e.lease_id = $4)
        AND ($5::interval IS NULL OR e.at >= now() - $5)
        AND ($6::timestamptz IS NULL OR e.at >= $6)
        AND ($7::timestamptz IS NULL OR e.at < $7)
        AND ($8 = 0 OR e.sequence < $8::bigint)
    ORDER BY e.sequence DESC LIMIT $9
"""
# Apart, since behind an OR they would read the whole history to find one bed's.
_OF_KEY = "e.sequence IN (SELECT k.sequence FROM leases.event_keys k WHERE k.key = $1)"
_OF_PREFIX = """
    e.sequence IN (SELECT k.sequence FROM leases.event_keys k WHERE k.key >= $2 AND k.key < $2 || chr(1114111))
"""
# One statement, so that no event lies between the last one given and the newest one reported.
_EVENTS_AFTER = """
    SELECT jsonb_build_object(
        'newest', coalesce((SELECT max(e.sequence) FROM leases.events e), 0),
        'pruned_through', (SELECT c.pruned_through FROM leases.counters c),
        'lease_is_kept', EXISTS (SELECT FROM leases.leases l WHERE l.lease_id = $3::uuid),
        'events', ARRAY(
            SELECT to_jsonb(e) FROM leases.events e
            WHERE e.sequence > $1 AND {of_lease}
                AND ($2 = '' OR EXISTS (SELECT FROM unnest(e.keys) named WHERE starts_with(named, $2)))
            ORDER BY e.sequence LIMIT $4
        )
    )
"""
_LEASES_WITH_EVENTS = """
    SELECT DISTINCT coalesce(e.lease_id::text, '') FROM leases.events e WHERE e.sequence > $1 AND e.sequence <= $2
"""
_FIGURES = """
    SELECT jsonb_build_object(
        'sequence', coalesce((SELECT max(e.sequence) FROM leases.events e), 0),
        'happenings', (
            SELECT coalesce(jsonb_object_agg(name, count), '{}') FROM (
                SELECT CASE e.kind WHEN 'EVENT_KIND_ENDED' THEN e.lease->>'end_cause' ELSE e.kind::text END AS name,
                    count(*)
                FROM leases.events e WHERE e.sequence > $1 GROUP BY 1
            ) counted
        ),
        'leases', (
            SELECT coalesce(jsonb_object_agg(term, count), '{}')
            FROM (SELECT l.term, count(*) FROM leases.leases l WHERE l.ended_at IS NULL GROUP BY 1) counted
        ),
        'is_closed', EXISTS (SELECT FROM leases.closure),
        'waiters', count(*),
        'longest', coalesce(extract(epoch FROM clock_timestamp() - min(w.queued_at)), 0)
    ) FROM leases.waiters w WHERE w.in_line
"""
_CLOSURE = """
    SELECT to_jsonb(c) || jsonb_build_object('reopened_keys', ARRAY(
        SELECT r.key FROM leases.reopened_keys r ORDER BY r.key
    )) FROM leases.closure c
"""
_QUEUE = "SELECT leases.queue()"
_POLL = "SELECT leases.poll($1)"


@dataclass(frozen=True)
class EventFilter:
    key: str
    key_prefix: str
    user: str
    lease_id: UUID | None
    within: timedelta | None
    after: datetime | None
    before: datetime | None


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._batches = Batches(self._commit)

    async def change(self, command: Command, sender: Sender = THE_SERVICE) -> Row:
        sent = {"action": command.action, "sender": sender, "arguments": command}
        answer: Row = (await self._commit([sent]))[0] if command.is_slow else await self._batches.submit(sent)
        return answer

    async def _commit(self, commands: Sequence[Row]) -> list[Any]:
        async with self._database.writing() as connection:
            return [row[0] for row in await connection.fetch(_CHANGE, commands)]

    async def check_fence(self, lease_id: UUID, holder: str, keys: Sequence[str]) -> Row:
        async with self._database.reading() as connection:
            if tokens := await connection.fetchval(_CLEAR_FENCE, lease_id, holder, keys or None):
                return {"tokens": tokens}
            answer: Row = await connection.fetchval(_CHECK_FENCE, lease_id, holder, keys)
        return answer

    async def put_list(self, digest: str, content: Row) -> None:
        async with self._database.reading() as connection:  # A list is only a cache, so losing it changes nothing.
            await connection.execute(_STORE_LIST, digest, content)

    async def lease(self, lease_id: UUID) -> Row | None:
        rows, _ = await self._read(_GET_LEASE, lease_id)
        return rows[0] if rows else None

    async def leases(
        self, *, holder: str, key_prefix: str, host: str, after_serial: int, limit: int, with_stopping: bool = False
    ) -> list[Row]:
        return (await self._read(_LIST_LEASES, after_serial, holder, key_prefix, limit, host, with_stopping))[0]

    async def key_states(self, prefixes: Sequence[str], *, after_key: str, limit: int) -> tuple[list[Row], datetime]:
        return await self._read(_LIST_KEYS, prefixes, after_key, limit)

    async def events(self, wanted: EventFilter, *, before_sequence: int, limit: int) -> list[Row]:
        query = _LIST_EVENTS.format(
            of_key=_OF_KEY if wanted.key else "$1 = ''", of_prefix=_OF_PREFIX if wanted.key_prefix else "$2 = ''"
        )
        return (await self._read(query, *astuple(wanted), before_sequence, limit))[0]

    async def pin_history(self, service: str, pin_id: str) -> Row | None:
        await self._read(_NOTICE_RESTORE)  # Or a failover that no change has noticed yet would be missed.
        return next(iter((await self._read(_PIN_HISTORY, service, pin_id))[0]), None)

    async def last_closure(self) -> Row | None:
        async with self._database.reading() as connection:
            event: Row | None = await connection.fetchval(_LAST_CLOSURE)
        return event

    async def events_after(self, cursor: int | None, key_prefix: str, lease_id: UUID | None, limit: int) -> Row:
        query = _EVENTS_AFTER.format(of_lease="e.lease_id = $3" if lease_id else "true")
        async with self._database.reading() as connection:
            batch: Row = await connection.fetchval(query, cursor, key_prefix, lease_id, limit)
        return batch

    async def leases_with_events(self, after: int, through: int) -> list[str]:
        async with self._database.reading() as connection:
            return [row[0] for row in await connection.fetch(_LEASES_WITH_EVENTS, after, through)]

    async def figures(self, after_sequence: int) -> Row:
        return (await self._read(_FIGURES, after_sequence))[0][0]

    async def closure(self) -> Row | None:
        async with self._database.reading() as connection:
            closure: Row | None = await connection.fetchval(_CLOSURE)
        return closure

    async def queue(self) -> Row:
        return (await self._read(_QUEUE))[0][0]

    async def poll(self, replica: UUID) -> Row:
        async with self._database.reading() as connection:  # It changes only what time would have changed anyway.
            state: Row = await connection.fetchval(_POLL, replica)
        return state

    async def _read(self, query: str, *arguments: object) -> tuple[list[Row], datetime]:
        """The rows with every due lease ended, and the database time of that."""
        async with self._database.reading() as connection:
            now = await connection.fetchval(_CATCH_UP)
            return [row[0] for row in await connection.fetch(query, *arguments)], now
