"""How long beds were held and how long people waited for them, worked out from lease events."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract.keys import BED, bed_of, fold

_NEVER_USABLE = (api.END_CAUSE_LAPSED, api.END_CAUSE_ABANDONED, api.END_CAUSE_REPLACED)


@dataclass(frozen=True)
class UsageRow:
    """The usage of one bed, or of one user."""

    name: str
    # For a user, added up over beds.
    held: timedelta
    # The part of that which was maintenance.
    maintenance: timedelta
    # `held` as a share of the period. A user who held two beds throughout has 2.
    utilisation: float
    leases: int
    # Of the leases that were granted in the period after a wait.
    waits: int
    waited: timedelta
    longest_wait: timedelta


@dataclass(frozen=True)
class Usage:
    since: datetime
    until: datetime
    # The busiest first.
    beds: list[UsageRow]
    users: list[UsageRow]


@dataclass(frozen=True)
class HeldInterval:
    """One holder's unbroken time on one bed."""

    lease_id: str
    bed: str
    holder: str
    is_maintenance: bool
    start: datetime
    end: datetime
    wait: timedelta | None


def usage_of(histories: Iterable[Sequence[api.Event]], beds: Iterable[str], since: datetime, until: datetime) -> Usage:
    """Each history is one lease's events, oldest first."""
    spellings = {fold(name): name for name in beds}
    intervals = [each for events in histories for each in held_intervals_of(events, since, until)]

    def grouped(name_of: Callable[[HeldInterval], str], names: Iterable[str]) -> list[UsageRow]:
        groups: dict[str, list[HeldInterval]] = {name: [] for name in names}
        for interval in intervals:
            groups.setdefault(name_of(interval), []).append(interval)
        uses = (_usage_row(name, group, until - since) for name, group in groups.items())
        return sorted(uses, key=lambda use: (-use.held, use.name))

    by_bed = grouped(lambda each: spellings.get(each.bed, each.bed), spellings.values())
    return Usage(since, until, by_bed, grouped(lambda each: each.holder, ()))


def held_intervals_of(events: Sequence[api.Event], since: datetime, until: datetime) -> Iterator[HeldInterval]:
    first, last = events[0].lease, events[-1].lease
    if last.state == api.LEASE_STATE_PROVISIONAL or last.ending.cause in _NEVER_USABLE:
        return
    granted = first.granted_at.ToDatetime(UTC)
    # An expiry is recorded a little after it happens, so the lease's own time counts and not its event's.
    end = min(last.ending.ended_at.ToDatetime(UTC), until) if last.HasField("ending") else until
    wait = granted - first.queued_at.ToDatetime(UTC) if first.HasField("queued_at") and granted >= since else None
    beds = {bed_of(key) for key in first.keys if key.startswith(BED)}
    is_maintenance = first.purpose == api.PURPOSE_MAINTENANCE
    starts = [granted, *(event.at.ToDatetime(UTC) for event in events[1:])]
    for event, began, next_began in zip(events, starts, [*starts[1:], end], strict=True):
        start, stop = max(began, since), min(next_began, end)
        if event.lease.state != api.LEASE_STATE_SUSPENDED and start < stop:
            for bed in beds:
                yield HeldInterval(first.lease_id, bed, event.lease.holder, is_maintenance, start, stop, wait)
            wait = None


def _usage_row(name: str, intervals: Sequence[HeldInterval], period: timedelta) -> UsageRow:
    held = _covered(intervals)
    waits = {each.lease_id: each.wait for each in intervals if each.wait is not None}.values()
    return UsageRow(
        name=name,
        held=held,
        maintenance=_covered(each for each in intervals if each.is_maintenance),
        utilisation=held / period,
        leases=len({each.lease_id for each in intervals}),
        waits=len(waits),
        waited=sum(waits, timedelta()),
        longest_wait=max(waits, default=timedelta()),
    )


def _covered(intervals: Iterable[HeldInterval]) -> timedelta:
    """Leases on different devices of one bed overlap, and that time counts once."""
    total = timedelta()
    reached: dict[str, datetime] = defaultdict(lambda: datetime.min.replace(tzinfo=UTC))
    for each in sorted(intervals, key=lambda each: each.start):
        if each.end > reached[each.bed]:
            total += each.end - max(each.start, reached[each.bed])
            reached[each.bed] = each.end
    return total
