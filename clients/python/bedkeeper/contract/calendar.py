"""Bookings and reservations on one calendar, and that calendar as an iCalendar file (RFC 5545)."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, TERM_BOOKING, Lease
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.contract.lease_words import labels_of

_LINE_OCTETS = 75
_ESCAPES = str.maketrans({"\\": "\\\\", ";": "\\;", ",": "\\,", "\n": "\\n"})
# Text may hold no control character but the tab. Some readers also end a line at these three separators.
_LINE_BREAK, _CONTROL = re.compile("\r\n?|[\x85\u2028\u2029]"), re.compile("[\x00-\x08\x0b-\x1f\x7f]")
# A calendar needs at least one component, even if it has no event.
_UTC_ZONE = (
    *("BEGIN:VTIMEZONE", "TZID:UTC", "BEGIN:STANDARD", "DTSTART:19700101T000000"),
    *("TZOFFSETFROM:+0000", "TZOFFSETTO:+0000", "END:STANDARD", "END:VTIMEZONE"),
)


@dataclass(frozen=True)
class CalendarEntry:
    """It has a `reservation_id` if it is or was a reservation, and a `lease_id` once it holds its beds."""

    beds: list[str]
    # Empty where the lab hides holders.
    holder: str
    note: str
    starts_at: datetime
    # None for a lease that is held by heartbeat.
    ends_at: datetime | None
    is_maintenance: bool
    reservation_id: str
    lease_id: str = ""
    late_reason: str = ""

    @property
    def state(self) -> str:
        return "held" if self.lease_id else "late" if self.late_reason else "reserved"


def entries_of(leases: Iterable[Lease], reservations: Iterable[Reservation]) -> list[CalendarEntry]:
    """In the order of their starts. A reservation that started between the two reads is listed once."""
    pending = [
        CalendarEntry(
            beds=labels_of(each),
            holder=each.holder,
            note=each.note,
            starts_at=each.starts_at.ToDatetime(timezone.utc),
            ends_at=each.ends_at.ToDatetime(timezone.utc),
            is_maintenance=each.purpose == PURPOSE_MAINTENANCE,
            reservation_id=each.reservation_id,
            late_reason=each.late_reason,
        )
        for each in reservations
        if each.keys  # Or it has lost its slot.
    ]
    held = [
        CalendarEntry(
            beds=labels_of(each),
            holder=each.holder,
            note=each.note,
            starts_at=each.granted_at.ToDatetime(timezone.utc),
            ends_at=each.expires_at.ToDatetime(timezone.utc) if each.term == TERM_BOOKING else None,
            is_maintenance=each.purpose == PURPOSE_MAINTENANCE,
            reservation_id=each.reservation_id,
            lease_id=each.lease_id,
        )
        for each in leases
        if each.label
    ]
    by_id = {each.reservation_id or each.lease_id: each for each in (*pending, *held)}
    return sorted(by_id.values(), key=lambda entry: entry.starts_at)


def to_ics(entries: Iterable[CalendarEntry], now: datetime) -> bytes:
    """Times are in UTC. A reservation keeps its UID when it starts, and what has no end is left out."""
    events = [line for entry in entries for line in _event(entry, now)]
    lines = ("BEGIN:VCALENDAR", "VERSION:2.0", "PRODID:-//Bedkeeper//Calendar//EN", *(events or _UTC_ZONE))
    return b"".join(map(_folded, (*lines, "END:VCALENDAR")))


def _event(entry: CalendarEntry, now: datetime) -> Iterator[str]:
    if entry.ends_at is None:
        return
    beds, purpose = ", ".join(entry.beds), " for maintenance" * entry.is_maintenance
    summary = f"{beds}: {'booked' if entry.lease_id else 'reserved'}{purpose} by {entry.holder or 'another user'}"
    yield "BEGIN:VEVENT"
    yield f"UID:{entry.reservation_id or entry.lease_id}"
    yield f"DTSTAMP:{_utc(now)}"
    yield f"DTSTART:{_utc(entry.starts_at)}"
    # The file has no fractions of a second, and an event must end after its start.
    yield f"DTEND:{_utc(max(entry.ends_at, entry.starts_at + timedelta(seconds=1)))}"
    yield f"SUMMARY:{_text(summary)}"
    yield f"LOCATION:{_text(beds)}"
    if entry.note:
        yield f"DESCRIPTION:{_text(entry.note)}"
    yield "END:VEVENT"


def _utc(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y%m%dT%H%M%SZ}"


def _text(text: str) -> str:
    return _CONTROL.sub("\ufffd", _LINE_BREAK.sub("\n", text)).translate(_ESCAPES)


def _folded(line: str) -> bytes:
    """It never splits a character."""
    parts = [b""]
    for letter in map(str.encode, line):
        if len(parts[-1]) + len(letter) > _LINE_OCTETS:
            parts.append(b" ")
        parts[-1] += letter
    return b"\r\n".join(parts) + b"\r\n"
