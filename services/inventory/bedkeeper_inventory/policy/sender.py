"""Gives the lease service the policy, with each pool's beds as key prefixes."""

import asyncio
from datetime import timedelta

from bedkeeper.api.leases.v1.lease_service_pb2 import SetPolicyRequest
from bedkeeper.api.leases.v1.lease_service_pb2_grpc import LeaseServiceStub
from bedkeeper.contract.keys import bed_prefix
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import Unavailable
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.database import Connection, Database
from bedkeeper_common.digests import digest_of
from bedkeeper_common.peers import Peer
from bedkeeper_common.session_timeouts import set_local_idle_timeout
from bedkeeper_inventory import store
from bedkeeper_inventory.catalog import Catalog
from bedkeeper_inventory.condition_index import ConditionIndex
from bedkeeper_inventory.document_names import MANIFEST
from bedkeeper_inventory.lease_service_sync import before_commit
from bedkeeper_inventory.manifest.model import Manifest
from bedkeeper_inventory.policy.membership import beds_in
from bedkeeper_inventory.policy.model import Policy

# A publish keeps readers of the manifest waiting meanwhile.
_TIMEOUT = timedelta(seconds=15)


def request_for(policy: Policy, manifest: Manifest | None) -> SetPolicyRequest:
    """One that asks nothing of the lease service has an empty digest."""
    request, index = SetPolicyRequest(), ConditionIndex(manifest.beds if manifest else {})
    for pool in policy.pools:
        if (pool.teams or pool.longest_seconds) and (beds := beds_in(pool, index)):
            longest = to_duration(timedelta(seconds=pool.longest_seconds)) if pool.longest_seconds else None
            request.rules.add(name=pool.name, prefixes=sorted(map(bed_prefix, beds)), teams=pool.teams, longest=longest)
    for limit in policy.limits:
        if limit.is_team:
            request.quotas.add(team=limit.name, most=limit.beds)
        else:
            request.quotas.add(user=limit.name, most=limit.beds)
    request.digest = digest_of(request) if request.ByteSize() else ""
    return request


class PolicySender:
    def __init__(self, database: Database, catalog: Catalog, leases: Peer | None) -> None:
        self._database = database
        self._catalog = catalog
        self._leases = leases
        self._requests: SharedCache[SetPolicyRequest] = SharedCache(1)

    async def send(self, policy: Policy, manifest: Manifest | None) -> None:
        """The last step of a publish, which holds the manifest's lock. If the commit fails, `follow` undoes it."""
        if self._leases is None:
            raise Unavailable(
                "The lease service enforces the policy, so nothing was published. "
                "Set BEDKEEPER_LEASES_ADDRESS for the inventory service."
            )
        request = await asyncio.to_thread(request_for, policy, manifest)
        with before_commit():
            await self._leases.change(LeaseServiceStub(self._leases.channel).SetPolicy, request, None, timeout=_TIMEOUT)

    async def follow(self) -> None:
        """Brings the lease service into line with what is published."""
        if self._leases is None:
            return
        set_policy = LeaseServiceStub(self._leases.channel).SetPolicy
        async with self._database.reading() as connection:
            published = await _published(connection)
        request = await self._requests.get(published, lambda: self._request(*published))
        if (await self._leases.read(set_policy, SetPolicyRequest(digest=request.digest, only_compare=True))).is_current:
            return
        async with self._database.transaction() as connection:
            await connection.execute(set_local_idle_timeout(2 * _TIMEOUT))
            # So that this cannot undo a publish that is about to commit.
            await store.lock(connection, MANIFEST)
            if await _published(connection) == published:
                await self._leases.change(set_policy, request, None, timeout=_TIMEOUT)

    async def _request(self, policy: Policy, digest: str) -> SetPolicyRequest:
        manifest = (await self._catalog.snapshot(digest)).manifest if digest and policy.pools else None
        return await asyncio.to_thread(request_for, policy, manifest)


async def _published(connection: Connection) -> tuple[Policy, str]:
    return await store.policy(connection), await store.current_digest(connection, MANIFEST)
