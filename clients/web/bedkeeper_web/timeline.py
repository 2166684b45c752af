"""Lays out a bed's leases and jobs on an axis of time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1.lease_pb2 import Event
from bedkeeper.contract.timestamps import time_of
from bedkeeper.contract.usage import HeldInterval, held_intervals_of

# In percent. Anything narrower would not be seen.
_NARROWEST = 0.3
_TICKS = 6


@dataclass(frozen=True)
class Bar:
    """In percent of the axis."""

    left: float
    width: float


@dataclass(frozen=True)
class Timeline:
    leases: list[tuple[Bar, HeldInterval]]
    jobs: list[tuple[Bar, Job]]
    # Each tick's position, and how long ago it is.
    ticks: list[tuple[float, timedelta]]


def timeline_of(
    histories: Iterable[Sequence[Event]], jobs: Iterable[Job], since: datetime, until: datetime
) -> Timeline:
    def bar(start: datetime, end: datetime) -> Bar:
        left, right = (100 * (min(max(time, since), until) - since) / (until - since) for time in (start, end))
        width = max(right - left, _NARROWEST)
        return Bar(round(min(left, 100 - width), 2), round(width, 2))

    intervals = [each for events in histories for each in held_intervals_of(events, since, until)]
    ends = [(job, time_of(job, "ended_at") or until) for job in jobs]
    return Timeline(
        [(bar(each.start, each.end), each) for each in intervals],
        [(bar(job.created_at.ToDatetime(UTC), end), job) for job, end in ends if end > since],
        [(round(100 * n / _TICKS, 2), (until - since) * (_TICKS - n) / _TICKS) for n in range(_TICKS + 1)],
    )
