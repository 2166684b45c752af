"""Prometheus metrics: each process's calls, and the part of the lab's state that its service owns."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeAlias

from prometheus_client import REGISTRY, Counter, Histogram, Metric, disable_created_metrics, make_asgi_app
from prometheus_client.core import GaugeMetricFamily

from bedkeeper.errors import BedkeeperError
from bedkeeper_common.telemetry import untraced

# Read at each scrape, so every replica of a service reports the same.
ReadState: TypeAlias = Callable[[], Awaitable[Sequence[Metric]]]

_CALLS = Counter("bedkeeper_calls", "Calls that have ended, by OK or their error's reason.", ["method", "outcome"])
_LATENCY = Histogram(
    "bedkeeper_call_duration_seconds",
    "How long calls took. Streams are left out.",
    ["method"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
calls_of, latency_of = cache(_CALLS.labels), cache(_LATENCY.labels)
# Within Prometheus's usual 10 s, so that a hung database does not cost the other metrics.
_STATE_TIMEOUT = timedelta(seconds=8)


def gauge_by(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for labelled, value in values.items():
        family.add_metric([labelled], value)
    return family


@dataclass(frozen=True)
class _Scrape:
    state: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*REGISTRY.collect(), *self.state]

    def restricted_registry(self, _: Iterable[str]) -> "_Scrape":
        return self


def exporter(read_state: ReadState | None) -> Callable[..., Awaitable[None]]:
    """An ASGI application. State that cannot be read is left out, since an old value would pass for the present."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    one_at_a_time = asyncio.Lock()

    async def scrape() -> list[Metric]:
        if read_state is None:
            return []
        try:
            async with asyncio.timeout(_STATE_TIMEOUT.total_seconds()), one_at_a_time:
                with untraced():
                    state = await read_state()
        except (BedkeeperError, TimeoutError):
            state = []
        return [*state, GaugeMetricFamily("bedkeeper_state_readable", "0 if the state is left out.", bool(state))]

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await make_asgi_app(_Scrape(await scrape()))(scope, receive, send)

    return app
