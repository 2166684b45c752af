from datetime import timedelta

import pytest

from bedkeeper.contract.durations import format_duration, parse_duration
from bedkeeper.errors import InvalidArgument


@pytest.mark.parametrize("typed", ["5400s", "90m", "1h30m", "1.5h", " 1 H 30 min ", "1 hour 30 minutes"])
def test_a_duration_as_people_type_it(typed):
    assert parse_duration(typed) == timedelta(minutes=90)


@pytest.mark.parametrize("typed", ["", "90", "1h30", "1h1h", "-1h", "1,5h", "1:30", "h", "2 weeks", "99999999999d"])
def test_anything_ambiguous_is_refused(typed):
    with pytest.raises(InvalidArgument):
        parse_duration(typed)


@pytest.mark.parametrize(("seconds", "words"), [(0, "0 s"), (59.6, "1 min"), (7199, "2 h"), (4810, "1 h 20 min")])
def test_a_duration_is_rounded_to_its_two_largest_units(seconds, words):
    assert format_duration(timedelta(seconds=seconds), parts=2) == words
