"""Compares the tables with the events page by page, and can rebuild what differs."""

from collections.abc import AsyncIterator
from typing import Any
from uuid import UUID

from bedkeeper.api.leases.v1.lease_service_pb2 import AuditLeasesResponse
from bedkeeper_leases.commands import Rebuild
from bedkeeper_leases.store import Store

_AUDIT_LEASES = "SELECT last, differing FROM leases.audit_leases($1, $2)"
_AUDIT_KEYS = "SELECT last, differing FROM leases.audit_keys($1, $2)"
_PAGE = 200
_MOST_NAMED = 1000


async def audit(store: Store, *, rebuild: bool) -> AuditLeasesResponse:
    found = AuditLeasesResponse()
    # Keys first, so that none that is held can be granted while its lease is being rebuilt.
    async for keys in _differences(store, _AUDIT_KEYS, ""):
        found.differing_keys.extend(keys[: _MOST_NAMED - len(found.differing_keys)])
        if rebuild:
            await store.change(Rebuild(lease_ids=[], keys=keys))
    async for ids in _differences(store, _AUDIT_LEASES, UUID(int=0)):
        lease_ids = [UUID(bytes=each.bytes) for each in ids]
        found.differing_lease_ids.extend(map(str, lease_ids[: _MOST_NAMED - len(found.differing_lease_ids)]))
        if rebuild:
            await store.change(Rebuild(lease_ids=lease_ids, keys=[]))
    return found


async def _differences(store: Store, query: str, after: object) -> AsyncIterator[list[Any]]:
    while after is not None:
        [(after, differing)] = await store.fetch(query, after, _PAGE)
        if differing:
            yield differing
