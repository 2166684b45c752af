"""What callers can do to jobs."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from bedkeeper.api.dispatch.v1 import dispatch_service_pb2 as rpc
from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import CheckFenceRequest, GetLeaseRequest
from bedkeeper.contract.job_retries import NEVER_RAN, require_retryable
from bedkeeper.contract.shares import is_for
from bedkeeper.errors import InvalidArgument, JobConflict, LimitExceeded, NotFound
from bedkeeper_common import request_ids, telemetry
from bedkeeper_common.arguments import checked_duration, checked_id, checked_text, required_reason
from bedkeeper_common.callers import Caller, not_available
from bedkeeper_common.database import Connection
from bedkeeper_common.request_ids import RequestKey
from bedkeeper_dispatch import store
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.phases.waiting import join_queue
from bedkeeper_dispatch.rules import lifecycle, rights
from bedkeeper_dispatch.rules.short_ids import ids_meant_by
from bedkeeper_dispatch.store import JobRow

_MAX_TIME_LIMIT = timedelta(days=7)
_MAX_ARGUMENTS, _MAX_ARGUMENT_LENGTH = 256, 4096
_MAX_FILE_NAME = 255
_MOST_NAMED = 10

_Answer = TypeVar("_Answer", rpc.RetryJobResponse, rpc.DisposeJobResponse)


class Jobs:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._store = deps.store

    async def check(self, order: api.Order, caller: Caller) -> None:
        if order.kind == api.JOB_KIND_CONFORMANCE and not caller.is_admin:
            raise not_available()
        if order.HasField("time_limit") and checked_duration(order.time_limit, "time limit") > _MAX_TIME_LIMIT:
            raise LimitExceeded(f"A job's time limit is at most {_MAX_TIME_LIMIT.days} days.")
        if (
            max(len(order.arguments), len(order.parameters), len(order.left_out), len(order.skipped_devices))
            > _MAX_ARGUMENTS
        ):
            raise LimitExceeded(f"A job takes at most {_MAX_ARGUMENTS} arguments and {_MAX_ARGUMENTS} parameters.")
        named = (*order.parameters, *order.parameters.values(), *order.left_out, *order.left_out.values())
        for word in (*order.arguments, *named, *order.skipped_devices, order.change, order.build):
            checked_text(word, "argument or parameter", _MAX_ARGUMENT_LENGTH)
        if order.HasField("keep_on_failure"):
            checked_duration(order.keep_on_failure, "time to keep the bed")
        if order.skipped_devices and order.kind != api.JOB_KIND_OBSERVE:
            raise InvalidArgument("Only an observation skips devices.")
        await self._check_change(order, caller)
        if order.kind != api.JOB_KIND_RUN and order.bundle_digest:
            raise InvalidArgument("Only a run takes a bundle.")
        if order.kind == api.JOB_KIND_RUN and not await self._store.has_uploaded(caller.name, order.bundle_digest):
            raise NotFound("You have stored no bundle with this digest. Call PutBundle first.")

    async def _check_change(self, order: api.Order, caller: Caller) -> None:
        if order.kind == api.JOB_KIND_UPGRADE and not order.build:
            raise InvalidArgument("Name the build to install.")
        if order.kind == api.JOB_KIND_CHANGE and (order.build or not order.change):
            raise InvalidArgument("A change names its class, and no build.")
        if not order.HasField("image"):
            return
        if order.kind not in (api.JOB_KIND_RUN, *lifecycle.CHANGES):
            raise InvalidArgument("Only a run, an upgrade or a change takes an image.")
        checked_text(order.image.name, "image's name", _MAX_FILE_NAME)
        size = await asyncio.to_thread(self._store.images.renew, caller.name, order.image.digest)
        if not size or size != order.image.size:
            raise NotFound("You have stored no image with this digest and size. Call PutImagePart first.")

    async def create(self, request: rpc.CreateJobRequest, caller: Caller) -> api.Job:
        job_id = checked_id(request.run_id, "run id")
        if (stored := await self._store.find(job_id)) is None:
            key = request_ids.request_key(caller, f"job {job_id}", request)._replace(digest=request.request_digest)
            attempt = self._create(request, key, caller)
            await request_ids.keeping_refusal(self._store.database, key, rpc.CreateJobResponse, attempt)
            stored = await self._store.find(job_id)
            self._deps.wakeups.claimable.set()
        if stored is None or stored.request_digest != request.request_digest:
            raise request_ids.reused()
        return stored.record.job

    async def _create(self, request: rpc.CreateJobRequest, key: RequestKey, caller: Caller) -> rpc.CreateJobResponse:
        order = request.order
        await self.check(order, caller)
        if not request.placement.owns_lease:
            lifecycle.time_limit(
                order, await self._require_live_lease(request.lease_id, caller), await self._store.now()
            )

        record = _new(request, caller)
        if not request.lease_id:
            await join_queue(self._deps, record)

        async def insert(connection: Connection) -> rpc.CreateJobResponse:
            bundle = None if order.rerun else order.bundle_digest or None
            if record.job.lease_id:
                _require_no_conflict(await store.conflicting_job(connection, record.job.lease_id, bundle, 0))
            await store.insert(connection, record, request.request_digest)
            return rpc.CreateJobResponse()

        return await request_ids.once(self._store.database, key, rpc.CreateJobResponse, insert)

    async def read(self, job_id: str, caller: Caller) -> Record:
        """Jobs that the caller may not read never make a short id ambiguous, which would give them away."""
        meant = await self._store.find_between(*ids_meant_by(job_id))
        records = [stored.record for stored in meant if await self._may_read(stored.record.job, caller)]
        if len(records) > 1:
            named = ", ".join(record.job.job_id for record in records[:_MOST_NAMED])
            raise InvalidArgument(
                f"{len(records)} jobs have an id that starts with {job_id.strip()}: {named}. Give more of it."
            )
        if records:
            return records[0]
        if caller.is_admin:
            raise NotFound("There is no job with this id. `bedkeeper job list` shows them.")
        raise not_available()

    async def _may_read(self, job: api.Job, caller: Caller) -> bool:
        return _is_own(job, caller) or rights.is_shared_job(job, await self.lease_for(job.lease_id, caller))

    async def lease_for(self, lease_id: str, caller: Caller) -> Lease | None:
        """None unless the caller holds it or has a share."""
        with suppress(NotFound):
            if lease_id and is_for(lease := await self._lease(lease_id, caller), caller.name):
                return lease
        return None

    async def resume_or_cancel(self, job_id: str, caller: Caller, *, cancels: bool) -> api.Job:
        job = (await self.read(job_id, caller)).job
        if not (_is_own(job, caller) or (await self._lease(job.lease_id, caller)).holder == caller.name):
            raise not_available()
        await self._store.wake(job.job_id, caller.name if cancels else "")
        self._deps.wakeups.notify(job.job_id)
        job = (await self.read(job.job_id, caller)).job
        return await self.resume_or_cancel(job.next_job_id, caller, cancels=cancels) if job.next_job_id else job

    async def retry(self, request: rpc.RetryJobRequest, caller: Caller) -> rpc.RetryJobResponse:
        key, attempt = request_ids.request_key(caller, request.request_id, request), self._retry(request, caller)
        return await request_ids.keeping_refusal(self._store.database, key, rpc.RetryJobResponse, attempt)

    async def _retry(self, request: rpc.RetryJobRequest, caller: Caller) -> rpc.RetryJobResponse:
        seen = await self.read(request.job_id, caller)
        if seen.job.owner != caller.name:
            raise not_available()
        if not seen.placement.owns_lease and seen.job.state == api.JOB_STATE_ENDED and seen.job.outcome in NEVER_RAN:
            await self._require_live_lease(seen.job.lease_id, caller)
        owner = await self._deps.authenticator.current_user(caller.name, acted_by=caller.user.acted_by)

        async def reopen(connection: Connection, stored: JobRow) -> None:
            record, job = stored.record, stored.record.job
            if not rights.may_retry(record, owner):
                raise not_available()
            require_retryable(job)
            if job.order.kind in lifecycle.CHANGES and job.order.HasField("image"):
                await self._require_image(job)
            if not record.placement.owns_lease:
                _require_no_conflict(
                    await store.conflicting_job(
                        connection, job.lease_id, job.order.bundle_digest or None, stored.serial
                    )
                )
            lifecycle.reopen(record, stored.now)
            job.acted_by = caller.user.acted_by
            job.steps.add(summary=f"{caller.name} asked for retry {record.round}.").at.FromDatetime(stored.now)

        return await self._change(seen.job.job_id, request, caller, rpc.RetryJobResponse, reopen)

    async def _require_image(self, job: api.Job) -> None:
        if not await asyncio.to_thread(self._store.images.renew, job.owner, job.order.image.digest):
            raise JobConflict(
                "The hub no longer has this job's image, so nothing was leased. Give the command again, with --image.",
                job_id=job.job_id,
            )

    async def dispose(self, request: rpc.DisposeJobRequest, caller: Caller) -> rpc.DisposeJobResponse:
        reason = required_reason(request.reason)
        seen = await self.read(request.job_id, caller)

        async def settle(_: Connection, stored: JobRow) -> None:
            job = stored.record.job
            lifecycle.require_disposable(stored.record, force=request.force)
            job.disposal.actor, job.disposal.reason, job.disposal.forced = caller.name, reason, request.force
            job.disposal.at.FromDatetime(stored.now)
            job.steps.add(at=job.disposal.at, summary=f"{caller.name} disposed of it: {reason}")
            for case in job.cases:  # Or they would go on asking for a disposal.
                case.next_action = case.next_action.removesuffix(job.doubt.next_action).strip()
            job.ClearField("doubt")
            job.state, job.outcome, job.succeeded = api.JOB_STATE_ENDING, api.OUTCOME_UNKNOWN, False

        return await self._change(seen.job.job_id, request, caller, rpc.DisposeJobResponse, settle)

    async def _change(
        self,
        job_id: str,
        request: rpc.RetryJobRequest | rpc.DisposeJobRequest,
        caller: Caller,
        answer: type[_Answer],
        change: Callable[[Connection, JobRow], Awaitable[None]],
    ) -> _Answer:
        async def commit(connection: Connection) -> _Answer:
            stored = await store.find(connection, job_id, lock=True)
            assert stored is not None
            await change(connection, stored)
            await store.replace(connection, stored.record)
            return answer(job=stored.record.job)

        key = request_ids.request_key(caller, request.request_id, request)
        changed = await request_ids.once(self._store.database, key, answer, commit)
        self._deps.wakeups.notify(changed.job.job_id)
        self._deps.wakeups.claimable.set()
        return changed

    async def _lease(self, lease_id: str, caller: Caller) -> Lease:
        request = GetLeaseRequest(lease_id=lease_id)
        return (await self._deps.leases.read(self._deps.lease_api.GetLease, request, caller)).lease

    async def _require_live_lease(self, lease_id: str, caller: Caller) -> Lease:
        leases, calls = self._deps.leases, self._deps.lease_api
        lease = await self._lease(lease_id, caller)
        if not is_for(lease, caller.name):
            raise not_available()
        await leases.read(calls.CheckFence, CheckFenceRequest(lease_id=lease_id), caller)
        return lease


def _is_own(job: api.Job, caller: Caller) -> bool:
    return caller.is_admin or job.owner == caller.name


def _new(request: rpc.CreateJobRequest, caller: Caller) -> Record:
    job = api.Job(
        job_id=request.run_id,
        order=request.order,
        owner=caller.name,
        acted_by=caller.user.acted_by,
        run_id=request.run_id,
        lease_id=request.lease_id,
        bed=request.placement.booking.bed,
        trace_id=telemetry.current_trace_id(),
        state=api.JOB_STATE_PREPARING,
    )
    return Record(job=job, user=caller.user, placement=request.placement, traceparent=telemetry.current_traceparent())


def _require_no_conflict(earlier: JobRow | None) -> None:
    if earlier is None:
        return
    job = earlier.record.job
    if job.state != api.JOB_STATE_ENDED:
        raise JobConflict(f"Job {job.job_id} is still open under this lease. Wait for its end.", job_id=job.job_id)
    raise JobConflict(
        f"Job {job.job_id} had these same bytes under this lease. To run them again, add --rerun.", job_id=job.job_id
    )
