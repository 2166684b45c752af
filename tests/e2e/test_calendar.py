"""Reservations from the command and from Python."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from icalendar import Calendar

from bedkeeper import errors
from tests.support.lab import Shell
from tests.support.leasing import pass_time

HOUR = timedelta(hours=1)


@pytest.fixture(autouse=True)
def nothing_stays_reserved(lab):
    yield
    lab.cancel_reservations()


def test_a_time_is_echoed_with_its_zone_and_reaches_the_calendar_file(alice, bob):
    day = datetime.now(UTC).date() + timedelta(days=3)
    starts = datetime(day.year, day.month, day.day, 14, tzinfo=ZoneInfo("Asia/Kolkata"))
    in_india, note = Shell(alice.env | {"TZ": "Asia/Kolkata"}), "demo; for Acme, Inc."
    asked = ("book", "bed-a", "--for", "2h", "--note", note, "--request-id", f"demo {day}", "--at")
    assert f"{day} 14:00 IST (+05:30)" in in_india.ok(*asked, f"{day} 14:00")
    made = alice.json(*asked, f"{day}T08:30:00Z")
    assert (made["bed"], made["ends_at"]) == ("bed-a", f"{day}T10:30:00.000000Z")
    assert alice.json("reservation", "list", "--mine")["reservations"] == [made]
    assert not bob.json("reservation", "list", "--mine")["reservations"]
    assert bob.json("bed", "show", "bed-a")["reservations"] == [made]
    assert not bob.json("lease", "list")["leases"]

    [event] = Calendar.from_ical(bob.ok("calendar", "bed-a", "--ics")).walk("VEVENT")
    assert (event.start, event.end, event["DESCRIPTION"]) == (starts, starts + 2 * HOUR, note)
    assert "Nothing is held" in bob.ok("calendar", "--within", "1d")
    assert "NOT_FOUND" in bob("calendar", "bed-z").stderr

    refused = bob("book", "bed-a", "--at", f"{day} 15:00 Asia/Kolkata")
    assert (refused.returncode, f"--at {day}T16:00:00+05:30" in refused.stderr) == (3, True), refused.stderr
    bob.ok("book", "bed-a", "--at", f"{day}T16:00:00+05:30")
    for wrong in (["2020-01-01 10:00"], ["soon"], [f"{day} 1:00", "--wait", "1m"], [f"{day} 1:00", "--shell"]):
        assert bob("book", "bed-c", "--at", *wrong).returncode == 2

    assert bob("reservation", "cancel", made["reservation_id"]).returncode == 1
    assert "cancelled by alice" in alice.ok("reservation", "cancel", made["reservation_id"])
    assert "cancelled by alice. Use a new id" in alice(*asked, f"{day}T08:30:00Z").stderr


async def test_others_hear_of_a_reservation_and_it_becomes_a_booking(alice, bob, sql):
    with alice.client() as lab, bob.client() as other:
        made = lab.reservations.book("bed-a", at=datetime.now(UTC) + HOUR, duration="1h")
        assert "free, reserved from" in bob.ok("search")
        assert [each["bed"] for each in bob.json("bed", "list")["beds"] if each["reserved_from"]] == ["bed-a"]
        assert "must end before the reservation" in bob.ok("bed", "show", "bed-a")
        assert "the command must end by" in bob("exec", "bed-a", "--", "true").stderr
        assert bob("exec", "bed-a", "--needed-for", "2h", "--", "true").returncode == 3
        with other.hold("bed-a") as held:
            assert held.must_end_by == made.starts_at.ToDatetime(UTC)
            assert [each.state for each in lab.reservations.calendar("bed-a")] == ["held", "reserved"]

        await pass_time(sql, HOUR)
        booked = json.loads(alice.ok("reservation", "follow", made.reservation_id, "--json"))
        assert (booked["bed"], booked["reservation_id"]) == ("bed-a", made.reservation_id)
        assert [each.lease_id for each in lab.reservations.calendar(mine=True)] == [booked["lease_id"]]
        lab.release("bed-a")
        with pytest.raises(errors.LeaseExpired, match="has ended"):
            lab.reservations.booking(made)
