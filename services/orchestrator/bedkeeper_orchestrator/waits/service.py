"""Starts, reads and cancels detached waits, and shares them out among the replicas."""

import asyncio
import contextvars
from contextlib import suppress
from datetime import timedelta
from uuid import UUID, uuid4

from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_WAITING, DetachedWait
from bedkeeper.errors import BedkeeperError, InvalidArgument, LeaseStateConflict, NotFound, OutcomeUnknown, Unavailable
from bedkeeper_common import logs, telemetry
from bedkeeper_common.arguments import checked_id
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, not_available
from bedkeeper_common.refusal_log import RefusalLog
from bedkeeper_common.request_ids import reused
from bedkeeper_common.tasks import cancel_and_wait, sleep_unless, to_completion
from bedkeeper_orchestrator.run_ids import run_id_for
from bedkeeper_orchestrator.runs import Runs
from bedkeeper_orchestrator.waits.asked_before import AskedBefore, subject_of
from bedkeeper_orchestrator.waits.following import Attempt, Follower, record_grant
from bedkeeper_orchestrator.waits.store import WaitRow, WaitStore
from bedkeeper_orchestrator.workflows import waits

# How long a dead replica's waits are left before another replica claims them.
_CLAIM_TTL = timedelta(seconds=5)
_RENEW_EVERY = timedelta(seconds=1)


