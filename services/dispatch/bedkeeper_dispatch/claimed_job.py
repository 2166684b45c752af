"""One job in the hands of the replica that has claimed it."""

import json
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.api.leases.v1.lease_service_pb2 import CheckPinRequest, GetLeaseRequest
from bedkeeper_common.callers import Caller
from bedkeeper_definitions.files import read_definition
from bedkeeper_definitions.model import Call, Definition
from bedkeeper_dispatch.dependencies import Collaborators
from bedkeeper_dispatch.gateway_client import Link
from bedkeeper_dispatch.rules import disturbances, rights
from bedkeeper_dispatch.rules.actors import actor_of
from bedkeeper_dispatch.rules.outcomes import Premises
from bedkeeper_dispatch.rules.replies import Reply, is_worth_retrying

TRIES = 3
_MOST_STEPS = 500
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 5, 300
_CHECK_THE_BED = "Have an admin check the bed and its gateway, then `bedkeeper job dispose {} --reason TEXT`."

definition_in = lru_cache(maxsize=256)(read_definition)


class Superseded(Exception):
    """Another replica, or an admin, has taken the job over."""


class NotSent(Exception):
    """Ends a job for which no attempt is open."""

    def __init__(self, words: str, evidence: str = "") -> None:
        super().__init__(words)
        self.evidence = evidence


class Disturbed(NotSent):
    """Others may have touched the bed since it was pinned."""


@dataclass
class Streak:
    """Reads in a row that settled nothing. It is not stored, so the time that dispatch is down never counts."""

    count: int = 0
    since: float = 0

    def add(self) -> None:
        self.count, self.since = self.count + 1, self.since if self.count else time.monotonic()

    def outlasts(self, patience: timedelta) -> bool:
        return self.count >= TRIES and time.monotonic() - self.since >= patience.total_seconds()


