"""The state of the beds and of notices as metrics. Only the orchestrator sees both the manifest and the leases."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.inventory.v1.bed_pb2 import (
    AVAILABILITY_FREE_IN_RECORDS,
    AVAILABILITY_FROZEN,
    HEALTH_STATE_UNHEALTHY,
    Availability,
    HealthState,
)
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsRequest
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.database import Database
from bedkeeper_common.metrics import gauge_by
from bedkeeper_orchestrator.bed_list import page_of_beds
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.notices import destinations


async def read_state(deps: Dependencies, database: Database) -> Sequence[Metric]:
    caller = Caller(User(), Service.ORCHESTRATOR)
    page = await page_of_beds(deps, ListBedsRequest(page_size=MAX_PAGE_SIZE), caller)
    beds = list(page.beds)
    while page.next_page_token:
        page = await page_of_beds(
            deps, ListBedsRequest(page_size=MAX_PAGE_SIZE, page_token=page.next_page_token), caller
        )
        beds += page.beds
    counts = Counter(bed.availability for bed in beds)
    frozen = {bed.bed: 1 for bed in beds if bed.availability == AVAILABILITY_FROZEN}
    healths = Counter(bed.health.state for bed in beds)
    by_health = {word: healths[n] for word, n in words_of(HealthState).items()}
    unhealthy = {bed.bed: 1 for bed in beds if bed.health.state == HEALTH_STATE_UNHEALTHY}
    shared = {name: 1 for bed in beds for name in bed.health.unhealthy_shared_devices}
    cleaning = {bed.bed: _age(bed.cleaning_since) for bed in beds if bed.HasField("cleaning_since")}
    # Only an agent checks a bed unasked, and only while it is idle.
    idle = [bed.health for bed in beds if bed.availability == AVAILABILITY_FREE_IN_RECORDS and bed.health.agent]
    oldest_check = max((_age(each.checked_at) for each in idle if each.HasField("checked_at")), default=0)
    async with database.reading() as connection:
        waiting = {each.name: each.waiting for each in await destinations.listed(connection)}
    return [
        gauge_by("bedkeeper_notices_waiting", "Deliveries that are yet to succeed.", "destination", waiting),
        gauge_by("bedkeeper_beds_by_health", "Beds.", "health", by_health),
        gauge_by("bedkeeper_bed_unhealthy", "Present for each bed that is unhealthy.", "bed", unhealthy),
        gauge_by("bedkeeper_shared_device_unhealthy", "Present for each one that is unhealthy.", "device", shared),
        gauge_by("bedkeeper_bed_cleaning_seconds", "For each bed that is being cleaned.", "bed", cleaning),
        GaugeMetricFamily("bedkeeper_oldest_check_seconds", "Among the free beds that agents check.", oldest_check),
        gauge_by("bedkeeper_beds", "Beds.", "state", {word: counts[n] for word, n in words_of(Availability).items()}),
        gauge_by("bedkeeper_bed_frozen", "Present for each bed that is frozen.", "bed", frozen),
    ]


def _age(time: Timestamp) -> float:
    return max(0, (datetime.now(UTC) - time.ToDatetime(UTC)).total_seconds())
