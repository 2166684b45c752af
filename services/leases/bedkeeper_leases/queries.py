"""What the lease service reads for its callers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from bedkeeper_leases.commands import UnitKey
from bedkeeper_leases.store import Store
from bedkeeper_leases.views import HeldKeys, Row

_HAS_MOVED = "SELECT WHERE leases.has_moved()"
_PIN_HISTORY = """
    SELECT jsonb_build_object(
        'disturbance', (SELECT leases.whole_event(e) FROM leases.events e WHERE e.sequence = h.disturbed)
    )
    FROM leases.pins p, leases.pin_history(p) h WHERE p.service = $1 AND p.pin_id = $2 AND h.pinned IS NOT NULL
"""
_LAST_CLOSURE = """
    SELECT to_jsonb(e) FROM leases.event_keys k JOIN leases.events e ON e.sequence = k.sequence
    WHERE k.key = 'lab' AND e.kind = 'EVENT_KIND_FROZEN' AND e.actor = 'service:leases' ORDER BY k.sequence DESC LIMIT 1
"""
_GET_LEASE = "SELECT to_jsonb(l) FROM leases.leases l WHERE l.lease_id = $1"
_LEASES_WHERE = """(
    SELECT l.* FROM leases.leases l
    WHERE {} AND l.serial > $1 AND ($2 IN ('', l.holder) OR ($8 AND l.shares ? $2)) AND $5 IN ('', l.process->>'host')
        AND ($3 = '' OR EXISTS (SELECT FROM unnest(l.keys) named WHERE starts_with(named, $3)))
        AND (cardinality($7::text[]) = 0 OR lower(l.label) IN (SELECT lower(label) FROM unnest($7) label) OR (
            l.parts IS NOT NULL AND EXISTS (
                SELECT FROM unnest(leases.labels_of(l)) own, unnest($7) label WHERE lower(own) = lower(label)
            )
        ))
    ORDER BY l.serial LIMIT $4
)"""
# Each of these conditions has an index.
_ALL_LIVE = ("l.ended_at IS NULL",)
_LIVE_OF_HOLDER = (
    "l.ended_at IS NULL AND l.label <> '' AND l.holder = $2",
    "l.ended_at IS NULL AND l.label = '' AND l.holder = $2",
    "l.ended_at IS NULL AND l.shares IS NOT NULL AND l.holder <> $2 AND $8",
)
_LIST_LEASES, _LIST_LEASES_OF_HOLDER = (
    "SELECT to_jsonb(l) FROM ({}) l ORDER BY l.serial LIMIT $4".format(
        " UNION ALL ".join(map(_LEASES_WHERE.format, (*live, "$6 AND l.stop_by IS NOT NULL")))
    )
    for live in (_ALL_LIVE, _LIVE_OF_HOLDER)
)
# A range, unlike starts_with() on a parameter, can always use the index. U+10FFFF sorts after every character.
_PAGE_OF_KEYS = """
    SELECT DISTINCT found.key FROM unnest($1::text[]) prefix, LATERAL (
        (
            SELECT k.key FROM leases.keys k
            WHERE (k.lease_id IS NOT NULL OR k.pins IS NOT NULL OR k.freezes IS NOT NULL OR k.fitness > 'free')
                AND k.key > $2 AND k.key >= prefix AND k.key < prefix || chr(1114111)
            ORDER BY k.key LIMIT $3
        )
        UNION ALL
        SELECT e.key FROM leases.earmarks e WHERE e.key > $2 AND e.key >= prefix AND e.key < prefix || chr(1114111)
        UNION ALL
        (
            SELECT c.key FROM leases.conditions c
            WHERE $4 AND c.key > $2 AND c.key >= prefix AND c.key < prefix || chr(1114111) ORDER BY c.key LIMIT $3
        )
    ) found
    ORDER BY found.key LIMIT $3
"""
_LIST_KEYS = f"SELECT leases.key_state(page.key, $4) FROM ({_PAGE_OF_KEYS}) page ORDER BY page.key"
_LIST_KEY_NAMES = f"SELECT ARRAY({_PAGE_OF_KEYS})"
_PAGE_OF_KEYS_OUT_OF_USE = """
    SELECT found.key FROM (
        SELECT k.key FROM leases.keys k WHERE k.freezes IS NOT NULL
        UNION SELECT c.key FROM leases.conditions c WHERE c.unhealthy_because IS NOT NULL
    ) found
    WHERE found.key > $2 AND EXISTS (SELECT FROM unnest($1::text[]) prefix WHERE starts_with(found.key, prefix))
    ORDER BY found.key LIMIT $3
