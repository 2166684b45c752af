"""When a user could reserve some keys. It must agree with `leases.reserve`, which decides."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from bedkeeper_leases.views import Row


class Span(NamedTuple):
    start: datetime
    end: datetime


def span_in(row: Row, period: Span) -> Span:
    """A booking has no start: it has been in the way all along."""
    start = datetime.fromisoformat(row["start"]) if row["start"] else period.start
    return Span(max(start, period.start), min(datetime.fromisoformat(row["end"]), period.end))


def gaps_between(taken: Iterable[Span], period: Span) -> Iterator[Span]:
    free_from = period.start
    for start, end in (*sorted(each for each in taken if each.start < each.end), (period.end, period.end)):
        if free_from < start:
            yield Span(free_from, start)
        free_from = max(free_from, end)


def over_quota(label: str, quotas: Sequence[Row], period: Span) -> list[Span]:
    """As `leases.unless_within_quota`, for each moment of the period."""
    full = (span for quota in quotas for span in _full(label, quota, period))
    return list(gaps_between(gaps_between(full, period), period))


def _full(label: str, quota: Row, period: Span) -> Iterator[Span]:
    changes: list[tuple[datetime, int, str, bool]] = [(period.start, 0, label, False), (period.end, 0, label, False)]
    for held in quota["held"]:
        if (span := span_in(held, period)).start < span.end:
            changes += [(at, step, held["label"], held["is_granted"]) for at, step in zip(span, (1, -1), strict=True)]
    taken, granted = Counter({label: 1}), 0
    for (at, step, changed, is_granted), (until, *_) in pairwise(sorted(changes)):
        taken[changed] += step
        if not taken[changed]:
            del taken[changed]
        granted += step if is_granted and changed == label else 0
        if not granted and len(taken) > quota["most"]:
            yield Span(at, until)
