"""Hands a run's job to dispatch."""

from contextlib import suppress

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as dispatch
from bedkeeper.api.dispatch.v1.job_pb2 import JOB_KIND_PRECHECK, JOB_KIND_RUN, Job
from bedkeeper.api.dispatch.v1.record_pb2 import Placement
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBedFactsRequest
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.orchestrator.v1.run_pb2 import Run
from bedkeeper.contract.limits import DEFAULT_WAIT
from bedkeeper.errors import BedkeeperError, InvalidArgument, NotAvailableToYou, NotFound, OutcomeUnknown, Unavailable
from bedkeeper_common.arguments import checked_duration
from bedkeeper_common.callers import Caller
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.job_orders import acquire_of, order_of, starts_a_job


class Jobs:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps

    async def check(self, run: Run, caller: Caller) -> None:
        request = dispatch.CheckOrderRequest(order=order_of(run.parameters, caller))
        peer, calls = self._deps.dispatch()
        await peer.read(calls.CheckOrder, request, caller)

    async def on_own_lease(self, run: Run, digest: str, caller: Caller) -> Job:
        placement = _own_placement(run)
        placement.booking.CopyFrom(run.result.booking)
        placement.manifest_digest = run.context.granted_manifest_digest or run.context.manifest_digest
        request = dispatch.CreateJobRequest(
            order=order_of(run.parameters, caller), lease_id=run.lease.lease_id, placement=placement
        )
        try:
            return await self._create(run, request, digest, caller)
        except Unavailable as error:
            raise OutcomeUnknown(
                "The bed is leased, but dispatch has no job yet. Repeat it with the same request id, or it lapses."
            ) from error

    async def in_queue(self, run: Run, digest: str, caller: Caller) -> Job:
        """Dispatch asks for the lease, and answers once the job has it or is in the queue."""
        request = dispatch.CreateJobRequest(order=order_of(run.parameters, caller), placement=_own_placement(run))
        return await self._create(run, request, digest, caller)

    async def on_booking(self, run: Run, booked: Run, lease: Lease, digest: str, caller: Caller) -> Job:
        """Freezes the current manifest into `run`. `booked` is the run that acquired the lease."""
        asked = GetBedFactsRequest(bed=lease.label)
        present = await self._deps.inventory.read(self._deps.bed_api.GetBedFacts, asked, caller)
        run.context.manifest_digest = present.manifest_digest
        run.context.observations_version = present.observations_version
        order, need = order_of(run.parameters, caller), acquire_of(run.parameters).booking
        if order.kind in (JOB_KIND_RUN, JOB_KIND_PRECHECK):
            order.build = order.build or acquire_of(booked.parameters).booking.need.build.strip()
        placement = Placement(booking=booked.result.booking, manifest_digest=present.manifest_digest, need=need)
        placement.booking.facts.CopyFrom(present.facts)
        if lease.keys != booked.lease.keys:  # A manifest has since added or renamed devices, or the bed.
            placement.booking.bed = lease.label
            del placement.booking.devices[:]
            placement.booking.devices.extend(each for each in present.facts.devices if {*each.keys} & {*lease.keys})
        for subnet in placement.booking.facts.subnets:  # These were counted without looking at leases.
            subnet.free_count = subnet.first_free = ""
        request = dispatch.CreateJobRequest(order=order, lease_id=lease.lease_id, placement=placement)
        return await self._create(run, request, digest, caller)

    async def of(self, run: Run, caller: Caller) -> Job | None:
        with suppress(NotFound, NotAvailableToYou):
            if starts_a_job(run.parameters):
                peer, calls = self._deps.dispatch()
                return (await peer.read(calls.GetJob, dispatch.GetJobRequest(job_id=run.run_id), caller)).job
        return None

    async def lease_id_of(self, run: Run, caller: Caller) -> str:
        """That of a detached job, whose run was stored before it had one."""
        job = await self.of(run, caller)
        if job is None or not job.lease_id:
            raise InvalidArgument("That run has no booked bed. Name the run of a booking, or leave it out.")
        return job.lease_id

    async def open_on(self, bed: str, caller: Caller) -> list[Job]:
        """Empty while dispatch is down."""
        with suppress(BedkeeperError):
            peer, calls = self._deps.dispatch()
            return list((await peer.read(calls.ListJobs, dispatch.ListJobsRequest(bed=bed, open=True), caller)).jobs)
        return []

    async def cancel(self, run: Run, caller: Caller) -> bool:
        """False if it has no job."""
        if await self.of(run, caller) is None:
            return False
        peer, calls = self._deps.dispatch()
        await peer.change(calls.CancelJob, dispatch.CancelJobRequest(job_id=run.run_id), caller)
        return True

    async def _create(self, run: Run, request: dispatch.CreateJobRequest, digest: str, caller: Caller) -> Job:
        request.run_id, request.request_digest = run.run_id, digest
        peer, calls = self._deps.dispatch()
        return (await peer.change(calls.CreateJob, request, caller)).job


def _own_placement(run: Run) -> Placement:
    acquire = acquire_of(run.parameters)
    placement = Placement(owns_lease=True, need=acquire.booking, priority=acquire.tenure.priority, note=acquire.note)
    if acquire.HasField("wait"):
        has_timeout = acquire.wait.HasField("timeout")
        placement.wait.FromTimedelta(checked_duration(acquire.wait.timeout, "wait") if has_timeout else DEFAULT_WAIT)
    return placement
