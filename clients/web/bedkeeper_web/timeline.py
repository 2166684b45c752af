"""Lays out a bed's leases and jobs on an axis of time."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1.lease_service_pb2 import GetUsageResponse
from bedkeeper.api.leases.v1.usage_pb2 import HeldInterval
from bedkeeper.contract.timestamps import time_of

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
    leases: list[tuple[Bar, HeldInterval, timedelta]]
    jobs: list[tuple[Bar, Job]]
    # Each tick's position, and how long ago it is.
    ticks: list[tuple[float, timedelta]]


def timeline_of(report: GetUsageResponse, jobs: Iterable[Job]) -> Timeline:
    since, until = report.since.ToDatetime(UTC), report.until.ToDatetime(UTC)

    def bar(start: datetime, end: datetime) -> Bar:
        left, right = (100 * (min(max(time, since), until) - since) / (until - since) for time in (start, end))
        width = max(right - left, _NARROWEST)
        return Bar(round(min(left, 100 - width), 2), round(width, 2))

    intervals = [(each, each.since.ToDatetime(UTC), each.until.ToDatetime(UTC)) for each in report.intervals]
    ends = [(job, time_of(job, "ended_at") or until) for job in jobs]
    return Timeline(
        [(bar(start, end), each, end - start) for each, start, end in intervals],
        [(bar(job.created_at.ToDatetime(UTC), end), job) for job, end in ends if end > since],
        [(round(100 * n / _TICKS, 2), (until - since) * (_TICKS - n) / _TICKS) for n in range(_TICKS + 1)],
    )
