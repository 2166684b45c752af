"""A typed time means what the user meant, or is refused."""

import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from bedkeeper.contract.times import format_time, moment_of, parse_time
from bedkeeper.errors import InvalidArgument

# In Berlin it is already Saturday, and the clocks go forward on Sunday.
NOW = datetime(2027, 3, 26, 23, 30, tzinfo=UTC)
BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture(autouse=True)
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "in_utc"),
    [
        ("2027-01-05 14:00", "2027-01-05 13:00"),
        ("2027-07-05T14:00", "2027-07-05 12:00"),
        ("2027-03-28 01:59", "2027-03-28 00:59"),
        ("2027-03-28 03:00", "2027-03-28 01:00"),
        ("2027-10-31 01:59", "2027-10-30 23:59"),
        ("2027-10-31 03:00", "2027-10-31 02:00"),
        ("2027-10-31 02:30+02:00", "2027-10-31 00:30"),
        ("2027-10-31 02:30 +0100", "2027-10-31 01:30"),
        ("2027-03-28 02:30 America/New_York", "2027-03-28 06:30"),
        ("2027-01-05 14:00 Asia/Kathmandu", "2027-01-05 08:15"),
        ("2027-01-05T14:00:00-03:30", "2027-01-05 17:30"),
        ("2027-01-05t14:00:07.123456789z", "2027-01-05 14:00:07.123456"),
        (" 9:30 ", "2027-03-27 08:30"),
        ("Tomorrow 9:30", "2027-03-28 07:30"),
        ("tomorrow 9:30 UTC", "2027-03-27 09:30"),
    ],
)
def test_a_time_is_read_in_its_zone_on_its_day(typed, in_utc):
    assert parse_time(typed, NOW) == datetime.fromisoformat(in_utc).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("2027-03-28 02:00", "clocks go forward"),
        ("tomorrow 2:30", "clocks go forward"),
        ("2027-03-14 02:30 America/New_York", "no 2027-03-14 02:30 in America/New_York"),
        ("2027-10-31 02:30", "'2027-10-31 02:30+02:00' for the first, or '2027-10-31 02:30+01:00'"),
        ("2027-04-04 01:45 Australia/Lord_Howe", "+11:00' for the first, or '2027-04-04 01:45+10:30'"),
        ("2027-07-05 14:00 EST", "does not name one time zone"),
        ("2027-07-05 14:00 Etc/GMT+1", "does not name one time zone"),
        ("2027-07-05 2:00 pm", "24-hour clock"),
        ("2027-07-05 14:00 Europe/Atlantis", "no time zone"),
        ("2027-07-05 14:00 America/Argentina", "no time zone"),
        ("2027-02-30 14:00", "not a time"),
        ("2027-01-05 24:00", "not a time"),
        ("2027-01-05 14:00+25:00", "not a time"),
        ("2027-01-05", "not a time"),
        ("05/01/2027 14:00", "not a time"),
        ("", "not a time"),
        ("9999-12-31 23:59-12:00", "out of range"),
    ],
)
def test_a_time_that_means_two_moments_or_none_is_refused(typed, why):
    with pytest.raises(InvalidArgument) as refusal:
        parse_time(typed, NOW)
    assert why in refusal.value.message


def test_a_datetime_is_held_to_the_same_rules_and_is_echoed_with_its_zone():
    twice = datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN)
    assert [format_time(moment_of(twice.replace(fold=fold))) for fold in (0, 1)] == [
        "Sun 2027-10-31 02:30 CEST (+02:00)",
        "Sun 2027-10-31 02:30 CET (+01:00)",
    ]
    for wrong in (twice.replace(tzinfo=None), datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN), twice.date()):
        with pytest.raises(InvalidArgument):
            moment_of(wrong)
    assert format_time(NOW, UTC) == "Fri 2027-03-26 23:30 UTC"
    assert format_time(NOW, ZoneInfo("America/Sao_Paulo")) == "Fri 2027-03-26 20:30 -03:00"
