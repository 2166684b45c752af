"""Beds' schedules. Inventory says which keys a booking of each takes, and the lease service who has them when."""

import asyncio

from bedkeeper.api.inventory.v1.bed_pb2 import BookingNeed
from bedkeeper.api.inventory.v1.bed_service_pb2 import PlanBookingRequest
from bedkeeper.api.leases.v1.lease_service_pb2 import ReadSchedulesRequest, ScheduleSubject
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetSchedulesRequest, GetSchedulesResponse
from bedkeeper.contract import keys
from bedkeeper.errors import InvalidArgument, LimitExceeded, NoMatchingBed
from bedkeeper_common.callers import Caller
from bedkeeper_orchestrator.dependencies import Dependencies

_MOST_BEDS = 100


async def schedules_of(deps: Dependencies, request: GetSchedulesRequest, caller: Caller) -> GetSchedulesResponse:
    if len(request.beds) > _MOST_BEDS:
        raise LimitExceeded(f"At most {_MOST_BEDS} beds' schedules are read at once.")
    if not all(map(keys.fold, request.beds)):
        raise InvalidArgument("A bed's name is empty.")
    subjects = await asyncio.gather(*(_subject(deps, bed, caller) for bed in request.beds))
    asked = ReadSchedulesRequest(subjects=subjects, period=request.period)
    return GetSchedulesResponse(
        schedules=(await deps.leases.read(deps.lease_api.ReadSchedules, asked, caller)).schedules
    )


async def _subject(deps: Dependencies, bed: str, caller: Caller) -> ScheduleSubject:
    asked = PlanBookingRequest(booking=BookingNeed(bed=bed), with_alternatives=True)
    try:
        [whole] = (await deps.inventory.read(deps.bed_api.PlanBooking, asked, caller)).alternatives.alternatives
    except NoMatchingBed as refusal:
        return ScheduleSubject(label=bed, prefix=keys.bed_prefix(bed), refusal=refusal.message)
    taken = [key for group in whole.groups for option in group.options for key in option.keys]
    return ScheduleSubject(label=whole.label, prefix=keys.bed_prefix(bed), keys=taken)
