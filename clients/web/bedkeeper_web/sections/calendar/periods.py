"""A day or a week on the reader's clock. Every time here is in UTC, where a day of 25 hours is that long."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.times import parse_time
from bedkeeper.errors import InvalidArgument

DAYS_IN = {"day": 1, "week": 7}
_DAY = timedelta(days=1)
# Every zone's offset is a multiple of this.
_STEP = timedelta(minutes=15)
_YEARS = range(2000, 3000)


class Span(NamedTuple):
    start: datetime
    end: datetime


class Tick(NamedTuple):
    at: datetime
    label: str
    # A phone has no room for it.
    is_minor: bool


@dataclass(frozen=True)
class Period:
    first_day: date
    view: str
    zone: tzinfo

    @property
    def days(self) -> list[date]:
        return [self.first_day + number * _DAY for number in range(DAYS_IN[self.view])]

    @cached_property
    def start(self) -> datetime:
        return self._start_of(self.first_day)

    @cached_property
    def end(self) -> datetime:
        return self._start_of(self.moved(1))

    @property
    def title(self) -> str:
        first, last = self.days[0], self.days[-1]
        return f"{first:%A %Y-%m-%d}" if first == last else f"{first:%a %Y-%m-%d} to {last:%a %Y-%m-%d}"

    def moved(self, periods: int) -> date:
        return self.first_day + periods * DAYS_IN[self.view] * _DAY

    def percent(self, at: datetime) -> float:
        return round(100 * min(max((at - self.start) / (self.end - self.start), 0), 1), 3)

    @cached_property
    def cells(self) -> list[Span]:
        """A day's hours, or the quarters of a week's days."""
        hours = 1 if self.view == "day" else 6
        moments = (self.start + number * _STEP for number in range((self.end - self.start) // _STEP))
        marks = {at for at in moments if not ((there := at.astimezone(self.zone)).minute or there.hour % hours)}
        return [Span(*pair) for pair in pairwise(sorted({*marks, *map(self._start_of, self.days), self.end}))]

    @cached_property
    def ticks(self) -> list[Tick]:
        if self.view == "week":
            return [Tick(self._start_of(day), f"{day:%a} {day.day}", is_minor=False) for day in self.days]
        hours = [(at, at.astimezone(self.zone).hour) for at, _ in self.cells]
        before = [None, *(hour for _, hour in hours)]
        return [
            Tick(at, f"{hour:02}", bool(hour % 3) or hour == last)
            for (at, hour), last in zip(hours, before, strict=False)
        ]

    @property
    def clock_changes(self) -> list[str]:
        lengths = ((day, self._start_of(day + _DAY) - self._start_of(day)) for day in self.days)
        return [
            f"The clocks go {'back' if length > _DAY else 'forward'} by {format_duration(abs(length - _DAY))} "
            f"on {day:%A}."
            for day, length in lengths
            if length != _DAY
        ]

    def words(self, at: datetime) -> str:
        """As short as this period allows. Near a clock change it has its zone, since an hour may come twice."""
        there = at.astimezone(self.zone)
        day = "%a %Y-%m-%d " if there.date() not in self.days else "%a " if self.view == "week" else ""
        is_near_change = (at - _DAY).astimezone(self.zone).utcoffset() != (at + _DAY).astimezone(self.zone).utcoffset()
        return there.strftime(f"{day}%H:%M{' %Z' * is_near_change}")

    def end_words(self, at: datetime) -> str:
        if at != self.end:
            return self.words(at)
        return f"{self.days[-1]:%a} 24:00" if self.view == "week" else "24:00"

    def _start_of(self, day: date) -> datetime:
        # Where the clocks skip midnight, this is the moment at which they do.
        return datetime.combine(day, time(), self.zone).astimezone(UTC)


def period_of(day: str, view: str, zone: tzinfo, now: datetime) -> Period:
    """From what an address says. By default it is today."""
    if view and view not in DAYS_IN:
        raise InvalidArgument(f"{view!r} is no view of the calendar. Choose {' or '.join(DAYS_IN)}.")
    with suppress(ValueError):
        if (first := date.fromisoformat(day) if day else now.astimezone(zone).date()).year in _YEARS:
            return Period(first, view or "day", zone)
    raise InvalidArgument(f"{day!r} is not a day that the calendar has. Write it like {now:%Y-%m-%d}.")


def as_typed(at: datetime, zone: tzinfo) -> str:
    """For a form. It names the zone, or else the offset, so that it means this one moment to any reader."""
    there = at.astimezone(zone)
    with suppress(InvalidArgument):
        if parse_time(named := f"{there:%Y-%m-%d %H:%M} {zone}", at).astimezone(UTC) == at:
            return named
    return there.isoformat(" ", "seconds" if there.second else "minutes")
