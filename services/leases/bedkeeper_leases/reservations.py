"""Makes and reads reservations. `functions/reservations.sql` decides."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from uuid import UUID

from bedkeeper_leases.commands import Reserve, ReserveAgain, Sender
from bedkeeper_leases.schedules import Span
from bedkeeper_leases.store import Store
from bedkeeper_leases.views import Row

_CLOSED_ONES_LAST = timedelta(days=30)
_STEP = 500
_PLAN = "SELECT leases.plan_reservation($1, $2)"
_PLAN_AGAIN = "SELECT leases.plan_reservation_again($1, $2)"
_SCHEDULES = "SELECT leases.schedules($1::jsonb->'subjects', tstzrange($2, $3), $4, $5, $6, $7)"
_FIND = "SELECT leases.shown_reservation($1)"
_AFTER = "($1::text = '' OR (r.starts_at, r.reservation_id) > (nullif($1, '')::timestamptz, nullif($2, '')::uuid))"
_LIST = f"""
    SELECT to_jsonb(r) - 'start_order' FROM leases.reservations r
    WHERE {_AFTER} AND {{state}} AND ($3 = '' OR r.holder = $3)
        AND ($4::text[] = '{{{{}}}}' OR EXISTS (SELECT FROM unnest(r.keys) named WHERE named ^@ ANY ($4)))
        AND (r.ends_at <= $5) IS NOT TRUE AND (r.starts_at >= $6) IS NOT TRUE
    ORDER BY r.starts_at, r.reservation_id LIMIT $7
"""
_LIST_PENDING, _LIST_ALL = _LIST.format(state="r.closed_at IS NULL"), _LIST.format(state="true")
_DUE = f"""
    SELECT ARRAY(
        SELECT to_jsonb(r) - '{{keys,parts}}'::text[]
            || jsonb_build_object('is_early', r.starts_at > now(), 'has_keys', r.keys <> '{{}}')
        FROM (
            SELECT r.* FROM leases.reservations r WHERE r.closed_at IS NULL AND r.starts_at <= now()
            UNION ALL SELECT r.* FROM leases.reservations r WHERE r.needs_plan AND r.starts_at > now()
        ) r
        WHERE {_AFTER} ORDER BY r.starts_at, r.reservation_id LIMIT $3
    ), (SELECT min(r.starts_at) - now() FROM leases.reservations r WHERE r.closed_at IS NULL AND r.starts_at > now())
"""
_DELETE = """
    DELETE FROM leases.reservations r WHERE r.ctid = ANY (ARRAY(
        SELECT old.ctid FROM leases.reservations old
        WHERE old.closed_at IS NOT NULL AND old.ends_at < now() - $1::interval LIMIT $2 FOR UPDATE SKIP LOCKED
    )) RETURNING true
"""


def cursor_of(row: Row) -> str:
    return f"{row['starts_at']} {row['reservation_id']}"


@dataclass(frozen=True)
class Reservations:
    store: Store
    # For each user.
    most: int
    horizon: timedelta
    cleanup: timedelta

    async def make(self, command: Reserve, sender: Sender) -> Row:
        """The reservation or a refusal. Keys are chosen without the lock, and again if another took them first."""
        plan = _PLAN_AGAIN if isinstance(command, ReserveAgain) else _PLAN
        while True:
            [(answer,)] = await self.store.fetch(plan, command, sender.caller)
            if "offer" in answer:
                chosen = replace(command, request=replace(command.request, list=None), offer=answer["offer"])
                answer = await self.store.change(chosen, sender)
            if "is_taken" not in answer:
                return dict(answer)

    async def find(self, reservation_id: UUID) -> Row | None:
        await self.store.catch_up()
        [(row,)] = await self.store.fetch(_FIND, reservation_id)
        return row if row and row["reservation_id"] else None

    async def listed(
        self,
        *,
        holder: str,
        prefixes: Sequence[str],
        ends_after: datetime | None,
        starts_before: datetime | None,
        include_closed: bool,
        cursor: str,
        limit: int,
    ) -> list[Row]:
        await self.store.catch_up()
        query, after = _LIST_ALL if include_closed else _LIST_PENDING, cursor.partition(" ")[::2]
        rows = await self.store.fetch(query, *after, holder, prefixes, ends_after, starts_before, limit)
        return [row[0] for row in rows]

    async def schedules(self, subjects: Sequence[Row], period: Span, user: str, *, is_admin: bool) -> Row:
        await self.store.catch_up()
        asked = ({"subjects": subjects}, *period, user, is_admin, self.most, self.cleanup)
        [(facts,)] = await self.store.fetch(_SCHEDULES, *asked)
        return dict(facts)

    async def due(self, cursor: str, limit: int) -> tuple[list[Row], timedelta | None]:
        """Also the time until the next start."""
        [(rows, next_in)] = await self.store.fetch(_DUE, *cursor.partition(" ")[::2], limit)
        return rows, next_in

    async def forget_closed(self) -> AsyncIterator[int]:
        while deleted := await self.store.fetch(_DELETE, _CLOSED_ONES_LAST, _STEP):
            yield len(deleted)