"""
# A key that is held and nothing else needs only its lease, which costs a tenth of leases.key_state().
_GROUP_KEYS = """
    WITH page AS ({page}), shown AS (
        SELECT page.key, (
            SELECT k.lease_id FROM leases.keys k
            WHERE k.key = page.key AND k.pins IS NULL AND k.freezes IS NULL AND NOT EXISTS (SELECT FROM leases.closure)
                AND k.key NOT IN (SELECT e.key FROM leases.earmarks e)
                AND (k.fitness IS NULL OR (k.fitness = 'free' AND NOT $4))
        ) AS only_held_by
        FROM page ORDER BY page.key LIMIT $3 - 1
    )
    SELECT (SELECT max(key) FROM shown WHERE (SELECT count(*) FROM page) = $3), to_jsonb(ARRAY(
        SELECT leases.key_state(key, $4) FROM shown WHERE only_held_by IS NULL
    )), ARRAY(
        SELECT (
            SELECT ROW(
                held.keys, l.lease_id::text, l.holder, l.note, l.term::text, l.purpose::text,
                l.granted_at, l.expires_at
            ) FROM leases.leases l WHERE l.lease_id = held.lease_id
        ) FROM (
            SELECT only_held_by AS lease_id, array_agg(key) AS keys FROM shown WHERE only_held_by IS NOT NULL GROUP BY 1
        ) held
    )
"""
_READ_KEYS = """
    WITH marked AS (
        SELECT k.key, k.lease_id, k.pins FROM leases.keys k
        WHERE k.key = ANY ($1)
            AND (k.lease_id IS NOT NULL OR k.pins IS NOT NULL OR k.freezes IS NOT NULL OR k.fitness > 'free')
    )
    SELECT jsonb_build_object(
        'keys', ARRAY(SELECT leases.key_state(m.key) FROM marked m ORDER BY m.key),
        'leases', ARRAY(
            SELECT to_jsonb(l) FROM leases.leases l WHERE l.lease_id = ANY (ARRAY(
                SELECT m.lease_id FROM marked m
                UNION SELECT (pin.value->>'lease_id')::uuid FROM marked m, jsonb_each(m.pins) pin
                UNION SELECT $2::uuid
            ))
        ),
        'now', clock_timestamp()
    )
