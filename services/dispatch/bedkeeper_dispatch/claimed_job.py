"""A job that this replica has claimed, with the operations that every phase needs."""

import json
import time
from dataclasses import dataclass
from datetime import UTC, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import CheckPinRequest, GetLeaseRequest
from bedkeeper_common.callers import Caller
from bedkeeper_definitions.files import parse_definition
from bedkeeper_definitions.model import Call, Definition
from bedkeeper_dispatch.dependencies import Dependencies
from bedkeeper_dispatch.gateway_client import GatewayClient
from bedkeeper_dispatch.rules import disturbances, rights
from bedkeeper_dispatch.rules.actors import actor_of
from bedkeeper_dispatch.rules.lifecycle import CHANGES, pin_id_of, requested_at
from bedkeeper_dispatch.rules.outcomes import Premises
from bedkeeper_dispatch.rules.replies import Reply, is_worth_retrying

MAX_TRIES = 3
_MAX_STEPS = 500
_FIRST_BACK_OFF, _MAX_BACK_OFF = 5, 300
_ADMIN_NEXT_ACTION = "Have an admin check the bed and its gateway, then `bedkeeper job dispose {} --reason TEXT`."


class Superseded(Exception):
    """Another replica, or an admin, has taken the job over."""


class NotSent(Exception):
    """Ends a job as `not_sent`. Raised only while no submit of it is in flight."""

    def __init__(self, reason: str, evidence: str = "") -> None:
        super().__init__(reason)
        self.evidence = evidence


@dataclass
class FailureStreak:
    """Consecutive polls that failed. Kept in memory only, so time that dispatch spends down never counts."""

    count: int = 0
    since: float = 0

    def add(self) -> None:
        self.count, self.since = self.count + 1, self.since if self.count else time.monotonic()

    def has_lasted(self, duration: timedelta) -> bool:
        return self.count >= MAX_TRIES and time.monotonic() - self.since >= duration.total_seconds()


