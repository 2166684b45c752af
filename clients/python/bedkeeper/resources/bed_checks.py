"""Checks a bed now: through its agent, or by observing it through a gateway that runs alone."""

from dataclasses import dataclass
from datetime import timedelta

from bedkeeper.api.inventory.v1.bed_pb2 import HEALTH_STATE_UNREACHABLE, BedMatch
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import LeaseUnavailable, UnderMaintenance
from bedkeeper.resources.jobs import Jobs
from bedkeeper.transport.connection import CALL_TIMEOUT, Connection


@dataclass(frozen=True)
class BedCheck:
    # NO_AGENT means that nothing can check the bed. Unless it is DONE, the health in `status` is from earlier.
    progress: api.CheckProgress.ValueType
    status: BedMatch
    # Why an observation through a gateway did not finish.
    problem: str = ""


def check_bed(connection: Connection, jobs: Jobs, bed: str, wait: timedelta, request_id: str) -> BedCheck:
    def read() -> api.GetBedResponse:
        return connection.call(api.GetBedRequest(bed=bed), api.GetBedResponse)

    request = api.CheckBedRequest(bed=bed, wait=to_duration(wait) if wait else None, request_id=request_id)
    progress = connection.call(request, api.CheckBedResponse, timeout=wait + CALL_TIMEOUT).progress
    before = read()
    if progress != api.CHECK_PROGRESS_NO_AGENT or not before.facts.executor:
        return BedCheck(progress, before.status)
    try:
        job = jobs.wait(jobs.observe(before.status.bed, note="bed check"))
    except (LeaseUnavailable, UnderMaintenance):
        return BedCheck(api.CHECK_PROGRESS_IN_USE, read().status)
    status = read().status
    has_failed = status.health.state == HEALTH_STATE_UNREACHABLE and status.health != before.status.health
    if job.succeeded or has_failed:
        return BedCheck(api.CHECK_PROGRESS_DONE, status)
    return BedCheck(api.CHECK_PROGRESS_PENDING, status, job.reason)
