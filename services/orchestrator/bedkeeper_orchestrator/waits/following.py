"""Follows one wait to its end, in its owner's name and with the rights that they have now."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import UTC, timedelta
from uuid import UUID

from bedkeeper.api.errors.v1.errors_pb2 import Reason
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, FEATURE_MAINTENANCE, User
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, Waiter
from bedkeeper.api.orchestrator.v1 import wait_pb2 as api
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import StartRunRequest, StartRunResponse
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedBooking, Parameters
from bedkeeper.api.orchestrator.v1.wait_pb2 import DetachedWait
from bedkeeper.contract.limits import WAIT_OVERDUE_AFTER
from bedkeeper.errors import (
    BedkeeperError,
    LeaseUnavailable,
    NotAvailableToYou,
    OutcomeUnknown,
    Refused,
    RequestIdReused,
    Unavailable,
)
from bedkeeper_common import logs
from bedkeeper_common.auth import POLL_PERIOD, Authenticator
from bedkeeper_common.call_subjects import subjects_of_error
from bedkeeper_common.callers import Caller
from bedkeeper_common.refusal_log import RefusalLog
from bedkeeper_common.tasks import cancel_and_wait
from bedkeeper_orchestrator.granting import Listener
from bedkeeper_orchestrator.runs import Runs
from bedkeeper_orchestrator.waits.store import WaitRow, WaitStore

_RETRY_AFTER = timedelta(milliseconds=500)


class Attempt:
    """One try of a booking's run. Each try has the same request, so it keeps the place and gets at most one lease."""

    def __init__(self, runs: Runs, acquire: Acquire, request_id: str, caller: Caller) -> None:
        request = StartRunRequest(parameters=Parameters(bed_booking=BedBooking(acquire=acquire)), request_id=request_id)
        self.caller = caller
        self.waiter: Waiter | None = None
        # Set once it is in the queue or has ended.
        self.has_news = asyncio.Event()
        self.task = asyncio.create_task(runs.start(request, caller, Listener(self._on_position, is_detached=True)))
        self.task.add_done_callback(lambda _: self.has_news.set())

    async def stop(self) -> None:
        await cancel_and_wait(self.task)

    def _on_position(self, waiter: Waiter) -> None:
        self.waiter = waiter
        self.has_news.set()


def record_grant(wait: api.DetachedWait, answer: StartRunResponse) -> None:
    wait.state, wait.bed, wait.lease_id = api.WAIT_STATE_GRANTED, answer.run.lease.label, answer.run.lease.lease_id
    wait.other_beds[:] = [part.label for part in answer.run.lease.parts[1:]]


def _record_refusal(wait: api.DetachedWait, refusal: Refused) -> None:
    wait.state = api.WAIT_STATE_TIMED_OUT if "waited" in refusal.metadata else api.WAIT_STATE_REFUSED
    wait.reason, wait.message = Reason.Value(f"REASON_{refusal.reason}"), refusal.message