class ClaimedJob:
    """After a failed `save`, the record is ahead of the database: `reload` it before anything else."""

    def __init__(self, deps: Dependencies, record: Record, claim: UUID) -> None:
        self.deps = deps
        self.record = record
        self.claim = claim
        self.failures, self.stopping = FailureStreak(), FailureStreak()
        self.last_status_evidence = ""
        self._back_off = _FIRST_BACK_OFF
        self._postponed_polls = 0.0

    @property
    def job(self) -> api.Job:
        return self.record.job

    @property
    def caller(self) -> Caller:
        return Caller(self.record.user)

    @property
    def definition(self) -> Definition:
        return parse_definition(self.record.definition)

    @property
    def gateway(self) -> GatewayClient:
        store_reply = partial(self.deps.store.put_evidence, self.job.job_id, self.job.owner)
        return GatewayClient(
            self.deps, self.definition, self.caller, actor_of(self.job, self.definition.actor.per), store_reply
        )

    @property
    def lease_values(self) -> dict[str, Any]:
        return dict(json.loads(self.record.gateway_lease or "{}"))

    @property
    def pin_id(self) -> str:
        return pin_id_of(self.record)

    def certified_for(self, reply: Reply) -> Premises:
        is_same = reply.version == self.job.gateway_version
        return [each for each in api.Premise.values() if is_same and each not in self.job.uncertified]

    async def missing_right(self) -> str:
        """Reloads the owner's rights, which the job uses from now on. Says which one is missing, or is empty."""
        if user := await self.deps.authenticator.current_user(self.job.owner, acted_by=self.job.acted_by):
            self.record.user.CopyFrom(user)
        return rights.missing_right(self.record, user)

    async def require_rights(self) -> None:
        if missing := await self.missing_right():
            raise NotSent(missing)

    async def lease(self) -> Lease:
        request = GetLeaseRequest(lease_id=self.job.lease_id)
        return (await self.deps.leases.read(self.deps.lease_api.GetLease, request, self.caller)).lease

    async def disturbance(self) -> str:
        """Why others may have touched the bed at some time since it was pinned, or empty."""
        request = CheckPinRequest(pin_id=self.pin_id)
        found = await self.deps.leases.read(self.deps.lease_api.CheckPin, request, self.caller)
        if not found.is_known:
            return disturbances.NO_HISTORY
        return disturbances.describe(found.disturbance) if found.HasField("disturbance") else ""

    async def lost_history(self) -> str:
        """Why the record may lack a submit that was made, such as a restore since the job was asked for. Or empty."""
        if self.job.order.kind not in (api.JOB_KIND_RUN, *CHANGES):
            return ""
        request = CheckPinRequest(pin_id=self.pin_id)
        closure = (await self.deps.leases.read(self.deps.lease_api.CheckPin, request, self.caller)).last_closure
        return closure.reason if closure.at.ToDatetime(UTC) >= requested_at(self.record) else ""

    async def require_undisturbed(self) -> None:
        if cause := await self.disturbance():
            raise NotSent(cause)

    async def call(self, call: Call, *, only_on_this_version: bool = False, **values: Any) -> Reply:
        values |= self.lease_values
        return await self.gateway.call(
            call, values, version=self.job.gateway_version, only_on_this_version=only_on_this_version
        )

    async def call_with_retries(self, call: Call, **values: Any) -> Reply:
        """For calls that are safe to repeat. The definition says which failures are worth a retry."""
        for _ in range(MAX_TRIES - 1):
            reply = await self.call(call, **values)
            if reply.is_ok or not is_worth_retrying(reply, self.definition):
                return reply
            await self.pause(1)
        return await self.call(call, **values)

    def add_step(self, summary: str, evidence: str = "") -> None:
        steps = self.job.steps
        # A phase that restarts would otherwise repeat its steps.
        if summary not in (step.summary for step in steps[-8:]):
            steps.add(summary=summary, evidence=evidence).at.GetCurrentTime()
        del steps[_MAX_STEPS // 2 : len(steps) - _MAX_STEPS // 2]

    def conclude(self, outcome: api.Outcome.ValueType, reason: str, evidence: str = "") -> None:
        """Moves the job to ENDING with this outcome, or to STUCK if an admin must settle it."""
        self.add_step(reason, evidence)
        self.record.runner_lives = False
        self.job.ClearField("waiter")
        if self.job.doubt.needs_admin:
            self.job.state, self.job.succeeded = api.JOB_STATE_STUCK, False
        else:
            self.job.ClearField("doubt")
            self.job.state, self.job.outcome, self.job.reason = api.JOB_STATE_ENDING, outcome, reason

    def mark_unknown(self, missing_fact: str, evidence: str = "", *, needs_admin: bool = False) -> None:
        job, record = self.job, self.record
        self.add_step(f"Unknown: {missing_fact}", evidence)
        if job.doubt.needs_admin:
            return
        if not job.HasField("doubt"):
            job.doubt.since.GetCurrentTime()
        again = (
            f"It is read again by itself, or now with `bedkeeper job resume {job.job_id}`. If that settles nothing: "
        )
        job.doubt.next_action = ("" if needs_admin else again) + _ADMIN_NEXT_ACTION.format(job.job_id)
        job.doubt.missing_fact, job.doubt.needs_admin = missing_fact, needs_admin
        job.outcome, job.reason = api.OUTCOME_UNKNOWN, missing_fact
        if not record.freeze_reason:
            record.freezes += 1
            record.freeze_reason = (
                f"the outcome of job {job.job_id} is unknown; see `bedkeeper job status {job.job_id}`"
            )

    def clear_unknown(self, outcome: api.Outcome.ValueType, reason: str) -> None:
        if not self.job.doubt.needs_admin:
            self.job.ClearField("doubt")
            self.job.outcome, self.job.reason, self._back_off = outcome, reason, _FIRST_BACK_OFF

    async def save(self, *, unless_cancelled: bool = False, next_job: Record | None = None) -> bool:
        """False if `unless_cancelled` stopped the write. The record has then been reloaded."""
        store = self.deps.store
        was_cancelled = self.job.cancelled_by
        if await store.save(self.record, self.claim, unless_cancelled=unless_cancelled, next_job=next_job):
            self.deps.wakeups.notify(self.job.job_id)
            if self.job.cancelled_by != was_cancelled:
                self.job.version -= 1  # So that the next pause ends at once.
            return True
        await self.reload()
        return False

    async def reload(self) -> None:
        self.record = await self._load()

    async def pause(self, polls: float) -> None:
        """Sleeps for this many poll intervals, or until someone cancels, resumes or takes over the job."""
        if await self.deps.wakeups.wait_for_change(self.job, polls * self.deps.timing.poll_interval):
            stored = (await self._load()).job
            self.job.version, self.job.cancelled_by = stored.version, stored.cancelled_by

    def postpone(self, polls: float) -> None:
        """Delays the next phase by this many poll intervals. A freeze that is due is not delayed."""
        self._postponed_polls = polls

    async def wait_if_postponed(self) -> None:
        polls, self._postponed_polls = self._postponed_polls, 0
        if polls:
            await self.pause(polls)

    def back_off(self) -> None:
        self.postpone(self._back_off)
        self._back_off = min(2 * self._back_off, _MAX_BACK_OFF)

    async def _load(self) -> Record:
        stored = await self.deps.store.find(self.job.job_id)
        if stored is None or stored.claim != self.claim:
            raise Superseded
        return stored.record
