from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import pytest

from bedkeeper.api.inventory.v1.bed_pb2 import BedHealth
from bedkeeper.api.leases.v1.schedule_pb2 import Schedule
from bedkeeper.contract.times import parse_time
from bedkeeper.errors import InvalidArgument
from bedkeeper_web.sections.calendar.periods import as_typed, period_of
from bedkeeper_web.sections.calendar.rows import row_of

NOON = datetime(2027, 1, 5, 12, tzinfo=UTC)
HOUR, MINUTE = timedelta(hours=1), timedelta(minutes=1)
KEYS = ["bed/a/lb0", "bed/a/c0", "shared/scope"]


@pytest.mark.parametrize(
    ("zone", "day", "hours", "first_labels"),
    [
        ("Europe/Berlin", "2027-03-28", 23, "00 01 03 04"),
        ("Europe/Berlin", "2027-10-31", 25, "00 01 02 02"),
        ("America/Havana", "2027-03-14", 23, "01 02 03 04"),
        ("America/Havana", "2027-11-07", 25, "00 00 01 02"),
        ("Australia/Lord_Howe", "2027-04-04", 24.5, "00 01 02 03"),
        ("Asia/Kathmandu", "2027-01-05", 24, "00 01 02 03"),
        ("Etc/GMT+1", "2027-01-05", 24, "00 01 02 03"),
    ],
)
def test_a_day_is_as_long_as_its_clocks_make_it_and_each_slot_means_one_moment(zone, day, hours, first_labels):
    period, week = (period_of(day, view, ZoneInfo(zone), NOON) for view in ("day", "week"))
    assert (period.end - period.start, week.end - week.start) == (hours * HOUR, (hours + 144) * HOUR)
    assert sum((end - start for start, end in period.cells), timedelta()) == hours * HOUR
    assert " ".join(tick.label for tick in period.ticks[:4]) == first_labels
    assert (len(period.clock_changes), len(week.clock_changes)) == (hours != 24, hours != 24)
    assert week.ticks[1].at == period.end
    starts = [start for start, _ in period.cells]
    assert len(set(map(period.words, starts))) == len(starts)
    elsewhere = ZoneInfo("Asia/Tokyo")
    assert [parse_time(as_typed(at, period.zone), NOON, elsewhere).astimezone(UTC) for at in starts] == starts


def test_today_is_the_readers():
    assert str(period_of("", "", ZoneInfo("Pacific/Auckland"), NOON).first_day) == "2027-01-06"


@pytest.mark.parametrize(("day", "view"), [("soon", ""), ("9999-12-31", "week"), ("0001-01-01", ""), ("", "year")])
def test_a_period_that_cannot_be_drawn_is_refused(day, view):
    with pytest.raises(InvalidArgument, match=day or view):
        period_of(day, view, UTC, NOON)


def a_row(day="", **fields):
    schedule = Schedule(**{"label": "a", "keys": KEYS, "usual": 2 * HOUR, "latest_start": NOON + 99 * HOUR} | fields)
    return row_of(schedule, BedHealth(), period_of(day, "", UTC, NOON), "ann", NOON)


def span(start, end):
    return {"starts_at": NOON + start * MINUTE, "ends_at": NOON + end * MINUTE}


def test_slots_stay_inside_what_is_free_ahead_of_now_and_within_the_horizon():
    row = a_row(free=[span(0, 85.5), span(90.2, 90.9), span(170.1, 720)], latest_start=NOON + 4.5 * HOUR)
    asked = [dict(parse_qsl(urlsplit(slot.address).query)) for slot in row.slots]
    assert [(each["at"][11:16], each["duration"]) for each in asked] == [
        ("12:05", "1 h 20 min"),
        ("13:00", "25 min"),
        ("14:51", "2 h"),
        ("15:00", "2 h"),
        ("16:00", "2 h"),
    ]


def test_bars_say_what_they_take_and_never_hide_each_other():
    beating = {"lease_id": "1", "label": "a", "keys": KEYS, "granted_at": NOON, "term": "TERM_HEARTBEAT"}
    fields = {
        "free": [span(0, 60)],
        "leases": [beating | {"holder": "bob", "shares": [{"user": "ann"}]}],
        "reservations": [
            {"reservation_id": "2", "holder": "ann", "label": "A", "keys": KEYS[:1], **span(60, 120)},
            {"reservation_id": "3", "label": "b", "keys": ["bed/b/lb0", "shared/scope"], **span(90, 150)},
        ],
        "freezes": [{"freeze_id": "4", "frozen_at": NOON + MINUTE}],
    }
    assert [(bar.words, bar.is_mine, bar.lane) for bar in a_row(**fields).bars] == [
        ("held by bob, by heartbeat, shared with you", True, 2),
        ("frozen", False, 3),
        ("reserved by you, only lb0", True, 0),
        ("reserved by another user, scope through b", False, 1),
    ]
    tomorrow = a_row("2027-01-06", **fields)
    assert ([bar.words for bar in tomorrow.bars], len(tomorrow.cautions)) == (["frozen"], 2)