class Waits:
    def __init__(
        self,
        runs: Runs,
        store: WaitStore,
        asked_before: AskedBefore,
        authenticator: Authenticator,
        refusal_log: RefusalLog,
    ) -> None:
        self.store = store
        self._asked_before = asked_before
        self._runs = runs
        self._follower = Follower(runs, store, authenticator, refusal_log)
        self._tasks: dict[UUID, asyncio.Task[None]] = {}
        # The claims that must be kept. The other tasks finish a cancellation, which needs none.
        self._waiting: set[UUID] = set()

    async def start(self, acquire: Acquire, request_id: str, caller: Caller, *, only_once: bool) -> DetachedWait:
        if not waits(acquire):
            raise InvalidArgument("Say how long the hub is to wait for a bed, as in --wait 8h.")
        if acquire.tenure.term == TERM_HEARTBEAT:
            raise InvalidArgument("Nobody would send the heartbeats of a detached wait's lease. Ask for a booking.")
        request_id = request_id or str(uuid4())
        wait_id = run_id_for(caller, request_id)
        asked = DetachedWait(wait_id=str(wait_id), owner=caller.name, acted_by=caller.user.acted_by, acquire=acquire)
        if (row := await self.store.find(wait_id)) is None:
            if only_once and (refusal := await self._asked_before.refusal(asked, caller)):
                raise refusal
            row = await self._join_queue(asked, request_id, caller, subject_of(acquire) if only_once else None)
        if row is None:
            await to_completion(self._runs.cancel(wait_id, caller))
            raise await self._asked_before.refusal(asked, caller) or LeaseStateConflict(
                "You asked for the same at the same moment, and that request counts."
            )
        if row.wait.acquire != acquire:
            raise reused()
        if only_once and row.wait.state == WAIT_STATE_WAITING:
            return await self._unless_behind_own_booking(row.wait, caller)
        return row.wait

    async def read(self, wait_id: str, caller: Caller) -> DetachedWait:
        row = await self.store.find(checked_id(wait_id, "wait id"))
        if row is None and caller.is_admin:
            raise NotFound("There is no wait with this id. `bedkeeper wait list` shows them.")
        if row is None or not (caller.is_admin or row.wait.owner == caller.name):
            raise not_available()
        return row.wait

    async def cancel(self, wait_id: UUID, caller: Caller) -> None:
        """Does nothing if there is no such wait. If it is cut short, the replica that next claims the wait finishes."""
        row = await self.store.mark_cancelled(wait_id, caller.name)
        if row and row.wait.state == WAIT_STATE_WAITING:
            await self._follower.end_cancelled(row)

    async def follow_forever(self) -> None:
        try:
            while True:
                with suppress(Unavailable, OutcomeUnknown):
                    await self._renew_claims()
                    for row in await self.store.claim_lapsed(_CLAIM_TTL):
                        self._follow(row, None)
                await asyncio.sleep(_RENEW_EVERY.total_seconds())
        finally:
            await to_completion(self._stop())

    async def _unless_behind_own_booking(self, wait: DetachedWait, caller: Caller) -> DetachedWait:
        """A request made at the same moment may have got the bed. Its release would then hand the bed straight back."""
        try:
            if (refusal := await self._asked_before.booking(wait, caller)) is None:
                return wait
            await self.cancel(UUID(wait.wait_id), caller)
            wait = await self.read(wait.wait_id, caller)
        except Unavailable as error:
            raise OutcomeUnknown("The wait is stored, but not checked. Repeat it with the same request id.") from error
        if wait.cancelled_by:
            raise refusal
        return wait

    async def _join_queue(
        self, wait: DetachedWait, request_id: str, caller: Caller, subject: str | None
    ) -> WaitRow | None:
        """The wait is stored only once it has its place or its bed, so a refusal leaves nothing behind.

        None if another wait for the subject was stored first.
        """
        wait_id, attempt, is_followed = UUID(wait.wait_id), Attempt(self._runs, wait.acquire, request_id, caller), False
        try:
            # Another try of this request may be in the queue already, and this one would then hear nothing.
            while not attempt.has_news.is_set():
                await sleep_unless(attempt.has_news, _RENEW_EVERY)
                if not attempt.has_news.is_set() and (earlier := await self.store.find(wait_id)):
                    return earlier
            wait.state = WAIT_STATE_WAITING
            if attempt.waiter:
                wait.MergeFrom(DetachedWait(waiter=attempt.waiter, deadline=attempt.waiter.deadline))
            else:
                record_grant(wait, attempt.task.result())
            try:
                row = await self.store.insert(wait, request_id, _CLAIM_TTL, subject)
                if row and wait.state == WAIT_STATE_WAITING:
                    self._follow(row, attempt)
                    is_followed = True
                return row or await self.store.find(wait_id)
            except Unavailable as error:
                raise OutcomeUnknown("The wait could not be stored. Repeat it with the same request id.") from error
        finally:
            if not is_followed:
                await to_completion(attempt.stop())

    def _follow(self, row: WaitRow, attempt: Attempt | None) -> None:
        async def follow() -> None:
            try:
                with telemetry.untraced():
                    if row.wait.cancelled_by:
                        await self._follower.end_cancelled(row)
                    else:
                        await self._follower.follow(row, attempt)
            except BedkeeperError as error:
                logs.warning("wait_held_up", wait_id=row.wait.wait_id, reason=error.reason)
            except Exception as error:  # noqa: BLE001 (the boundary: the claim lapses, and the wait is taken up again)
                logs.fault("wait_failed", error, wait_id=row.wait.wait_id)

        def forget(_: object) -> None:
            del self._tasks[row.claim]
            self._waiting.discard(row.claim)
            if attempt:  # The task may have been cancelled before it began.
                attempt.task.cancel()

        task = self._tasks[row.claim] = asyncio.create_task(follow(), context=contextvars.Context())
        task.add_done_callback(forget)
        if not row.wait.cancelled_by:
            self._waiting.add(row.claim)

    async def _renew_claims(self) -> None:
        if tasks := {claim: self._tasks[claim] for claim in self._waiting}:
            for claim in tasks.keys() - await self.store.renew_claims(list(tasks), _CLAIM_TTL):
                tasks[claim].cancel()

    async def _stop(self) -> None:
        if tasks := dict(self._tasks):
            await cancel_and_wait(*tasks.values())
            with suppress(Unavailable, OutcomeUnknown):
                await self.store.renew_claims(list(tasks), timedelta())
