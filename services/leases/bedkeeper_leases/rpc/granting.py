"""The RPCs that lead to a lease."""

import asyncio

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE
from bedkeeper.keys import LOCK
from bedkeeper_common.arguments import MAX_NOTE, checked_text
from bedkeeper_common.callers import Caller, allow, not_available
from bedkeeper_common.digests import digest_of
from bedkeeper_leases import alternatives
from bedkeeper_leases.rpc.base import AGENTS, Servicer
from bedkeeper_leases.service import command_of
from bedkeeper_leases.tenure import tenure_of
from bedkeeper_leases.terms import plain_duration
from bedkeeper_leases.views import Row

_MAX_NAME = 128


class Granting(Servicer):
    @allow(FEATURE_BEDS, services=AGENTS)
    async def AcquireLease(self, request: api.AcquireLeaseRequest, caller: Caller) -> api.AcquireLeaseResponse:
        plain = self._plain_wish(request, caller)
        answer = plain and await self._leases.store.take(command_of("take", request, caller, plain))
        answer = answer or await self._leases.change("acquire", request, caller, **self._wish(request, caller))
        return self._with_lease(api.AcquireLeaseResponse(), answer, caller)

    @allow(services=AGENTS)
    async def PutAlternatives(self, request: api.PutAlternativesRequest, _: Caller) -> api.PutAlternativesResponse:
        digest = digest_of(request.alternatives)
        # Off the loop: checking 100,000 alternatives takes seconds.
        content = await asyncio.to_thread(
            alternatives.storable, request.alternatives, most=alternatives.MAX_ALTERNATIVES
        )
        await self._leases.store.put_list(digest, content)
        return api.PutAlternativesResponse(digest=digest)

    @allow(FEATURE_BEDS, services=AGENTS)
    async def ConfirmLease(self, request: api.ConfirmLeaseRequest, caller: Caller) -> api.ConfirmLeaseResponse:
        by_user = {} if caller.service else {"holder_only": True}
        answer = await self._leases.change("confirm", request, caller, **by_user)
        return self._with_lease(api.ConfirmLeaseResponse(), answer, caller)

    @allow(services=AGENTS)
    async def AbandonLease(self, request: api.AbandonLeaseRequest, caller: Caller) -> api.AbandonLeaseResponse:
        answer = await self._leases.change("abandon", request, caller)
        return self._with_lease(api.AbandonLeaseResponse(), answer, caller)

    def _wish(self, request: api.AcquireLeaseRequest, caller: Caller) -> Row:
        if caller.service is None and (request.run_id or request.alternatives_digest):
            raise not_available()
        return (
            _list_of(request, caller)
            | tenure_of(request, caller)
            | {
                "terms": self._leases.terms,
                "run_id": checked_text(request.run_id, "run id", _MAX_NAME) or None,
                "confirm_within": self._leases.confirm_within.total_seconds() if request.run_id else None,
            }
            | _remarks(request)
        )

    def _plain_wish(self, request: api.AcquireLeaseRequest, caller: Caller) -> Row | None:
        """For named keys, for production, within the terms. None leaves the request, and any refusal, to `_wish`."""
        if request.run_id or request.tenure.purpose == PURPOSE_MAINTENANCE or not request.keys.keys:
            return None
        keys = alternatives.checked_keys(request.keys.keys)
        if caller.service is None and not all(key.startswith(LOCK) for key in keys):
            return None
        tenure = tenure_of(request, caller)
        duration = plain_duration(self._leases.terms, keys, tenure)
        return None if duration is None else tenure | _remarks(request) | {"keys": keys, "duration": duration}


def _remarks(request: api.AcquireLeaseRequest) -> Row:
    return {
        "note": checked_text(request.note, "note", MAX_NOTE),
        "station": checked_text(request.station, "station", _MAX_NAME),
    }


def _list_of(request: api.AcquireLeaseRequest, caller: Caller) -> Row:
    if request.alternatives_digest:
        return {"list_digest": checked_text(request.alternatives_digest, "digest", _MAX_NAME)}
    listed = alternatives.all_of(request.keys.keys) if request.HasField("keys") else request.alternatives
    content = alternatives.storable(listed, most=alternatives.MAX_INLINE_ALTERNATIVES)
    if caller.service is None and not alternatives.only_locks(listed):
        raise not_available()
    return {"list_digest": digest_of(listed), "list": content}
