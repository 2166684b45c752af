"""Claims jobs and takes each through its states, in a task of its own, so that no gateway holds up another."""

import asyncio
import contextvars
import time
from contextlib import suppress
from dataclasses import replace
from uuid import UUID

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import HeartbeatRequest
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.job_leases import JOB_TTL
from bedkeeper.errors import BedkeeperError, OutcomeUnknown, Unavailable
from bedkeeper_common import logs, telemetry
from bedkeeper_common.tasks import cancel_and_wait, sleep_unless, to_completion
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent, Superseded
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.gateway_client import digest_only
from bedkeeper_dispatch.phases import after_restore, ending, preparing, reconciling, running, sending, waiting
from bedkeeper_dispatch.rules.lifecycle import needs_worker

_PHASES = {
    api.JOB_STATE_WAITING: waiting.acquire_lease,
    api.JOB_STATE_PREPARING: preparing.prepare,
    api.JOB_STATE_SENDING: sending.after_crash,
    api.JOB_STATE_RECONCILING: reconciling.reconcile,
    api.JOB_STATE_RUNNING: running.poll,
    api.JOB_STATE_ENDING: ending.end,
}
_UNSENT = (api.JOB_STATE_WAITING, api.JOB_STATE_PREPARING)
_RENEWALS_PER_TTL = 6


class Worker:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._tasks: dict[UUID, asyncio.Task[None]] = {}

    async def run(self) -> None:
        deps = self._deps
        try:
            while True:
                deps.wakeups.claimable.clear()
                with suppress(Unavailable, OutcomeUnknown):
                    for stored in await deps.store.claim(list(self._tasks), deps.timing.claim_ttl):
                        assert stored.claim is not None
                        self._start(ClaimedJob(deps, stored.record, stored.claim))
                await sleep_unless(deps.wakeups.claimable, deps.timing.claim_ttl / _RENEWALS_PER_TTL)
        finally:
            await to_completion(self._stop())

    def _start(self, claimed: ClaimedJob) -> None:
        # A fresh context, because tracing is switched off in this loop's context.
        task = self._tasks[claimed.claim] = asyncio.create_task(_process(claimed), context=contextvars.Context())
        task.add_done_callback(lambda _: self._tasks.pop(claimed.claim))

    async def _stop(self) -> None:
        tasks = dict(self._tasks)
        await cancel_and_wait(*tasks.values())
        with suppress(Unavailable, OutcomeUnknown):
            await self._deps.store.release_claims(list(tasks))


async def _process(claimed: ClaimedJob) -> None:
    with telemetry.span("job", claimed.record.traceparent):
        renewals = [asyncio.create_task(renew(claimed)) for renew in (_renew_own_lease, _renew_gateway_lease)]
        try:
            with suppress(Superseded):
                await _run_phases(claimed)
        except Exception as error:  # noqa: BLE001 (the boundary: the claim lapses, and the job is taken up again)
            logs.fault("job_failed", error, job_id=claimed.job.job_id, trace_id=claimed.job.trace_id)
        finally:
            _describe(claimed.job)
            await cancel_and_wait(*renewals)


def _describe(job: api.Job) -> None:
    outcome = word_for(api.Outcome, job.outcome) if job.outcome else ""
    telemetry.describe(
        user=job.owner, acted_by=job.acted_by, job_id=job.job_id, bed=job.bed, lease_id=job.lease_id, outcome=outcome
    )


async def _run_phases(claimed: ClaimedJob) -> None:
    must_reload = False
    while must_reload or needs_worker(claimed.job):
        try:
            if must_reload:
                await claimed.reload()
                must_reload = False
            else:
                await _run_phase(claimed)
        except BedkeeperError as error:
            # A failure inside the hub proves nothing about the job, so wait and try again.
            logs.warning("job_held_up", job_id=claimed.job.job_id, reason=error.reason, trace_id=claimed.job.trace_id)
            must_reload = True
            await asyncio.sleep(claimed.deps.timing.poll_interval.total_seconds())


async def _run_phase(claimed: ClaimedJob) -> None:
    job = claimed.job
    await ending.match_freeze_to_doubt(claimed)
    with telemetry.untraced():
        await claimed.wait_if_postponed()
    if job.state in _UNSENT and (loss := await claimed.lost_history()):
        await after_restore.make_unknown(claimed, loss)
    elif job.cancelled_by and job.state in _UNSENT:
        claimed.conclude(api.OUTCOME_CANCELLED, "It was withdrawn before it was sent.")
        await claimed.save()
    elif phase := _PHASES.get(job.state):
        try:
            await phase(claimed)
        except NotSent as cause:
            if loss := await claimed.lost_history():  # A failover may have come during the phase.
                await after_restore.make_unknown(claimed, loss)
            else:
                claimed.conclude(api.OUTCOME_NOT_SENT, str(cause), cause.evidence)
                await claimed.save()


async def _renew_own_lease(claimed: ClaimedJob) -> None:
    deps = claimed.deps
    while claimed.record.placement.owns_lease:
        if not (lease_id := claimed.job.lease_id):
            await asyncio.sleep(deps.timing.poll_interval.total_seconds())
            continue
        if not claimed.job.frozen:
            # With a renewer, the lease outlasts a planned restart. The number must rise from one worker to the next.
            beat = HeartbeatRequest(lease_id=lease_id, renewer=lease_id, number=time.time_ns())
            with suppress(BedkeeperError), telemetry.untraced():
                await deps.leases.change(deps.lease_api.Heartbeat, beat, claimed.caller)
        await asyncio.sleep((JOB_TTL / _RENEWALS_PER_TTL).total_seconds())


async def _renew_gateway_lease(claimed: ClaimedJob) -> None:
    while not claimed.record.gateway_lease:  # noqa: ASYNC110 (a phase sets it, and may also reload it)
        await asyncio.sleep(claimed.deps.timing.poll_interval.total_seconds())
    while True:
        await asyncio.sleep(claimed.definition.lease.keep_every.total_seconds())
        with suppress(BedkeeperError), telemetry.untraced():
            await replace(claimed.gateway, store_reply=digest_only).call(
                claimed.definition.lease.keep, claimed.lease_values, version=claimed.job.gateway_version
            )