class Follower:
    def __init__(self, runs: Runs, store: WaitStore, authenticator: Authenticator, refusal_log: RefusalLog) -> None:
        self._runs = runs
        self._store = store
        self._authenticator = authenticator
        self._refusal_log = refusal_log

    async def follow(self, row: WaitRow, attempt: Attempt | None) -> None:
        """`attempt` is a try that is under way already."""
        left = row.wait.deadline.ToDatetime(UTC) + WAIT_OVERDUE_AFTER - row.now
        overdue_at = time.monotonic() + left.total_seconds()
        while True:
            try:
                if row.wait.state == api.WAIT_STATE_WAITING:
                    await self._wait_for_outcome(row, attempt, overdue_at)
                    row.wait.ClearField("waiter")
                return await self._store.save(row)
            except BedkeeperError as error:
                # A failure inside the hub says nothing about the wait.
                logs.warning("wait_held_up", wait_id=row.wait.wait_id, reason=error.reason)
                attempt = None
                await asyncio.sleep(_RETRY_AFTER.total_seconds())

    async def end_cancelled(self, row: WaitRow) -> None:
        """For a wait that has been marked as cancelled. Any replica may do it, any number of times."""
        await self._give_back(row)
        refusal = LeaseUnavailable(f"The wait was cancelled by {row.wait.cancelled_by}.")
        _record_refusal(row.wait, refusal)
        row.wait.state = api.WAIT_STATE_CANCELLED
        for name in ("waiter", "bed", "other_beds", "lease_id"):
            row.wait.ClearField(name)
        await self._store.save(row)

    async def _wait_for_outcome(self, row: WaitRow, attempt: Attempt | None, overdue_at: float) -> None:
        try:
            while attempt is None or not attempt.task.done():
                owner = await self._owner_of(row)
                if refusal := await self._reason_to_give_up(row, owner, overdue_at):
                    if attempt:
                        await attempt.stop()
                    await self._give_back(row, refusal)
                    return self._refuse(row.wait, refusal)
                # The lease service checks a priority or an override as a waiter joins, so it has to join again.
                if attempt and not owner.has_all_rights_of(attempt.caller):
                    await attempt.stop()
                    attempt = None
                attempt = attempt or Attempt(self._runs, row.wait.acquire, row.request_id, owner)
                await asyncio.wait([attempt.task], timeout=POLL_PERIOD.total_seconds())
                if attempt.waiter and attempt.waiter != row.wait.waiter and not attempt.task.done():
                    row.wait.waiter.CopyFrom(attempt.waiter)
                    with suppress(Unavailable, OutcomeUnknown):
                        await self._store.save(row)
        finally:
            if attempt:
                await attempt.stop()
        try:
            answer = attempt.task.result()
            # A right may have been lost since it was last read.
            if refusal := await self._reason_to_give_up(row, await self._owner_of(row), math.inf):
                raise refusal
            return record_grant(row.wait, answer)
        except Refused as refused:
            # One that is refused as it joins again is still in the queue. An id that was reused names another's run.
            if "waited" not in refused.metadata and not isinstance(refused, RequestIdReused):
                await self._give_back(row, refused)
            return self._refuse(row.wait, refused)

    def _refuse(self, wait: DetachedWait, refusal: Refused) -> None:
        """No call is open, so nothing else would list it among its owner's refusals."""
        owner = User(name=wait.owner, acted_by=wait.acted_by)
        self._refusal_log.add(owner, "OrchestratorService/StartWait", refusal, subjects_of_error(refusal), "")
        _record_refusal(wait, refusal)

    async def _owner_of(self, row: WaitRow) -> Caller:
        """A user with no valid token has no rights."""
        name, acted_by = row.wait.owner, row.wait.acted_by
        return Caller(await self._authenticator.current_user(name, acted_by=acted_by) or User(name=name))

    async def _reason_to_give_up(self, row: WaitRow, owner: Caller, overdue_at: float) -> Refused | None:
        if row.wait.acted_by and not owner.has(FEATURE_BEDS):
            return NotAvailableToYou(f"{row.wait.acted_by} may no longer book for {owner.name}, so it got no bed.")
        if not owner.has(FEATURE_BEDS):
            return NotAvailableToYou(
                f"{owner.name} no longer has a valid token and the beds feature, so it got no bed."
            )
        if row.wait.acquire.tenure.purpose == PURPOSE_MAINTENANCE and not owner.has(FEATURE_MAINTENANCE):
            return NotAvailableToYou(f"{owner.name} no longer has the maintenance feature, so it got no bed.")
        # So late, the lease service would take the request for a new one, with a new deadline.
        if time.monotonic() > overdue_at and not await self._runs.has_answer(UUID(row.wait.wait_id), owner):
            waited = row.wait.acquire.wait.timeout.ToJsonString()
            return LeaseUnavailable("The wait ran out while the hub was down. Ask again.", waited=waited)
        return None

    async def _give_back(self, row: WaitRow, refusal: Refused | None = None) -> None:
        """If the wait's end is not saved after this, the next try gets the same refusal from the run."""
        await self._runs.cancel(UUID(row.wait.wait_id), Caller(User(name=row.wait.owner)), because=refusal)
