"""The lease service's chores. Each finds what is due without the lease lock, and deletes it in small steps."""

from collections.abc import AsyncIterator
from datetime import timedelta

from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper_leases.commands import ForgetList, ForgetLocks, ForgetWaiters
from bedkeeper_leases.store import Store

_STEP = 500
_LISTS_LAST = timedelta(days=1)
# For each user. Their older lists go early, and are sent again if they are needed.
_MOST_LIST_BYTES = 64 * 1024 * 1024
_LISTS_TO_FORGET = """
    SELECT l.list_id FROM (
        SELECT l.list_id, l.stored_at, sum(l.size) OVER (PARTITION BY l.owner ORDER BY l.list_id DESC) - l.size AS newer
        FROM leases.lists l
    ) l
    WHERE (l.stored_at < now() - $1::interval OR l.newer > $2)
        AND NOT EXISTS (SELECT FROM leases.waiters w WHERE w.list_id = l.list_id)
"""
_LOCK_NAMES = """
    SELECT k.key, leases.is_idle_lock(k) AND leases.last_used(k.key) < now() - $2::interval AS is_unused
    FROM leases.keys k WHERE k.key > $1 AND k.key < 'lock0' ORDER BY k.key LIMIT $3
"""
# Dispatch repeats a freeze to learn which one to lift, however long it has stood.
_DELETE_REQUESTS = """
    DELETE FROM leases.requests r WHERE r.ctid = ANY (ARRAY(
        SELECT old.ctid FROM leases.requests old
        WHERE old.created_at < now() - $1::interval AND coalesce(old.answer->>'freeze_id', '') NOT IN (
            SELECT jsonb_object_keys(k.freezes) FROM leases.keys k WHERE k.freezes IS NOT NULL
        )
        LIMIT $2 FOR UPDATE SKIP LOCKED
    )) RETURNING true
"""
_DELETE_PINS = """
    DELETE FROM leases.pins p WHERE p.ctid = ANY (ARRAY(
        SELECT old.ctid FROM leases.pins old WHERE old.retired_at < now() - $1::interval LIMIT $2 FOR UPDATE SKIP LOCKED
    )) RETURNING true
"""
_DELETE_TIMEOUTS = """
    DELETE FROM leases.timeouts t WHERE t.ctid = ANY (ARRAY(
        SELECT old.ctid FROM leases.timeouts old WHERE old.at < (SELECT c.pruned_until FROM leases.counters c)
        LIMIT $1 FOR UPDATE SKIP LOCKED
    )) RETURNING true
"""
_PRUNE = "SELECT last, deleted FROM leases.prune($1, $2, $3)"


class Cleaner:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def forget_lists(self) -> AsyncIterator[int]:
        while (await self._store.change(ForgetWaiters()))["has_more"]:
            yield 0
        for row in await self._store.fetch(_LISTS_TO_FORGET, _LISTS_LAST, _MOST_LIST_BYTES):
            while (await self._store.change(ForgetList(list_id=row["list_id"])))["has_more"]:
                yield 0
            yield 1

    async def forget_requests(self) -> AsyncIterator[int]:
        """Also the ids of cleared pins, which likewise only turn away a late try."""
        for statement in (_DELETE_REQUESTS, _DELETE_PINS):
            while deleted := await self._store.fetch(statement, REQUEST_IDS_LAST, _STEP):
                yield len(deleted)

    async def forget_lock_names(self) -> AsyncIterator[int]:
        after = "lock/"
        while page := await self._store.fetch(_LOCK_NAMES, after, REQUEST_IDS_LAST, _STEP):
            after = page[-1]["key"]
            if unused := [row["key"] for row in page if row["is_unused"]]:
                await self._store.change(ForgetLocks(keys=unused, unused_for=REQUEST_IDS_LAST))
            yield len(unused)

    async def prune_history(self, older_than: timedelta) -> AsyncIterator[int]:
        """It counts events."""
        after = 0
        while after is not None:
            [(after, deleted)] = await self._store.fetch(_PRUNE, older_than, after, _STEP)
            yield deleted
        while await self._store.fetch(_DELETE_TIMEOUTS, _STEP):
            yield 0
