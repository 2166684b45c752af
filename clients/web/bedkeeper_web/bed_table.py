"""The board's table: each bed with the leases and waiters that concern it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_FREE_IN_RECORDS, Availability, BedMatch
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED, Lease, Waiter
from bedkeeper.contract import keys
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.lease_words import labels_of


@dataclass(frozen=True)
class Row:
    match: BedMatch
    leases: Sequence[Lease]
    waiting: int

    @property
    def state(self) -> str:
        return state_of(self.match)


def state_of(match: BedMatch) -> str:
    return "free" if match.availability == AVAILABILITY_FREE_IN_RECORDS else word_for(Availability, match.availability)


def rows_of(beds: Iterable[BedMatch], leases: Iterable[Lease], waiters: Iterable[Waiter]) -> list[Row]:
    """A waiter that would take any of several beds counts at the one that is nearest to being free."""
    by_bed: dict[str, list[Lease]] = defaultdict(list)
    for lease in leases:
        if lease.state != LEASE_STATE_SUSPENDED:
            for label in labels_of(lease):
                by_bed[keys.fold(label)].append(lease)
    queued = Counter(keys.fold(waiter.label) for waiter in waiters)
    return [Row(match, by_bed[keys.fold(match.bed)], queued[keys.fold(match.bed)]) for match in beds]
