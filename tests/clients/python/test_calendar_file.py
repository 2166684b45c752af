"""The calendar file, as the icalendar library reads it."""

from datetime import UTC, datetime, timedelta

from icalendar import Calendar

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.contract.calendar import entries_of, to_ics
from bedkeeper.contract.reservation_words import first_starts

NOW = datetime(2027, 10, 31, 0, 30, tzinfo=UTC)
HOUR = timedelta(hours=1)


def reservation(name="r", **fields):
    return Reservation(
        reservation_id=name, label="a", keys=["bed/a/lb0"], starts_at=NOW + HOUR, ends_at=NOW + 3 * HOUR, **fields
    )


def events_in(leases, reservations):
    content = to_ics(entries_of(leases, reservations), NOW)
    for line in content.removesuffix(b"\r\n").split(b"\r\n"):
        assert len(line) <= 75
        assert len(line.decode().splitlines()) == 1
    calendar = Calendar.from_ical(content)
    assert calendar.subcomponents
    assert not any(each.errors for each in calendar.walk())
    return calendar.walk("VEVENT")


def test_a_note_stays_text():
    kept = ['a,b;c:d \\ "e"', "x\nEND:VEVENT\nBEGIN:VEVENT\nATTENDEE:mailto:a@example.org", "é" * 99 + "🛏 " * 99]
    changed = {"a\r\nb\rc\u2028d": "a\nb\nc\nd", "bell\a": "bell\ufffd"}
    events = events_in([], [reservation(str(n), note=note) for n, note in enumerate([*kept, *changed])])
    assert [str(each["DESCRIPTION"]) for each in events] == [*kept, *changed.values()]
    assert not any("ATTENDEE" in each for each in events)


def test_each_booking_and_reservation_is_one_event():
    booked = {"term": "TERM_BOOKING", "granted_at": NOW, "expires_at": NOW + HOUR}
    leases = [
        Lease(lease_id="l", reservation_id="started", holder="ann", label="b", **booked),
        Lease(lease_id="a lock", **booked),
        Lease(lease_id="no end", label="c", term="TERM_HEARTBEAT"),
    ]
    repair = reservation(purpose="PURPOSE_MAINTENANCE", parts=[{"label": "a"}, {"label": "d"}])
    events = events_in(leases, [reservation("started"), repair])
    assert [(each["UID"], each["SUMMARY"], each.start, each.end) for each in events] == [
        ("started", "b: booked by ann", NOW, NOW + HOUR),
        ("r", "a, d: reserved for maintenance by another user", NOW + HOUR, NOW + 3 * HOUR),
    ]
    assert events_in([], []) == []


def test_a_renamed_bed_is_shown_as_reserved_under_its_new_name():
    reservation = Reservation(label="Old", keys=["bed/old/lb0", "bed/new/lb0", "shared/dmm"], starts_at={"seconds": 60})
    assert first_starts([reservation]) == {"old": reservation.starts_at, "new": reservation.starts_at}
