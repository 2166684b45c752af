"""Remembers each need's plan, for as long as no observation changes it."""

import asyncio
from dataclasses import dataclass

from bedkeeper.api.inventory.v1.bed_pb2 import BookingNeed
from bedkeeper_common.caching import SharedCache
from bedkeeper_common.digests import digest_of
from bedkeeper_inventory.catalog import Snapshot
from bedkeeper_inventory.manifest.model import Bed
from bedkeeper_inventory.planning import Planner

_BYTES_KEPT = 16 * 1024 * 1024
_OVERHEAD = 1024


@dataclass(frozen=True)
class Plan:
    digest: str
    # An encoded AlternativeList, which takes a fraction of the memory.
    alternatives: bytes
    may_have_more: bool
    depends_on_doubt: bool


class Plans:
    def __init__(self) -> None:
        self._plans: SharedCache[Plan] = SharedCache(_BYTES_KEPT, lambda plan: len(plan.alternatives) + _OVERHEAD)

    async def get(self, snapshot: Snapshot, booking: BookingNeed, most: int, longest_tie: int = 0) -> Plan:
        asked = (snapshot.digest, digest_of(booking), most, longest_tie)

        async def compute() -> Plan:
            replaced: dict[str, Bed] = {}
            for change in snapshot.changes:
                if (change.changes_certified and booking.for_job) or (change.changes_addresses and booking.addresses):
                    break
                replaced |= change.beds
                if earlier := self._plans.pop((*asked, change.plan_version)):
                    if await asyncio.to_thread(_offer_the_same, snapshot, booking, replaced):
                        return earlier
                    break
            return await asyncio.to_thread(_plan, snapshot, booking, most, longest_tie)

        return await self._plans.get((*asked, snapshot.plan_version), compute)


def _offer_the_same(snapshot: Snapshot, booking: BookingNeed, replaced: dict[str, Bed]) -> bool:
    planner, beds = Planner(snapshot.manifest, booking), snapshot.manifest.beds

    def offers_of(bed: Bed) -> object:
        return (offers := planner.offers_of(bed)) and (offers, bed.is_in_doubt)

    return all(offers_of(bed) == offers_of(beds[name]) for name, bed in replaced.items())


def _plan(snapshot: Snapshot, booking: BookingNeed, most: int, longest_tie: int) -> Plan:
    planner = Planner(snapshot.manifest, booking)
    listed = planner.alternatives(snapshot.index, most, longest_tie)
    depends_on_doubt = planner.matches_in_doubt(snapshot.index)
    return Plan(digest_of(listed), listed.SerializeToString(), planner.may_have_more(listed, most), depends_on_doubt)
