"""Learns from the hub which units need work, claims them, and checks idle ones on a schedule."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from uuid import uuid4

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, Assignment
from bedkeeper.api.leases.v1.fitness_pb2 import Claim, UnitWork
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ClaimDevicesRequest, ListFitnessWorkRequest
from bedkeeper.contract.keys import fold
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import BedkeeperError, Unavailable
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.fitness.claim_work import ClaimWork, Tools
from bedkeeper_agent.fitness.device_check import check_time_limit
from bedkeeper_agent.fitness.journal import ResetJournal
from bedkeeper_agent.fitness.pace import CheckRecord, Schedule
from bedkeeper_agent.guard.snapshot import now
from bedkeeper_agent.hub import Hub
from bedkeeper_common import logs, server
from bedkeeper_common.durations import PositiveDuration
from bedkeeper_common.settings import Settings
from bedkeeper_common.tasks import background, cancel_and_wait, exit_on_failure, sleep_unless

_POLL_PERIOD = timedelta(seconds=1)
_BETWEEN_IDLE_CHECKS = timedelta(milliseconds=500)
# A thousand logins at once would time each other out. A turn ends by itself, so that beds that hang hold up no others.
_TURNS, _LONGEST_TURN = 16, timedelta(seconds=1)
# A check's claim lasts this much longer than its two tries. The agent stops when half of that is left.
_CLAIM_MARGIN = timedelta(seconds=6)
_TIME_TO_FINISH_RESETS = timedelta(seconds=10)
_TIME_TO_GIVE_BACK = timedelta(seconds=2)


class _Settings(Settings):
    check_interval: PositiveDuration = timedelta(minutes=1)


@dataclass
class _Running:
    work: ClaimWork
    checking: asyncio.Task[None]
    since: float = field(default_factory=now)


class FitnessWorker:
    def __init__(self, hub: Hub, logins: DeviceLogins, journal: ResetJournal, interval: timedelta) -> None:
        self._hub, self._journal, self._schedule = hub, journal, Schedule(interval)
        self._tools = Tools(hub, logins, journal, self._schedule.retry_pause, self._record_of)
        self._assignment: Assignment | None = None
        self._units: dict[str, list[AssignedDevice]] = {}
        self._records: dict[str, tuple[AssignedDevice, CheckRecord]] = {}
        self._unhealthy: set[str] = set()
        # The claims that a task answers for, from before they are asked for until they have been reported.
        self._claims: set[str] = set()
        self._running: dict[str, _Running] = {}
        # Units that are not to be asked for again just now.
        self._asking: Counter[str] = Counter()
        # Each with its unit.
        self._tasks: dict[asyncio.Task[None], str] = {}
        self._turns = asyncio.Semaphore(_TURNS)
        self._is_outdated = asyncio.Event()
        self._is_hub_reached = self._is_stopping = False

    async def watch_forever(self, lease_changes: AsyncIterator[None]) -> None:
        async for _ in lease_changes:
            self._is_outdated.set()

    async def poll_forever(self) -> None:
        while True:
            self._is_outdated.clear()
            asked_at = now()
            try:
                work = await self._hub.peer.read(self._hub.api.ListFitnessWork, ListFitnessWorkRequest())
            except BedkeeperError:
                self._is_hub_reached = False
            else:
                self._is_hub_reached = True
                self._apply(list(work.units), asked_at)
            await sleep_unless(self._is_outdated, _POLL_PERIOD)

    async def check_idle_forever(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_IDLE_CHECKS.total_seconds())
            self._follow_assignment()
            if self._is_hub_reached and not self._turns.locked():
                for unit in self._schedule.take_due(now(), busy=set(self._tasks.values())):
                    self._begin(unit, is_due=False)

    async def check_now(self, unit: str) -> None:
        """Returns once the hub has the result, or has refused the claim."""
        while under_way := [task for task, its in self._tasks.items() if its == unit]:
            await asyncio.wait(under_way)
        await asyncio.wait([self._begin(unit, is_due=True)])

    async def stop(self) -> None:
        """Claims are given back, so that no bed waits for an agent that has gone."""
        self._is_stopping = True
        for must_stop_resets, time in ((False, _TIME_TO_FINISH_RESETS), (True, _TIME_TO_GIVE_BACK)):
            for each in self._running.values():
                if must_stop_resets or not each.work.claim.reset_ids:
                    each.checking.cancel()
            if waited := set(self._tasks if must_stop_resets else (each.checking for each in self._running.values())):
                await asyncio.wait(waited, timeout=time.total_seconds())
        await cancel_and_wait(*self._tasks)

    def _apply(self, units: list[UnitWork], asked_at: float) -> None:
        self._follow_assignment()
        self._unhealthy = {each.unit for each in units if each.is_unhealthy}
        self._schedule.set_unhealthy(self._unhealthy, now())
        standing = {claim.claim_id: claim for each in units for claim in each.claims}
        for claim_id, running in self._running.items():
            if claim_id not in standing and running.since < asked_at:
                running.checking.cancel()  # An admin has cleared it, so its devices may be someone else's.
        for claim_id in standing.keys() - self._claims:
            self._start(claim_id, standing[claim_id].unit, self._give_back(standing[claim_id]))
        for each in units:
            if each.is_due and not self._asking[each.unit]:
                self._begin(each.unit, is_due=True)

    def _follow_assignment(self) -> None:
        if (assignment := self._hub.assignment) is self._assignment:
            return
        units = {f"bed/{fold(bed.name)}": [d for d in bed.devices if not d.facts.shared] for bed in assignment.beds}
        units |= {each.path: [each] for each in assignment.shared}
        self._schedule.set_units(units, now())
        for unit in self._unhealthy & units.keys():
            if units[unit] != self._units.get(unit):  # The new manifest may have put it right.
                self._schedule.recheck_soon(unit, now())
        paths = {each.path for devices in units.values() for each in devices}
        self._records = {path: each for path, each in self._records.items() if path in paths}
        self._assignment, self._units = assignment, units

    def _record_of(self, device: AssignedDevice) -> CheckRecord:
        """A device that the manifest describes anew starts afresh."""
        if device.path not in self._records or self._records[device.path][0] != device:
            self._records[device.path] = device, CheckRecord()
        return self._records[device.path][1]

    def _begin(self, unit: str, *, is_due: bool) -> asyncio.Task[None]:
        self._asking[unit] += 1
        return self._start(claim_id := str(uuid4()), unit, self._serve(unit, claim_id, is_due=is_due))

    def _start(self, claim_id: str, unit: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def forget(ended: asyncio.Task[None]) -> None:
            self._claims.remove(claim_id)
            del self._tasks[ended]
            exit_on_failure(ended)

        self._claims.add(claim_id)
        self._tasks[task := asyncio.create_task(work)] = unit
        task.add_done_callback(forget)
        return task

    async def _give_back(self, claim: Claim) -> None:
        """For a claim from before a restart, or one whose answer was lost."""
        work = ClaimWork(self._tools, claim)
        with suppress(Unavailable):
            await work.recall_resets(is_own=await self._journal.has_claim(claim.claim_id))
            await work.report()
            self._is_outdated.set()
            await self._journal.forget_claim(claim.claim_id)

    async def _serve(self, unit: str, claim_id: str, *, is_due: bool) -> None:
        # If the hub does not answer, the claim stays in the journal, and the next poll shows whether it was granted.
        with suppress(BedkeeperError):
            async with self._turn():
                try:
                    is_journaled = await self._prepare(unit, claim_id, is_due=is_due)
                    claim, stop_at = await self._ask(unit, claim_id)
                finally:
                    self._asking -= Counter([unit])
                if claim:
                    await self._work(ClaimWork(self._tools, claim), stop_at)
            if is_journaled:
                await self._journal.forget_claim(claim_id)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        timer = asyncio.create_task(asyncio.sleep(_LONGEST_TURN.total_seconds()))
        timer.add_done_callback(lambda _: self._turns.release())
        try:
            yield
        finally:
            timer.cancel()

    async def _prepare(self, unit: str, claim_id: str, *, is_due: bool) -> bool:
        """Whether the claim is in the journal. One that can bring no reset is spared the write."""
        if is_due:  # Someone who has just published must not get the old manifest's check, or its reset.
            await self._hub.refresh()
            self._follow_assignment()
        if any(each.reset for each in self._units.get(unit, ())):
            with suppress(Unavailable):  # The claim then lets the agent say why it sends no reset.
                await self._journal.add_claim(claim_id)
                return True
        return False

    async def _ask(self, unit: str, claim_id: str) -> tuple[Claim | None, float]:
        """Also gives the time, by the event loop's clock, at which a mere check must have stopped."""
        if self._is_stopping or not self._units.get(unit):
            return None, 0
        limit = max(map(check_time_limit, self._units[unit]))
        duration = 2 * limit + timedelta(seconds=self._schedule.retry_pause) + _CLAIM_MARGIN
        stop_at = asyncio.get_running_loop().time() + (duration - _CLAIM_MARGIN / 2).total_seconds()
        request = ClaimDevicesRequest(unit=unit, claim_id=claim_id, duration=to_duration(duration))
        answer = await self._hub.peer.change(self._hub.api.ClaimDevices, request, None)
        return answer.claim if answer.HasField("claim") else None, stop_at

    async def _work(self, work: ClaimWork, stop_at: float) -> None:
        claim = work.claim
        await work.recall_resets(is_own=True)
        if not self._is_stopping:
            checking = asyncio.create_task(self._check(work, None if claim.reset_ids else stop_at))
            self._running[claim.claim_id] = _Running(work, checking)
            try:
                await asyncio.wait([checking])
            finally:
                checking.cancel()
                del self._running[claim.claim_id]
            if not checking.cancelled() and (error := checking.exception()):
                logs.fault("check_crashed", error)  # One odd device must not end every holder's sessions.
        is_paused = not work.is_conclusive
        self._asking[claim.unit] += is_paused
        try:
            await work.report()
            if is_paused and not self._is_stopping:  # It is due again at once, and would be claimed in a loop.
                await asyncio.sleep(_POLL_PERIOD.total_seconds())
        finally:
            self._asking -= Counter({claim.unit: is_paused})
        if work.is_login_refused:
            self._schedule.recheck_late(claim.unit, now())
        elif work.is_recovering:
            self._schedule.recheck_soon(claim.unit, now())
        elif work.is_conclusive:
            self._schedule.note_check(claim.unit, now())

    async def _check(self, work: ClaimWork, stop_at: float | None) -> None:
        with suppress(TimeoutError, BedkeeperError):
            async with asyncio.timeout_at(stop_at):
                if work.claim.reset_ids:  # An idle check's claim can bring one too.
                    await self._hub.refresh()
                    self._follow_assignment()
                await work.check(self._units.get(work.claim.unit, ()))


@asynccontextmanager
async def keeping_beds_fit(hub: Hub, lease_changes: AsyncIterator[None], state: Path) -> AsyncIterator[FitnessWorker]:
    interval = server.read_settings(_Settings).check_interval
    async with AsyncExitStack() as stack:
        stack.callback((journal := ResetJournal(state)).close)
        worker = FitnessWorker(hub, DeviceLogins(state), journal, interval)
        stack.push_async_callback(worker.stop)
        for loop in (worker.watch_forever(lease_changes), worker.poll_forever(), worker.check_idle_forever()):
            await stack.enter_async_context(background(loop))
        yield worker