class Course:
    """After a failed `save`, the record is ahead of the database: `reload` it before anything else."""

    def __init__(self, others: Collaborators, record: Record, claim: UUID) -> None:
        self.others = others
        self.record = record
        self.claim = claim
        self.failures, self.stopping = Streak(), Streak()
        self.last_status = ""
        self._back_off = _FIRST_BACK_OFF
        self._rest = 0.0

    @property
    def job(self) -> api.Job:
        return self.record.job

    @property
    def caller(self) -> Caller:
        return Caller(self.record.user)

    @property
    def definition(self) -> Definition:
        return definition_in(self.record.definition)

    @property
    def link(self) -> Link:
        keep = partial(self.others.store.put_evidence, self.job.job_id)
        return Link(self.others, self.definition, self.caller, actor_of(self.job, self.definition.actor.per), keep)

    @property
    def lease_values(self) -> dict[str, Any]:
        return dict(json.loads(self.record.gateway_lease or "{}"))

    @property
    def pin_id(self) -> str:
        return f"job {self.job.job_id}" + (f", retry {self.record.round}" if self.record.round else "")

    def certified_for(self, reply: Reply) -> Premises:
        is_same = reply.version == self.job.gateway_version
        return [each for each in api.Premise.values() if is_same and each not in self.job.uncertified]

    async def missing_right(self) -> str:
        """By the owner's present rights, which the job acts with from here on."""
        if user := await self.others.authenticator.current_user(self.job.owner):
            self.record.user.CopyFrom(user)
        return rights.missing_right(self.record, user)

    async def require_rights(self) -> None:
        if missing := await self.missing_right():
            raise NotSent(missing)

    async def lease(self) -> Lease:
        request = GetLeaseRequest(lease_id=self.job.lease_id)
        return (await self.others.leases.read(self.others.lease_api.GetLease, request, self.caller)).lease

    async def disturbance(self) -> str:
        """Why others may have touched the bed at some time since it was pinned, or empty."""
        request = CheckPinRequest(pin_id=self.pin_id)
        found = await self.others.leases.read(self.others.lease_api.CheckPin, request, self.caller)
        if not found.is_known:
            return disturbances.NO_HISTORY
        return disturbances.words_for(found.disturbance) if found.HasField("disturbance") else ""

    async def require_undisturbed(self) -> None:
        if cause := await self.disturbance():
            raise Disturbed(cause)

    async def call(self, call: Call, *, only_on_this_version: bool = False, **values: Any) -> Reply:
        values |= self.lease_values
        return await self.link.call(call, values, version=self.job.gateway_version, only_there=only_on_this_version)

    async def read(self, call: Call, **values: Any) -> Reply:
        """`call`, tried again where the definition says that it is worth it."""
        for _ in range(TRIES - 1):
            reply = await self.call(call, **values)
            if reply.is_ok or not is_worth_retrying(reply, self.definition):
                return reply
            await self.pause(1)
        return await self.call(call, **values)

    def note(self, summary: str, evidence: str = "") -> None:
        steps = self.job.steps
        # A phase that is begun again says the same things again.
        if summary not in (step.summary for step in steps[-8:]):
            steps.add(summary=summary, evidence=evidence).at.GetCurrentTime()
        del steps[_MOST_STEPS // 2 : len(steps) - _MOST_STEPS // 2]

    def conclude(self, outcome: api.Outcome.ValueType, words: str, evidence: str = "") -> None:
        """The job's end, unless a doubt is open that only an admin can settle."""
        self.note(words, evidence)
        self.record.runner_lives = False
        if self.job.doubt.needs_admin:
            self.job.state, self.job.succeeded = api.JOB_STATE_STUCK, False
        else:
            self.job.ClearField("doubt")
            self.job.state, self.job.outcome, self.job.reason = api.JOB_STATE_ENDING, outcome, words

    def doubt(self, missing_fact: str, evidence: str = "", *, needs_admin: bool = False) -> None:
        job, record = self.job, self.record
        self.note(f"Unknown: {missing_fact}", evidence)
        if job.doubt.needs_admin:
            return
        if not job.HasField("doubt"):
            job.doubt.since.GetCurrentTime()
        again = (
            f"It is read again by itself, or now with `bedkeeper job resume {job.job_id}`. If that settles nothing: "
        )
        job.doubt.next_action = ("" if needs_admin else again) + _CHECK_THE_BED.format(job.job_id)
        job.doubt.missing_fact, job.doubt.needs_admin = missing_fact, needs_admin
        job.outcome, job.reason = api.OUTCOME_UNKNOWN, missing_fact
        if not record.freeze_reason:
            record.freezes += 1
            record.freeze_reason = (
                f"the outcome of job {job.job_id} is unknown; see `bedkeeper job status {job.job_id}`"
            )

    def clear_doubt(self, outcome: api.Outcome.ValueType, words: str) -> None:
        if not self.job.doubt.needs_admin:
            self.job.ClearField("doubt")
            self.job.outcome, self.job.reason, self._back_off = outcome, words, _FIRST_BACK_OFF

    async def save(self, *, unless_cancelled: bool = False, following: Record | None = None) -> bool:
        """False if it has been cancelled; the record is then as it is stored."""
        store = self.others.store
        was_cancelled = self.job.cancelled_by
        if await store.save(self.record, self.claim, unless_cancelled=unless_cancelled, following=following):
            self.others.bells.ring(self.job.job_id)
            if self.job.cancelled_by != was_cancelled:
                self.job.version -= 1  # So that the next pause ends at once.
            return True
        await self.reload()
        return False

    async def reload(self) -> None:
        self.record = await self._stored()

    async def pause(self, reads: float) -> None:
        """For the time of so many reads, or until someone cancels, resumes or takes over the job."""
        if await self.others.bells.change_of(self.job, reads * self.others.pace.read_every):
            stored = (await self._stored()).job
            self.job.version, self.job.cancelled_by = stored.version, stored.cancelled_by

    def postpone(self, reads: float) -> None:
        """The next step, but not a freeze that is due."""
        self._rest = reads

    async def rest(self) -> None:
        reads, self._rest = self._rest, 0
        if reads:
            await self.pause(reads)

    def back_off(self) -> None:
        self.postpone(self._back_off)
        self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF)

    async def _stored(self) -> Record:
        stored = await self.others.store.find(self.job.job_id)
        if stored is None or stored.claim != self.claim:
            raise Superseded
        return stored.record
