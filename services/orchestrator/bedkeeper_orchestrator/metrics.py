"""The state of the beds as metrics. Only the orchestrator sees both the manifest and the leases."""

from collections import Counter
from collections.abc import Sequence

from prometheus_client import Metric

from bedkeeper.api.identity.v1.identity_service_pb2 import User
from bedkeeper.api.inventory.v1.bed_pb2 import AVAILABILITY_FROZEN, Availability, BedMatch
from bedkeeper.api.inventory.v1.bed_service_pb2 import ListBedsRequest
from bedkeeper.contract import keys
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper_common.callers import Caller, Service
from bedkeeper_common.metrics import gauge_by
from bedkeeper_orchestrator.dependencies import Dependencies


async def read_state(deps: Dependencies) -> Sequence[Metric]:
    caller = Caller(User(), Service.ORCHESTRATOR)
    request = ListBedsRequest(key_states=(await deps.lease_view(keys.DEVICES, caller)).keys, page_size=MAX_PAGE_SIZE)
    beds: list[BedMatch] = []
    while True:
        page = await deps.inventory.read(deps.bed_api.ListBeds, request, caller)
        beds += page.beds
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    counts = Counter(bed.availability for bed in beds)
    frozen = {bed.bed: 1 for bed in beds if bed.availability == AVAILABILITY_FROZEN}
    return [
        gauge_by("bedkeeper_beds", "Beds.", "state", {word: counts[n] for word, n in words_of(Availability).items()}),
        gauge_by("bedkeeper_bed_frozen", "Present for each bed that is frozen.", "bed", frozen),
    ]