"""
_LIST_EVENTS = "SELECT leases.history($1, $2, $3)"
_USAGE = "SELECT leases.usage($1, $2, $3, $4)"
# One statement, so that no event lies between the last one given and the newest one reported.
_EVENTS_AFTER = """
    SELECT jsonb_build_object(
        'newest', coalesce((SELECT max(e.sequence) FROM leases.events e), 0),
        'pruned_through', (SELECT c.pruned_through FROM leases.counters c),
        'lease_is_kept', EXISTS (SELECT FROM leases.leases l WHERE l.lease_id = $3::uuid),
        'events', ARRAY(
            SELECT leases.whole_event(e) FROM leases.events e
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
_UNIT_KEYS = "SELECT c.key, c.unit, c.lab_host, c.has_reset FROM leases.conditions c"
_UNITS_DIGEST = """
    SELECT n.units_digest, ARRAY(SELECT c.key FROM leases.conditions c WHERE c.lab_host IS NULL) FROM leases.counters n
"""
_WORK_OF = "SELECT leases.work_of($1)"
_QUEUE = "SELECT leases.queue()"
# The labels and keys of each lease and pin that has an address, and each key with an address that it keeps aside.
_ADDRESS_USERS = """
    SELECT leases.labels_of(l), l.keys FROM leases.leases l WHERE l.lease_id IN (
        SELECT k.lease_id FROM leases.keys k WHERE k.address IS NOT NULL AND k.lease_id IS NOT NULL
        UNION SELECT w.resumes FROM leases.waiters w
    )
    UNION ALL
    SELECT leases.reserved_labels(r), r.keys FROM leases.reservations r
    WHERE r.closed_at IS NULL AND 'ip/' = ANY (leases.with_any_address(r.keys))
    UNION ALL
    SELECT array_remove(leases.labels_of(l), NULL), p.keys
    FROM leases.pins p LEFT JOIN leases.leases l ON l.lease_id = p.lease_id
    WHERE (p.service, p.pin_id) IN (
        SELECT mark.key, mark.value->>'pin_id' FROM leases.keys k, jsonb_each(k.pins) mark
        WHERE starts_with(k.key, 'ip/') AND k.pins IS NOT NULL
    )
    UNION ALL
    SELECT '{}', ARRAY[s.key, s.address_key] FROM leases.set_aside s
"""
_KEYS_IN_USE = """
    SELECT k.key FROM leases.keys k
    WHERE k.lease_id IS NOT NULL OR k.pins IS NOT NULL OR k.freezes IS NOT NULL OR k.fitness > 'free'
    UNION SELECT unnest(l.keys) FROM leases.waiters w JOIN leases.leases l ON l.lease_id = w.resumes
    UNION SELECT r.key FROM leases.reserved_keys r
"""


@dataclass(frozen=True)
class EventFilter:
    key: str
    key_prefix: str
    user: str
    lease_id: UUID | None
    within: timedelta | None
    after: datetime | None
    before: datetime | None


@dataclass(frozen=True)
class KeyGroups:
    # None on the last page.
    last_key: str | None
    states: list[Row]
    only_held: list[HeldKeys]


class Queries:
    """What they give of the present has every due lease ended."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def lease(self, lease_id: UUID) -> Row | None:
        await self._store.catch_up()
        return await self._one(_GET_LEASE, lease_id)

    async def leases(
        self,
        *,
        holder: str,
        key_prefix: str,
        host: str,
        after_serial: int,
        limit: int,
        with_stopping: bool = False,
        with_shared: bool = False,
        labels: Sequence[str] = (),
    ) -> list[Row]:
        await self._store.catch_up()
        query = _LIST_LEASES_OF_HOLDER if holder else _LIST_LEASES
        return await self._all(query, after_serial, holder, key_prefix, limit, host, with_stopping, labels, with_shared)

    async def keys_with_leases(self, keys: Sequence[str], lease_id: UUID | None) -> Row:
        await self._store.catch_up()
        return (await self._all(_READ_KEYS, keys, lease_id))[0]

    async def key_states(
        self, prefixes: Sequence[str], *, after_key: str, limit: int, with_health: bool = False
    ) -> tuple[list[Row], datetime]:
        now = await self._store.catch_up()
        return await self._all(_LIST_KEYS, prefixes, after_key, limit, with_health), now

    async def key_names(self, prefixes: Sequence[str], *, after_key: str, limit: int) -> tuple[list[str], datetime]:
        now = await self._store.catch_up()
        return (await self._store.fetch(_LIST_KEY_NAMES, prefixes, after_key, limit, False))[0][0], now

    async def key_groups(
        self,
        prefixes: Sequence[str],
        *,
        after_key: str,
        size: int,
        with_health: bool = False,
        only_out_of_use: bool = False,
    ) -> tuple[KeyGroups, datetime]:
        now = await self._store.catch_up()
        query = _GROUP_KEYS.format(page=_PAGE_OF_KEYS_OUT_OF_USE if only_out_of_use else _PAGE_OF_KEYS)
        [(last_key, states, held)] = await self._store.fetch(query, prefixes, after_key, size + 1, with_health)
        return KeyGroups(last_key, states, list(map(HeldKeys._make, held))), now

    async def address_users(self) -> list[tuple[list[str], list[str]]]:
        return [(labels, keys) for labels, keys in await self._store.fetch(_ADDRESS_USERS)]

    async def keys_in_use(self) -> set[str]:
        return {row[0] for row in await self._store.fetch(_KEYS_IN_USE)}

    async def unit_keys(self) -> list[UnitKey]:
        return [UnitKey(*row) for row in await self._store.fetch(_UNIT_KEYS)]

    async def units_digest_and_reports(self) -> tuple[str | None, list[str]]:
        [(digest, reported_keys)] = await self._store.fetch(_UNITS_DIGEST)
        return digest, reported_keys

    async def work_of(self, lab_host: str) -> list[Row]:
        return await self._all(_WORK_OF, lab_host)

    async def events(self, wanted: EventFilter, *, before_sequence: int | None, limit: int) -> list[Row]:
        await self._store.catch_up()
        return await self._all(_LIST_EVENTS, wanted, before_sequence, limit)

    async def usage(self, period: timedelta, key_prefix: str, only_user: str | None) -> tuple[Row, datetime]:
        now = await self._store.catch_up()
        return (await self._all(_USAGE, period, now, key_prefix, only_user))[0], now

    async def pin_history(self, service: str, pin_id: str) -> Row | None:
        # Or a failover that no change has noticed yet would be missed.
        await (self._store.apply_deadlines() if await self._store.fetch(_HAS_MOVED) else self._store.catch_up())
        return await self._one(_PIN_HISTORY, service, pin_id)

    async def last_closure(self) -> Row | None:
        return await self._one(_LAST_CLOSURE)

    async def events_after(self, cursor: int | None, key_prefix: str, lease_id: UUID | None, limit: int) -> Row:
        query = _EVENTS_AFTER.format(of_lease="e.lease_id = $3" if lease_id else "true")
        return (await self._all(query, cursor, key_prefix, lease_id, limit))[0]

    async def leases_with_events(self, after: int, through: int) -> list[str]:
        return [row[0] for row in await self._store.fetch(_LEASES_WITH_EVENTS, after, through)]

    async def figures(self, after_sequence: int) -> Row:
        await self._store.catch_up()
        return (await self._all(_FIGURES, after_sequence))[0]

    async def closure(self) -> Row | None:
        return await self._one(_CLOSURE)

    async def queue(self) -> Row:
        await self._store.catch_up()
        return (await self._all(_QUEUE))[0]

    async def _one(self, query: str, *arguments: object) -> Row | None:
        return next(iter(await self._all(query, *arguments)), None)

    async def _all(self, query: str, *arguments: object) -> list[Row]:
        return [row[0] for row in await self._store.fetch(query, *arguments)]
