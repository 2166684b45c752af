"""The rows of the list of beds: each bed with its leases, its queue, and what this user can do about it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.inventory.v1 import bed_pb2 as beds
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED, TERM_BOOKING, Lease, Waiter
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsResponse
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_WAITING, DetachedWait
from bedkeeper.contract.bed_filters import state_word
from bedkeeper.contract.keys import fold
from bedkeeper.contract.lease_words import labels_of

# These end with nobody's help. So does maintenance, but the lab queues nobody behind that.
_WORTH_WAITING_FOR = (
    beds.AVAILABILITY_HELD,
    beds.AVAILABILITY_PINNED,
    beds.AVAILABILITY_EARMARKED,
    beds.AVAILABILITY_CLEANING,
)


@dataclass(frozen=True)
class Row:
    match: beds.BedMatch
    leases: Sequence[Lease]
    waiting: int
    reserved_from: Timestamp | None
    is_for_other_teams: bool
    is_mine: bool
    is_waited_for: bool

    @property
    def other_holders(self) -> list[str]:
        """Those whose leases have another bed's name, as when they hold a device that this bed shares."""
        named = {lease.holder for lease in self.leases}
        unnamed = self.match.availability == beds.AVAILABILITY_HELD and not (self.leases or self.match.holders)
        return [holder for holder in self.match.holders if holder not in named] + ["another user"] * unnamed

    @property
    def offer(self) -> Literal["", "book", "book as it is", "choose a term", "queue"]:
        if self.is_for_other_teams or self.is_mine or self.is_waited_for:
            return ""
        if self.match.availability != beds.AVAILABILITY_FREE_IN_RECORDS:
            return "queue" if self.match.availability in _WORTH_WAITING_FOR else ""
        if self.reserved_from is not None:  # The usual term may run into the reservation.
            return "choose a term"
        return "book as it is" if self.match.build.verdict == beds.BUILD_VERDICT_NEEDS_UPGRADE else "book"


def state_of(match: beds.BedMatch) -> str:
    return state_word(match.availability)


def rows_of(
    listing: ListBedsResponse,
    leases: Iterable[Lease],
    waiters: Iterable[Waiter],
    reserved_from: Mapping[str, Timestamp],
    user: str,
    own_waits: Iterable[DetachedWait],
) -> list[Row]:
    """A waiter that would take any of several beds counts at the one that is nearest to being free."""
    by_bed: dict[str, list[Lease]] = defaultdict(list)
    for lease in leases:
        if lease.state != LEASE_STATE_SUSPENDED:
            for label in labels_of(lease):
                by_bed[fold(label)].append(lease)
    queued = Counter(fold(waiter.label) for waiter in waiters)
    asked = [wait.acquire.booking for wait in own_waits if wait.state == WAIT_STATE_WAITING]
    waited_for = {fold(bed) for booking in asked for bed in (booking.bed, *booking.other_beds)}

    def row(match: beds.BedMatch) -> Row:
        name = fold(match.bed)
        # A lease of other devices than the searched ones is not in the way, nor one that began after the row was made.
        in_the_way = [lease for lease in by_bed[name] if not lease.holder or lease.holder in match.holders]
        return Row(
            match,
            in_the_way,
            queued[name],
            reserved_from.get(name),
            is_for_other_teams=match.bed in listing.kept_for_other_teams,
            is_mine=any(lease.holder == user and lease.term == TERM_BOOKING for lease in in_the_way),
            is_waited_for=name in waited_for,
        )

    return list(map(row, listing.beds))
