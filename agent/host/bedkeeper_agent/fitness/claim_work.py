"""What the agent does under one claim: it resets and checks the claimed devices, all at once, and reports."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from prometheus_client import Counter

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper.api.leases.v1 import fitness_pb2 as api
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import DeviceResult, ListFitnessWorkRequest, ReportClaimRequest
from bedkeeper.errors import BedkeeperError, Unavailable
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.fitness.device_check import Observations, SendReset, check_device
from bedkeeper_agent.fitness.journal import NOT_SENT, Reset, ResetJournal
from bedkeeper_agent.fitness.pace import CheckRecord
from bedkeeper_agent.guard.snapshot import Snapshot, now
from bedkeeper_agent.hub import Hub
from bedkeeper_common import logs

_CHECKS = Counter("bedkeeper_device_checks", "Checks of one device, each with its second try.", ["outcome"])
_RESETS = Counter("bedkeeper_device_resets", "Resets that were sent to a device.", ["outcome"])
_RESET_WORDS = {api.RESET_OUTCOME_DONE: "done", api.RESET_OUTCOME_FAILED: "failed"}
# A series that first appears at 1 shows no increase, so an alert would miss the first failure.
for _counter, _outcomes in ((_CHECKS, ("passed", "failed")), (_RESETS, ("done", "failed", "unknown"))):
    for _outcome in _outcomes:
        _counter.labels(_outcome)
_REPORT_PAUSE = timedelta(milliseconds=500)
# After this long with no answer from the hub, what a check found says too little about the present.
_FINDINGS_LAST = timedelta(seconds=30)


class _MustStop(Exception):
    """The hub does not confirm that the device may still be touched."""


@dataclass(frozen=True)
class Tools:
    hub: Hub
    logins: DeviceLogins
    journal: ResetJournal
    retry_pause: float
    record_of: Callable[[AssignedDevice], CheckRecord]


class ClaimWork:
    def __init__(self, tools: Tools, claim: api.Claim) -> None:
        self._tools, self.claim = tools, claim
        # By key. One that is absent may have been sent.
        self._resets: dict[str, Reset] = {}
        self._checked: list[DeviceResult] = []
        self.is_login_refused = False
        # A device has passed, and must pass again before it is believed.
        self.is_recovering = False

    @property
    def is_conclusive(self) -> bool:
        return sum(len(each.result.keys) for each in self._checked) == len(self.claim.keys)

    async def recall_resets(self, *, is_own: bool) -> None:
        """Only the host that asked for a claim can tell that it sent nothing under it."""
        for key, reset_id in self.claim.reset_ids.items():
            if reset := await self._tools.journal.find(key, reset_id) or (NOT_SENT if is_own else None):
                self._resets[key] = reset

    async def check(self, devices: Sequence[AssignedDevice]) -> None:
        async with asyncio.TaskGroup() as group:
            for device in devices:
                if keys := [key for key in device.facts.keys if key in self.claim.keys]:
                    group.create_task(self._check(device, keys))

    async def report(self) -> None:
        """Returns once the hub has answered. What has not been checked stays as it was."""
        hub, began, is_logged = self._tools.hub, now(), False
        while True:
            request = ReportClaimRequest(claim_id=self.claim.claim_id, devices=self._results())
            try:
                await hub.peer.change(hub.api.ReportClaim, request, None)
            except BedkeeperError as error:
                if not is_logged:
                    logs.warning("claim_not_reported", unit=self.claim.unit, message=error.message)
                is_logged = True
            else:
                return
            await asyncio.sleep(_REPORT_PAUSE.total_seconds())
            if now() - began > _FINDINGS_LAST.total_seconds():
                self._checked.clear()

    async def _check(self, device: AssignedDevice, keys: list[str]) -> None:
        if not (self._is_owed(keys) or await asyncio.to_thread(self._tools.logins.is_pinned, device)):
            self._checked.append(
                DeviceResult(result=api.ClaimResult(keys=keys, verdict=api.CHECK_VERDICT_NOT_CHECKABLE))
            )
            return
        record = self._tools.record_of(device)
        try:
            found = await self._visit(device, keys)
            if found.problem and not (record.problem or found.is_login_refused or self._why_reset_failed(keys)):
                await asyncio.sleep(self._tools.retry_pause)
                await self._confirm(keys)
                found = await self._visit(device, keys)
        except _MustStop:
            return
        _CHECKS.labels("failed" if found.problem else "passed").inc()
        if found.problem and found.problem != record.problem:
            logs.warning("check_failed", device=device.path, message=found.problem)
        problem = record.judge(found.problem, now())
        self.is_login_refused |= found.is_login_refused
        self.is_recovering |= record.passes > 0
        result = api.ClaimResult(
            keys=keys,
            verdict=api.CHECK_VERDICT_FAILED if problem else api.CHECK_VERDICT_PASSED,
            reason=problem,
            has_read_addresses=found.addresses is not None,
            addresses=found.addresses,
        )
        self._checked.append(DeviceResult(result=result, builds=found.builds))

    async def _visit(self, device: AssignedDevice, keys: list[str]) -> Observations:
        async def reset(send: SendReset) -> None:
            await self._confirm(keys)
            ids = {key: self.claim.reset_ids[key] for key in keys if key in self.claim.reset_ids}
            # First, so that a crash from here on leaves the outcome unknown, and never leads to a second sending.
            unknown = Reset.unknown("the agent was interrupted during it.")
            await self._tools.journal.keep(ids, unknown)
            self._resets |= dict.fromkeys(ids, unknown)
            self._resets |= dict.fromkeys(ids, sent := await send())
            _RESETS.labels(outcome := _RESET_WORDS.get(sent.outcome, "unknown")).inc()
            logs.info("reset_sent", device=device.path, outcome=outcome, message=sent.reason)
            with suppress(Unavailable):  # The hub is told all the same.
                await self._tools.journal.keep(ids, sent)

        return await check_device(self._tools.logins, device, reset if self._is_owed(keys) else None)

    async def _confirm(self, keys: list[str]) -> None:
        """A claim can be cleared, and its keys frozen, while a slow login or a pause goes on."""
        hub = self._tools.hub
        try:
            seen = await Snapshot.read(hub, *keys)
            work = await hub.peer.read(hub.api.ListFitnessWork, ListFitnessWorkRequest())
        except BedkeeperError as error:
            raise _MustStop from error
        stands = any(each.claim_id == self.claim.claim_id for unit in work.units for each in unit.claims)
        if not stands or any(state.freezes for state in seen.states.values()):
            raise _MustStop

    def _is_owed(self, keys: list[str]) -> bool:
        return any(self._resets.get(key) == NOT_SENT for key in keys)

    def _why_reset_failed(self, keys: list[str]) -> str:
        return next((self._resets[key].reason for key in keys if key in self._resets), "")

    def _results(self) -> list[DeviceResult]:
        """One for each key, as each has its own reset's id."""
        checked = {key: each for each in self._checked for key in each.result.keys}
        results = []
        for key in self.claim.keys:
            results.append(device := DeviceResult())
            device.CopyFrom(checked.get(key, DeviceResult()))
            device.result.keys[:] = [key]
            if reset_id := self.claim.reset_ids.get(key):
                reset = self._resets.get(key) or Reset.unknown("this lab host has no record of it.")
                device.result.reset_id, device.result.reset_outcome = reset_id, reset.outcome
                if reset.reason:
                    device.result.verdict, device.result.reason = api.CHECK_VERDICT_FAILED, reset.reason
        return results
