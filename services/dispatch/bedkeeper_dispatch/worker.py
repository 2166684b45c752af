"""Claims jobs and takes each through its states, in a task of its own, so that no gateway holds up another."""

import asyncio
import contextvars
from contextlib import suppress
from dataclasses import replace
from uuid import UUID

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import HeartbeatRequest
from bedkeeper.contract.job_leases import JOB_TTL
from bedkeeper.errors import BedkeeperError, OutcomeUnknown, Unavailable
from bedkeeper_common import logs, telemetry
from bedkeeper_common.tasks import to_completion
from bedkeeper_dispatch.claimed_job import Course, NotSent, Superseded
from bedkeeper_dispatch.dependencies import Collaborators
from bedkeeper_dispatch.gateway_client import digest_only
from bedkeeper_dispatch.phases import ending, preparing, reconciling, sending
from bedkeeper_dispatch.phases import running as following
from bedkeeper_dispatch.phases import waiting as placing
from bedkeeper_dispatch.rules.lifecycle import needs_driver

_PHASES = {
    api.JOB_STATE_WAITING: placing.place,
    api.JOB_STATE_PREPARING: preparing.prepare,
    api.JOB_STATE_SENDING: sending.after_crash,
    api.JOB_STATE_RECONCILING: reconciling.reconcile,
    api.JOB_STATE_RUNNING: following.follow,
    api.JOB_STATE_ENDING: ending.end,
}
_UNSENT = (api.JOB_STATE_WAITING, api.JOB_STATE_PREPARING)
_RENEWALS_PER_TERM = 6


class Drivers:
    def __init__(self, others: Collaborators) -> None:
        self._others = others
        self._tasks: dict[UUID, asyncio.Task[None]] = {}

    async def keep_claiming(self) -> None:
        others = self._others
        try:
            while True:
                others.bells.work.clear()
                with suppress(Unavailable, OutcomeUnknown):
                    for stored in await others.store.claim(list(self._tasks), others.pace.claim_for):
                        assert stored.claim is not None
                        self._start(Course(others, stored.record, stored.claim))
                with suppress(TimeoutError):
                    async with asyncio.timeout((others.pace.claim_for / _RENEWALS_PER_TERM).total_seconds()):
                        await others.bells.work.wait()
        finally:
            await to_completion(self._stop())

    def _start(self, course: Course) -> None:
        # A context of its own, since this loop's is outside every trace.
        task = self._tasks[course.claim] = asyncio.create_task(_drive(course), context=contextvars.Context())
        task.add_done_callback(lambda _: self._tasks.pop(course.claim))

    async def _stop(self) -> None:
        tasks = dict(self._tasks)
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        with suppress(Unavailable, OutcomeUnknown):
            await self._others.store.give_up(list(tasks))


async def _drive(course: Course) -> None:
    with telemetry.span("job", course.record.traceparent):
        keepers = [asyncio.create_task(keep(course)) for keep in (_keep_own_lease, _keep_gateway_lease)]
        try:
            with suppress(Superseded):
                await _keep_stepping(course)
        except Exception as error:  # noqa: BLE001 (the boundary: the claim lapses, and the job is taken up again)
            logs.fault("job_failed", error, job_id=course.job.job_id, trace_id=course.job.trace_id)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)


async def _keep_stepping(course: Course) -> None:
    is_ahead = False
    while is_ahead or needs_driver(course.job):
        try:
            if is_ahead:
                await course.reload()
                is_ahead = False
            else:
                await _step(course)
        except BedkeeperError as error:
            # Trouble on this side of the gateway proves nothing about the job, so it only ever waits.
            logs.warning("job_held_up", job_id=course.job.job_id, reason=error.reason, trace_id=course.job.trace_id)
            is_ahead = True
            await asyncio.sleep(course.others.pace.read_every.total_seconds())


async def _step(course: Course) -> None:
    job = course.job
    await ending.match_freeze_to_doubt(course)
    await course.rest()
    if job.cancelled_by and job.state in _UNSENT:
        course.conclude(api.OUTCOME_CANCELLED, "It was withdrawn before it was sent.")
        await course.save()
    elif phase := _PHASES.get(job.state):
        try:
            await phase(course)
        except NotSent as cause:
            course.conclude(api.OUTCOME_NOT_SENT, str(cause), cause.evidence)
            await course.save()


async def _keep_own_lease(course: Course) -> None:
    others = course.others
    while course.record.placement.owns_lease:
        if course.job.lease_id and not course.job.frozen:
            with suppress(BedkeeperError), telemetry.untraced():
                await others.leases.change(
                    others.lease_api.Heartbeat, HeartbeatRequest(lease_id=course.job.lease_id), course.caller
                )
        await asyncio.sleep((JOB_TTL / _RENEWALS_PER_TERM).total_seconds())


async def _keep_gateway_lease(course: Course) -> None:
    while not course.record.gateway_lease:  # noqa: ASYNC110 (a phase sets it, and may also reload it)
        await asyncio.sleep(course.others.pace.read_every.total_seconds())
    while True:
        await asyncio.sleep(course.definition.lease.keep_every.total_seconds())
        with suppress(BedkeeperError):
            await replace(course.link, keep=digest_only).call(
                course.definition.lease.keep, course.lease_values, version=course.job.gateway_version
            )
