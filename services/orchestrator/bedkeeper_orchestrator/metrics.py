"""The state of the beds as metrics. Only the orchestrator sees both the manifest and the leases."""

from collections import Counter
from collections.abc import Sequence

from prometheus_client import Metric

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_FROZEN, Availability
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.metrics import gauge_by
from bedkeeper_orchestrator.bed_list import page_of_beds
from bedkeeper_orchestrator.dependencies import Dependencies


async def read_state(deps: Dependencies) -> Sequence[Metric]:
    caller = Caller(User(), Service.ORCHESTRATOR)
    page = await page_of_beds(deps, MAX_PAGE_SIZE, "", caller)
    beds = list(page.beds)
    while page.next_page_token:
        page = await page_of_beds(deps, MAX_PAGE_SIZE, page.next_page_token, caller)
        beds += page.beds
    counts = Counter(bed.availability for bed in beds)
    frozen = {bed.bed: 1 for bed in beds if bed.availability == AVAILABILITY_FROZEN}
    return [
        gauge_by("bedkeeper_beds", "Beds.", "state", {word: counts[n] for word, n in words_of(Availability).items()}),
        gauge_by("bedkeeper_bed_frozen", "Present for each bed that is frozen.", "bed", frozen),
    ]
