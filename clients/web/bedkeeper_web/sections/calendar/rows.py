"""One bed's row of the calendar: what is on it, and which slots are free."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from bedkeeper.api.inventory.v1 import bed_pb2
from bedkeeper.api.leases.v1 import schedule_pb2
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_SUSPENDED, Lease
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.contract import keys
from bedkeeper.contract.calendar import CalendarEntry, entries_of
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.shares import colleagues_of
from bedkeeper_web.rendering import link
from bedkeeper_web.sections.calendar.periods import Period, Span

_MINUTE = timedelta(minutes=1)
# A start must still lie ahead when its form has been filled in.
_TIME_TO_FILL_IN, _ROUND_START = 2 * _MINUTE, 5 * _MINUTE
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Item:
    key: str
    # "free", "held", "reserved", "maintenance", "frozen" or "limit".
    kind: str
    start: datetime
    # None if nobody can say.
    end: datetime | None
    words: str
    # For its bar.
    short: str = ""
    note: str = ""
    late_reason: str = ""
    is_mine: bool = False
    # Set while it can be cancelled.
    reservation_id: str = ""
    # Where a free slot is reserved.
    address: str = ""
    lane: int = 0


@dataclass(frozen=True)
class Row:
    bed: str
    # In the order of their starts.
    items: Sequence[Item]
    # The free items, cut at the period's cells.
    slots: Sequence[Item]
    refusal: str
    # Why a reservation might not start on time.
    cautions: Sequence[str]

    @property
    def bars(self) -> list[Item]:
        return [item for item in self.items if item.kind != "free"]

    @property
    def lanes(self) -> int:
        return 1 + max((item.lane for item in self.items), default=0)


def row_of(schedule: schedule_pb2.Schedule, health: bed_pb2.BedHealth, period: Period, me: str, now: datetime) -> Row:
    free = free_spans(schedule, now)
    whole = list(_slots(schedule, free, [Span(period.start, period.end)]))
    bars = [*bookings_in(schedule, me), *_freezes(schedule), *_limits(schedule)]
    shown = [bar for bar in bars if _shows(bar, period, now)]
    items = sorted(_in_lanes(whole, shown, period), key=lambda item: item.start)
    slots = list(_slots(schedule, free, period.cells))
    return Row(schedule.label, items, slots, schedule.refusal, list(cautions(schedule, health)))


def free_spans(schedule: schedule_pb2.Schedule, now: datetime) -> list[Span]:
    """In whole minutes."""
    earliest = _rounded_up(now + _TIME_TO_FILL_IN, _ROUND_START)
    spans = (
        Span(max(_rounded_up(start, _MINUTE), earliest), end - (end - _EPOCH) % _MINUTE)
        for start, end in spans_in(schedule.free)
    )
    return [span for span in spans if span.start < span.end]


def spans_in(spans: Iterable[schedule_pb2.Span]) -> list[Span]:
    return [Span(each.starts_at.ToDatetime(UTC), each.ends_at.ToDatetime(UTC)) for each in spans]


def bookings_in(schedule: schedule_pb2.Schedule, me: str) -> Iterator[Item]:
    leases = {each.lease_id: each for each in schedule.leases}
    reservations = {each.reservation_id: each for each in schedule.reservations}
    for entry in entries_of(leases.values(), reservations.values()):
        lease = leases.get(entry.lease_id)
        part = _part_of(schedule, entry, lease or reservations[entry.reservation_id])
        is_shared = lease is not None and me in colleagues_of(lease)
        who = "you" if entry.holder == me else entry.holder or "another user"
        verb = "reserved" if lease is None else "booked" if entry.ends_at else "held"
        remarks = {
            part: part,
            "for maintenance": entry.is_maintenance,
            "by heartbeat": entry.ends_at is None,
            "yielded to maintenance": lease is not None and lease.state == LEASE_STATE_SUSPENDED,
            "shared with you": is_shared,
            "late": entry.late_reason,
        }
        said = [words for words, applies in remarks.items() if applies]
        is_mine = entry.holder == me or is_shared
        yield Item(
            key=entry.reservation_id or entry.lease_id,
            kind="maintenance" if entry.is_maintenance else "reserved" if lease is None else "held",
            start=entry.starts_at,
            end=entry.ends_at,
            words=", ".join([f"{verb} by {who}", *said]),
            short="★ " * is_mine + ", ".join([who, *said]),
            note=entry.note,
            late_reason=entry.late_reason,
            is_mine=is_mine,
            reservation_id="" if lease else entry.reservation_id,
        )


def cautions(schedule: schedule_pb2.Schedule, health: bed_pb2.BedHealth) -> Iterator[str]:
    """These keep nobody from reserving, since they may be over by then."""
    for freeze in schedule.freezes[:1]:
        state = "The lab is closed" if freeze.freeze_id == keys.LAB else "It is frozen"
        yield f"{state} now. No reservation starts until that is lifted."
    if health.state == bed_pb2.HEALTH_STATE_UNHEALTHY:
        yield "It is unhealthy now. No reservation starts until it is back in use."
    if any(item.end is None for item in bookings_in(schedule, "")):
        yield "It is held with no set end. A reservation made now starts only once it is given back."


def _part_of(schedule: schedule_pb2.Schedule, entry: CalendarEntry, taker: Lease | Reservation) -> str:
    """Empty if it has the whole bed."""
    prefix = keys.bed_prefix(schedule.label)
    taken = [key for key in taker.keys if key in schedule.keys or key.startswith(prefix)]
    names = ", ".join(dict.fromkeys(key.removeprefix(prefix).removeprefix(keys.SHARED) for key in taken))
    if keys.fold(schedule.label) not in map(keys.fold, entry.beds):
        return f"{names} through {', '.join(entry.beds)}"
    return "" if set(schedule.keys) <= set(taken) else f"only {names}"


def _freezes(schedule: schedule_pb2.Schedule) -> Iterator[Item]:
    for freeze in schedule.freezes:
        words = "the lab is closed" if freeze.freeze_id == keys.LAB else "frozen"
        yield Item(freeze.freeze_id, "frozen", freeze.frozen_at.ToDatetime(UTC), None, words, words, freeze.reason)


def _limits(schedule: schedule_pb2.Schedule) -> Iterator[Item]:
    for number, (start, end) in enumerate(spans_in(schedule.over_quota)):
        yield Item(f"limit {number}", "limit", start, end, "you or your team may hold no more beds", "at your limit")


def _shows(bar: Item, period: Period, now: datetime) -> bool:
    if bar.start >= period.end:
        return False
    # A freeze stays until somebody lifts it. Of a heartbeat, only the present is known.
    return bar.end > period.start if bar.end else bar.kind == "frozen" or period.start <= now


def _slots(schedule: schedule_pb2.Schedule, free: Sequence[Span], cells: Sequence[Span]) -> Iterator[Item]:
    """Each leads to a form for the usual term, or for what is left of its free span."""
    latest = schedule.latest_start.ToDatetime(UTC)
    for span in free:
        for cell in cells:
            start, end = max(span.start, cell.start), min(span.end, cell.end)
            if start < end and start <= latest:
                length = format_duration(min(schedule.usual.ToTimedelta(), span.end - start))
                address = link("/reserve", bed=schedule.label, at=f"{start:%Y-%m-%dT%H:%MZ}", duration=length)
                yield Item(f"free {end:%d %H:%M}", "free", start, end, "free", address=address)


def _in_lanes(free: Sequence[Item], bars: Iterable[Item], period: Period) -> list[Item]:
    """No bar hides another, or a free slot."""
    placed = list(free)
    for bar in sorted(bars, key=lambda bar: (bar.end is None, bar.kind == "limit", bar.start)):
        end = bar.end or period.end
        used = {each.lane for each in placed if each.start < end and bar.start < (each.end or period.end)}
        placed.append(replace(bar, lane=min(set(range(len(used) + 1)) - used)))
    return placed


def _rounded_up(at: datetime, step: timedelta) -> datetime:
    return at + (_EPOCH - at) % step
