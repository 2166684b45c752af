"""Starts, retries, cancels and reads runs."""

import asyncio
from copy import deepcopy
from uuid import UUID
from weakref import WeakValueDictionary

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import TERM_BOOKING, Lease
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.api.orchestrator.v1.run_pb2 import Context, Run
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.contract.shares import is_for
from bedkeeper.errors import (
    BuildMismatch,
    InvalidArgument,
    LeaseExpired,
    LeaseUnavailable,
    ManifestChanged,
    NoMatchingBed,
    NotFound,
    OutcomeUnknown,
    QuotaExceeded,
    Refused,
    RequestIdReused,
    Unavailable,
)
from bedkeeper_common import telemetry
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.callers import Caller, Service, not_available
from bedkeeper_common.digests import arguments_digest
from bedkeeper_common.request_ids import reused
from bedkeeper_common.tasks import to_completion
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.granting import Granting, Listener, is_lost_grant
from bedkeeper_orchestrator.job_orders import (
    acquire_of,
    is_detached_job,
    is_lease_for_job,
    job_in,
    require_no_other_bed,
    starts_a_job,
)
from bedkeeper_orchestrator.jobs import Jobs
from bedkeeper_orchestrator.plan_watch import PlanAgain
from bedkeeper_orchestrator.run_ids import run_id_for
from bedkeeper_orchestrator.shortlists import MAY_DIFFER_FURTHER_ON, Shortlists
from bedkeeper_orchestrator.sitting_out import SittingOut
from bedkeeper_orchestrator.store import RunRow, Store
from bedkeeper_orchestrator.workflows import Workflow, changes_a_lease, waits, workflow_of

_MAX_REPLANS = 3


