"""Dispatch's own metrics."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC

import prometheus_client
from prometheus_client.core import GaugeMetricFamily

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import words_of
from bedkeeper_common.metrics import gauge_by
from bedkeeper_dispatch.store import Store

_ENDED = prometheus_client.Counter("bedkeeper_jobs_ended", "Jobs that have ended.", ["outcome"])
# Export every outcome from the start, or its first job would not show as an increase.
_BY_OUTCOME = {value: _ENDED.labels(word) for word, value in words_of(api.Outcome).items()}


def count_ended_job(job: api.Job) -> None:
    _BY_OUTCOME[job.outcome].inc()


async def read_state(store: Store) -> Sequence[prometheus_client.Metric]:
    found = await store.listed(owner="", bed="", only_open=True, before=0, limit=None)
    counts = Counter(each.record.job.state for each in found)
    by_state = {word: counts[n] for word, n in words_of(api.JobState).items() if n != api.JOB_STATE_ENDED}
    ages = [
        (each.now - each.record.job.doubt.since.ToDatetime(UTC)).total_seconds()
        for each in found
        if each.record.job.HasField("doubt")
    ]
    return [
        gauge_by("bedkeeper_jobs_open", "Jobs that have not ended.", "state", by_state),
        GaugeMetricFamily("bedkeeper_jobs_unknown", "Open jobs whose outcome is unknown.", len(ages)),
        GaugeMetricFamily("bedkeeper_oldest_unknown_seconds", "For how long the oldest has been.", max([0, *ages])),
    ]
