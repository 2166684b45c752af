"""The lease service's own metrics."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract.enums import word_for, words_of
from bedkeeper_common.metrics import gauge_by
from bedkeeper_leases.queries import Queries
from bedkeeper_leases.views import Row

_WAITS = Histogram(
    "bedkeeper_queue_wait_seconds",
    "How long requests stood in the queue, until they were granted or timed out.",
    ["outcome"],
    buckets=(0.1, 1, 5, 15, 60, 300, 900, 1800, 3600, 4 * 3600, 24 * 3600),
)
_GRANTED, _TIMED_OUT = _WAITS.labels("granted"), _WAITS.labels("timed_out")
# By an event's kind or, for an ending, its cause.
_HAND_OVER_STEPS = {
    api.EventKind.Name(api.EVENT_KIND_HAND_OVER_REQUESTED): "requested",
    api.EventKind.Name(api.EVENT_KIND_HAND_OVER_WITHDRAWN): "withdrawn",
    api.EventKind.Name(api.EVENT_KIND_YIELDED): "yielded",
    api.EventKind.Name(api.EVENT_KIND_RESUMED): "resumed",
    api.EndCause.Name(api.END_CAUSE_PREEMPTED): "preempted",
}


def note_wait(answer: Row) -> None:
    """For the last answer to a request that has stood in the queue."""
    if "refused" in answer:
        if "waited" in answer and "withdrawn" not in answer:
            _TIMED_OUT.observe(answer["waited"])
    elif (lease := answer["lease"])["queued_at"]:
        waited = datetime.fromisoformat(lease["granted_at"]) - datetime.fromisoformat(lease["queued_at"])
        _GRANTED.observe(waited.total_seconds())


class State:
    """Hand-overs are counted from the events, since time alone can pre-empt a lease, on any replica."""

    def __init__(self, queries: Queries, sequence: int) -> None:
        self._queries = queries
        self._sequence = sequence
        self._happenings: Counter[str] = Counter()

    async def read(self) -> Sequence[Metric]:
        figures = await self._queries.figures(self._sequence)
        self._sequence = figures["sequence"]
        self._happenings.update(figures["happenings"])
        hand_overs = CounterMetricFamily("bedkeeper_hand_overs", "Steps of hand-overs to maintenance.", labels=["step"])
        for name, step in _HAND_OVER_STEPS.items():
            hand_overs.add_metric([step], self._happenings[name])
        live = dict.fromkeys(words_of(api.Term), 0) | {
            word_for(api.Term, api.Term.Value(term)): count for term, count in figures["leases"].items()
        }
        return [
            gauge_by("bedkeeper_leases", "Leases that have not ended.", "term", live),
            GaugeMetricFamily("bedkeeper_queue_length", "Requests in the queue.", figures["waiters"]),
            GaugeMetricFamily("bedkeeper_queue_oldest_seconds", "The longest wait in it so far.", figures["longest"]),
            GaugeMetricFamily("bedkeeper_lab_closed", "1 from a restore until it is reopened.", figures["is_closed"]),
            hand_overs,
        ]