class Runs:
    def __init__(self, deps: Dependencies, store: Store) -> None:
        self._deps = deps
        self._store = store
        self.granting = Granting(deps, store)
        self._shortlists = Shortlists()
        self.jobs = Jobs(deps)
        # Two tries at once are safe, but could replace each other's grant and both fail. So they share a lock.
        self._run_locks: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()

    async def start(self, request: api.StartRunRequest, caller: Caller, listener: Listener) -> api.StartRunResponse:
        # Dispatch may start only this kind of run, and nobody else may.
        if is_lease_for_job(request.parameters) != (caller.service is Service.DISPATCH):
            raise not_available()
        workflow, digest = workflow_of(request.parameters), arguments_digest(request)
        run_id, is_waiting = run_id_for(caller, request.request_id), waits(acquire_of(request.parameters))
        async with self._run_locks.setdefault(run_id, asyncio.Lock()):
            while True:
                try:
                    return await self._try(workflow, run_id, request, digest, caller, listener)
                except LeaseExpired as expired:
                    lease = await self._deps.lease(expired.metadata["lease_id"], caller) if is_waiting else None
                    if not (lease and await self._forget_if_lost(run_id, lease)):
                        raise

    async def _try(
        self,
        workflow: Workflow,
        run_id: UUID,
        request: api.StartRunRequest,
        digest: str,
        caller: Caller,
        listener: Listener,
    ) -> api.StartRunResponse:
        earlier = await self._store.find(run_id) if request.request_id else None
        # Another try may store the run first, and a third may then forget it.
        while earlier is None:
            try:
                if answer := await self._first_try(workflow, run_id, request, digest, caller, listener):
                    return answer
            except Refused as refusal:
                # A wait's grant expires only after its run was stored, and `start` may then begin it again.
                is_grant = isinstance(refusal, LeaseExpired) and waits(acquire_of(request.parameters))
                is_kept = request.request_id and caller.has_lost_an_answer and not is_grant
                if not is_kept or await self._store_refusal(run_id, request, digest, caller, refusal):
                    raise
            earlier = await self._store.find(run_id)
        return await self._repeat_answer(earlier, digest, caller)

    async def _forget_if_lost(self, run_id: UUID, lease: Lease) -> bool:
        """A waiter whose grant was lost still has its place in the queue, so its run starts over."""
        if is_lost := lease.run_id == str(run_id) and is_lost_grant(lease):
            await self._store.delete(run_id, lease.lease_id)
        return is_lost

    async def start_reservation(self, run: Run, caller: Caller) -> None:
        """One try. It offers the whole list, because the reserved bed may be anywhere in it."""
        workflow = workflow_of(run.parameters)
        run.workflow, run.owner, run.acted_by = workflow.kind, caller.name, caller.user.acted_by
        for allow_doubt in (False, True):
            attempt = deepcopy(run)
            attempt.context.CopyFrom(Context(allow_doubt=allow_doubt, longest_tie=1, teams=caller.user.teams))
            planned = await workflow.project(self._deps, attempt, caller)
            attempt.MergeFrom(Run(context=planned.context, lease_request=planned.lease_request))
            try:
                await self.granting.grant(attempt, run.run_id, workflow.declaration, caller, Listener(), planned)
            except LeaseUnavailable as refusal:
                if allow_doubt or not (planned.depends_on_doubt and refusal.metadata.get("condition") == "unhealthy"):
                    raise
            else:
                return

    async def _repeat_answer(self, earlier: RunRow, digest: str, caller: Caller) -> api.StartRunResponse:
        if earlier.refusal and (not earlier.digest or earlier.answers(digest)):
            raise earlier.refusal
        if not earlier.answers(digest):
            raise reused()
        if earlier.run.HasField("lease_request"):
            return await self._answer_grant(
                earlier.run, await self.granting.confirm(earlier.lease_id, caller), digest, caller
            )
        lease = await self._deps.lease(earlier.run.lease.lease_id, caller)
        return api.StartRunResponse(run=earlier.run, lease=lease, job=await self.jobs.of(earlier.run, caller))

    async def _store_refusal(
        self, run_id: UUID, request: api.StartRunRequest, digest: str, caller: Caller, refusal: Refused
    ) -> bool:
        """False if another try was stored first."""
        # A job that is detached or under a booking is started before its run is stored.
        may_have_job = request.predecessor or is_detached_job(request.parameters)
        if may_have_job and await self.jobs.of(Run(run_id=str(run_id), parameters=request.parameters), caller):
            raise OutcomeUnknown(
                f"An earlier try started job {run_id}, and its run cannot be stored: {refusal.message}"
            )
        return await self._store.insert_refusal(run_id, caller.name, digest, refusal)

    async def has_answer(self, run_id: UUID, caller: Caller) -> bool:
        """Whether a repeat of its request would be answered without a wait."""
        stored = await self._store.find(run_id)
        lease = await self._deps.lease(stored.lease_id, caller) if stored else None
        return stored is not None and not (lease and is_lost_grant(lease))

    async def cancel(self, run_id: UUID, caller: Caller, *, because: Refused | None = None) -> Lease | None:
        """A later try of a run that was not stored is refused with `because`."""
        # Leave the queue first, because a try that is still waiting holds the run's lock.
        leave = leases.LeaveQueueRequest(run_id=str(run_id), is_service_run=caller.service is not None)
        await self._deps.leases.change(self._deps.lease_api.LeaveQueue, leave, caller)
        cancelled = because or RequestIdReused("The request with this id was cancelled. Use a new id.")
        async with self._run_locks.setdefault(run_id, asyncio.Lock()):
            while True:
                # A try that is in progress on another replica then cannot store its run, and abandons its grant.
                await self._store.insert_refusal(run_id, caller.name, "", cancelled)
                if (stored := await self._store.find(run_id)) is None:
                    continue
                if stored.refusal:
                    # A try that was cut short may have reached the queue, or been granted, since the first time.
                    await self._deps.leases.change(self._deps.lease_api.LeaveQueue, leave, caller)
                # A job gives its lease back by itself.
                if await self.jobs.cancel(stored.run, caller) or not stored.run.HasField("lease_request"):
                    return None
                request = leases.ReleaseLeaseRequest(lease_id=stored.lease_id)
                lease = (await self._deps.leases.change(self._deps.lease_api.ReleaseLease, request, caller)).lease
                # A late try would start such a run over, so the refusal takes its place.
                if not await self._forget_if_lost(run_id, lease):
                    return lease

    async def read(self, run_id: str, caller: Caller) -> tuple[RunRow, Lease | None]:
        """A run and the lease that it belongs to, for the run's owner, that lease's holder and admins."""
        stored = await self._store.find(checked_id(run_id, "run id"))
        if stored is None or stored.refusal:
            raise (
                NotFound("There is no run with this id. List the runs to find it.")
                if caller.is_admin
                else not_available()
            )
        lease = await self._deps.lease(stored.lease_id, caller)
        if not may_read(stored.run, lease, caller):
            raise not_available()
        return stored, lease

    async def _first_try(
        self,
        workflow: Workflow,
        run_id: UUID,
        request: api.StartRunRequest,
        digest: str,
        caller: Caller,
        listener: Listener,
    ) -> api.StartRunResponse | None:
        """None if another try was stored first."""
        predecessor = (await self.read(request.predecessor, caller))[0] if request.predecessor else None
        lease_id = predecessor.lease_id if predecessor else ""
        if predecessor and not lease_id and is_detached_job(predecessor.run.parameters):
            lease_id = await self.jobs.lease_id_of(predecessor.run, caller)
        run = Run(
            run_id=str(run_id),
            workflow=workflow.kind,
            owner=caller.name,
            acted_by=caller.user.acted_by,
            predecessor=predecessor.run.run_id if predecessor else "",
            trace_id=telemetry.current_trace_id(),
            parameters=request.parameters,
        )
        if changes_a_lease(run.parameters):
            return await self._change_lease(workflow, run, lease_id, digest, caller)
        if (job := job_in(run.parameters)) and not job.lease_for_job_id:
            await self.jobs.check(run, caller)
            if lease_id:
                require_no_other_bed(job)
                return await to_completion(self._start_job_under_booking(run, lease_id, digest, caller))
            if is_detached_job(run.parameters):
                return await to_completion(self._start_job_in_queue(run, digest, caller))
        outdated: ManifestChanged | None = None
        for _ in range(_MAX_REPLANS):
            try:
                return await self._project(workflow, deepcopy(run), lease_id, digest, caller, listener)
            except ManifestChanged as error:
                outdated = error  # The lease service keeps the queue position and deadline under the run's id.
            except (NotFound, NoMatchingBed, BuildMismatch) as error:
                if outdated and waits(acquire_of(run.parameters)):
                    raise outdated from error
                raise
        return await self._project(workflow, run, lease_id, digest, caller, listener)

    async def _project(
        self, workflow: Workflow, run: Run, lease_id: str, digest: str, caller: Caller, listener: Listener
    ) -> api.StartRunResponse | None:
        acquire, sitting_out, allow_doubt = acquire_of(run.parameters), SittingOut(), False
        while True:
            run.ClearField("lease_request")
            run.context.CopyFrom(
                Context(
                    most_alternatives=self._shortlists.length_for(acquire),
                    longest_tie=self._shortlists.longest_tie_for(acquire),
                    allow_doubt=allow_doubt,
                    teams=caller.user.teams,
                )
            )
            projection = await workflow.project(self._deps, run, caller)
            run.context.CopyFrom(projection.context)
            run.MergeFrom(Run(result=projection.result, lease_request=projection.lease_request))
            if not projection.lease_request:
                is_first = await self._store.insert_read_only(RunRow(run, lease_id, digest))
                return api.StartRunResponse(run=run) if is_first else None
            try:
                lease = await self.granting.grant(run, digest, workflow.declaration, caller, listener, projection)
            except PlanAgain as outdated:
                allow_doubt = outdated.allow_doubt
            except MAY_DIFFER_FURTHER_ON as refusal:
                # A refusal describes the best alternative, so if that is unhealthy they all are.
                is_all_unhealthy = refusal.metadata.get("condition") == "unhealthy"
                # Only the whole list is waited for, but no other bed would be within a quota.
                if run.context.most_alternatives and (waits(acquire) or not isinstance(refusal, QuotaExceeded)):
                    self._shortlists.lengthen(acquire, run.context.most_alternatives)
                elif is_all_unhealthy and projection.depends_on_doubt and not (allow_doubt or waits(acquire)):
                    allow_doubt = True
                elif not await sitting_out.pause_after(refusal):
                    raise
            else:
                self._shortlists.count_grant(acquire, run.context)
                return await self._answer_grant(run, lease, digest, caller) if lease else None

    async def _answer_grant(self, run: Run, lease: Lease, digest: str, caller: Caller) -> api.StartRunResponse:
        job = await to_completion(self.jobs.on_own_lease(run, digest, caller)) if starts_a_job(run.parameters) else None
        return api.StartRunResponse(run=run, lease=lease, job=job)

    async def _start_job_under_booking(
        self, run: Run, lease_id: str, digest: str, caller: Caller
    ) -> api.StartRunResponse | None:
        lease = await self._deps.lease(lease_id, caller)
        if lease is None or not is_for(lease, caller.name):
            raise not_available()
        booked = await self._store.find(UUID(lease.run_id)) if lease.run_id else None
        if booked is None or (job_in(booked.run.parameters) and lease.term != TERM_BOOKING):
            raise InvalidArgument("That run has no booked bed. Name the run of a booking, or leave it out.")
        if lease.parts:
            raise InvalidArgument(
                f"A job runs on one bed, and that booking has {labels_in_words(lease)}. "
                "Book one, or use `bedkeeper exec`."
            )
        # The job first, so that a refusal stores no run. Its id is the run's, so a retry finds it.
        job = await self.jobs.on_booking(run, booked.run, lease, digest, caller)
        run.lease.CopyFrom(lease)
        return await self._store_run_of(job, run, digest, caller)

    async def _start_job_in_queue(self, run: Run, digest: str, caller: Caller) -> api.StartRunResponse | None:
        return await self._store_run_of(await self.jobs.in_queue(run, digest, caller), run, digest, caller)

    async def _store_run_of(self, job: Job, run: Run, digest: str, caller: Caller) -> api.StartRunResponse | None:
        is_first = await self._store_after("The job was started", run, digest)
        if not is_first and await self._is_refused(run):
            await self.jobs.cancel(run, caller)
        elif not is_first:
            return None
        return api.StartRunResponse(run=run, lease=run.lease if run.HasField("lease") else None, job=job)

    async def _is_refused(self, run: Run) -> bool:
        """Whether a cancel took the run's id, too late to stop the change. The caller must still get the answer."""
        return bool((stored := await self._store.find(UUID(run.run_id))) and stored.refusal)

    async def _store_after(self, what: str, run: Run, digest: str) -> bool:
        try:
            return await self._store.insert(RunRow(run, run.lease.lease_id, digest))
        except Unavailable as error:
            raise OutcomeUnknown(f"{what} but its run not stored. Repeat it with the same request id.") from error

    async def _change_lease(
        self, workflow: Workflow, run: Run, predecessor_lease_id: str, digest: str, caller: Caller
    ) -> api.StartRunResponse | None:
        # The run id is the lease service's request id, so a retry after a crash here extends only once.
        deps, booking = self._deps, run.parameters.bed_booking
        if not (lease_id := booking.extend.lease_id or booking.release.lease_id or predecessor_lease_id):
            raise InvalidArgument("Name the lease, or give a predecessor that has one.")
        if booking.HasField("extend"):
            workflow.declaration.check_term(booking.extend.duration)
            duration = booking.extend.duration if booking.extend.HasField("duration") else None
            extend = leases.ExtendLeaseRequest(
                lease_id=lease_id,
                duration=duration,
                request_id=run.run_id,
                exceed_term_reason=booking.extend.exceed_term_reason,
            )
            run.lease.CopyFrom((await deps.leases.change(deps.lease_api.ExtendLease, extend, caller)).lease)
        else:
            # A process that holds by heartbeat releases at the lease service, so this comes from somewhere else.
            release = leases.ReleaseLeaseRequest(lease_id=lease_id, request_id=run.run_id, process_may_be_running=True)
            released = await deps.leases.change(deps.lease_api.ReleaseLease, release, caller)
            run.lease.CopyFrom(released.lease)
            run.result.release.already_ended = released.already_ended
        is_first = await self._store_after("The lease was changed", run, digest)
        return api.StartRunResponse(run=run, lease=run.lease) if is_first or await self._is_refused(run) else None


def may_read(run: Run, lease: Lease | None, caller: Caller) -> bool:
    """After a transfer, the lease's new holder may read its runs too. So may a colleague, while it is shared."""
    return caller.is_admin or caller.name == run.owner or (lease is not None and is_for(lease, caller.name))
