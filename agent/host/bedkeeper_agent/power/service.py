"""PowerService: takes a request through the guard, the journal and the record, and then to the device's switch."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

from bedkeeper.api.agent.v1 import power_service_pb2 as api
from bedkeeper.api.agent.v1.login_service_pb2 import SESSION_EVENT_KIND_POWER, SessionEvent
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.keys import fold
from bedkeeper.errors import (
    BedkeeperError,
    CommandUnknown,
    DeviceUnavailable,
    InvalidArgument,
    NotFound,
    Refused,
    Unavailable,
)
from bedkeeper_agent.guard import DeviceGuard, DeviceUse
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.logins.issuing import devices_of
from bedkeeper_agent.logins.record import SessionRecord
from bedkeeper_agent.power.journal import PowerJournal
from bedkeeper_agent.power.switch import Switch, reading, unknown, word
from bedkeeper_agent.power.switches import Execute, Switches
from bedkeeper_agent.secret_store import SecretStore
from bedkeeper_common.callers import Caller, Load, allow
from bedkeeper_common.request_ids import RequestKey, request_key
from bedkeeper_common.tasks import sleep_unless
from bedkeeper_gateway.server.masking import Mask

# Whether each step is "on".
_STEPS = {api.POWER_ACTION_ON: [True], api.POWER_ACTION_OFF: [False], api.POWER_ACTION_CYCLE: [False, True]}
_READ_BACKS, _READ_BACK_PAUSE = 5, timedelta(seconds=1)
_STOPPING = "The agent is stopping."
_STOPPED = "The agent stopped before it was over."


@dataclass(frozen=True)
class _Command:
    key: RequestKey
    device: AssignedDevice
    switch: Switch
    use: DeviceUse


class PowerServicer:
    def __init__(self, guard: DeviceGuard, record: SessionRecord, switches: Switches) -> None:
        self._guard, self._record, self._switches, self._journal = guard, record, switches, switches.journal
        # By user and request id.
        self._requests: dict[tuple[str, str], asyncio.Task[api.PowerReading | BedkeeperError]] = {}
        # By the device's path.
        self._switching: dict[str, DeviceUse] = {}
        self._is_stopping = False

    @allow(FEATURE_BEDS, load=Load.WAITING)
    async def SwitchPower(self, request: api.SwitchPowerRequest, caller: Caller) -> api.SwitchPowerResponse:
        if request.action not in _STEPS:
            raise InvalidArgument("The action is on, off or cycle.")
        key = request_key(caller, request.request_id or str(uuid4()), request)
        name = key.caller, key.request_id
        while earlier := self._requests.get(name):
            await asyncio.wait([earlier])
        # A task of its own, so that a caller who hangs up does not leave a cycle half done.
        self._requests[name] = task = asyncio.create_task(self._outcome(request, key, caller))
        task.add_done_callback(lambda _: self._requests.pop(name))
        if isinstance(outcome := await asyncio.shield(task), BedkeeperError):
            raise outcome
        return api.SwitchPowerResponse(reading=outcome)

    @allow(FEATURE_BEDS, load=Load.WAITING)
    async def ReadPower(self, request: api.ReadPowerRequest, caller: Caller) -> api.ReadPowerResponse:
        device = await self._device(request.bed, request.device)
        async with self._guard.use(request.lease_id, caller.name, caller.token_id, *device.facts.keys) as use:
            await self._add_to_record(request.bed, device, use, "status")
            try:
                found = await (await self._switches.of(device, use.lease.lease_id, caller)).read()
            except BedkeeperError as error:
                found = unknown(error.message)
        return api.ReadPowerResponse(reading=self._masked(found))

    async def stop(self) -> None:
        """Lets each command that has been sent finish, and starts no other."""
        self._is_stopping = True
        for use in self._switching.values():
            use.end(_STOPPING)
        await asyncio.gather(*self._requests.values(), return_exceptions=True)

    async def _outcome(
        self, request: api.SwitchPowerRequest, key: RequestKey, caller: Caller
    ) -> api.PowerReading | BedkeeperError:
        try:
            if (earlier := await self._journal.outcome(key)) is not None:
                return earlier
            try:
                return await self._switch_as_holder(request, key, caller)
            except Refused as refusal:
                if key.keeps_refusal:
                    await self._journal.keep(key, refusal)
                raise
        except BedkeeperError as error:
            return error

    async def _switch_as_holder(
        self, request: api.SwitchPowerRequest, key: RequestKey, caller: Caller
    ) -> api.PowerReading | BedkeeperError:
        """It raises only before the journal has the request."""
        device = await self._device(request.bed, request.device)
        action = word_for(api.PowerAction, request.action)
        async with self._guard.use(request.lease_id, caller.name, caller.token_id, *device.facts.keys) as use:
            if self._is_stopping:
                raise Unavailable(f"{_STOPPING} Nothing was sent.")
            if self._switching.setdefault(device.path, use) is not use:
                raise DeviceUnavailable(f"Another power command for {device.facts.name} is not over. Nothing was sent.")
            try:
                command = _Command(key, device, await self._switches.of(device, use.lease.lease_id, caller), use)
                await self._journal.delete_some_old()
                await self._add_to_record(request.bed, device, use, action)
                await self._journal.keep(key, _unknown(device, _STEPS[request.action], _STOPPED))
                outcome = await self._carry_out(command, _STEPS[request.action])
                with suppress(Unavailable):  # A repeat is then told that the outcome is unknown.
                    await self._journal.keep(key, outcome)
                    if isinstance(outcome, BedkeeperError):
                        await self._add_to_record(request.bed, device, use, f"{action}: {outcome.message}")
                return outcome
            finally:
                del self._switching[device.path]

    async def _carry_out(self, command: _Command, steps: list[bool]) -> api.PowerReading | BedkeeperError:
        device, done = command.device, 0
        try:
            for on in steps:
                if done:
                    await self._stay_off(command)
                command.use.require_allowed()
                await command.switch.turn(on, command.use.require_allowed)
                done += 1
                found = await self._read_back(command, on)
                if found == reading(not on):
                    raise CommandUnknown(f"The command was accepted, but the controller still reports {word(not on)}.")
        except (Refused, Unavailable) as error:
            why = self._masked_text(error.message)
            if done:
                return _cut_short(device, why)
            # A client repeats a request that was Unavailable, and this one's id is spent.
            refusal = DeviceUnavailable if isinstance(error, Unavailable) else type(error)
            return refusal(f"{why} Nothing was switched.")
        except BedkeeperError as error:
            return _unknown(device, steps, self._masked_text(error.message))
        return self._masked(found)

    async def _stay_off(self, command: _Command) -> None:
        await self._journal.keep(command.key, _cut_short(command.device, _STOPPED))
        await sleep_unless(command.use.ended, command.device.power.off_time.ToTimedelta())
        command.use.require_allowed()
        await self._journal.keep(command.key, _unknown(command.device, [False, True], _STOPPED))

    async def _read_back(self, command: _Command, on: bool) -> api.PowerReading:
        try:
            # A controller's report may lag behind its relay.
            for _ in range(_READ_BACKS):
                command.use.require_allowed()
                if (found := await command.switch.read()) != reading(not on):
                    break
                await asyncio.sleep(_READ_BACK_PAUSE.total_seconds())
            return found
        except BedkeeperError as error:
            return unknown(error.message)

    async def _device(self, bed: str, name: str) -> AssignedDevice:
        """By the newest manifest, since an outlet may have gone to another device a moment ago."""
        for device in devices_of(await self._switches.hub.refresh(), fold(bed)):
            if fold(device.facts.name) == fold(name) and device.HasField("power"):
                return device
        raise NotFound(f"The manifest gives this agent no `power` for {name[:200]!r} of {bed[:200]!r}.")

    async def _add_to_record(self, bed: str, device: AssignedDevice, use: DeviceUse, detail: str) -> None:
        event = SessionEvent(kind=SESSION_EVENT_KIND_POWER, user=use.user, lease_id=use.lease.lease_id, detail=detail)
        event.bed, event.device = fold(bed), device.facts.name
        event.acted_by = self._guard.acted_by(use.token_id, use.user)
        await self._record.add(event)

    def _masked(self, found: api.PowerReading) -> api.PowerReading:
        return api.PowerReading(state=found.state, detail=found.detail and self._masked_text(found.detail))

    def _masked_text(self, text: str) -> str:
        """It may quote a controller."""
        return str(Mask(SecretStore(self._switches.state).values()).apply(text))


@asynccontextmanager
async def serving_power(
    hub: Hub, guard: DeviceGuard, record: SessionRecord, state: Path, execute: Execute | None
) -> AsyncIterator[PowerServicer]:
    with closing(PowerJournal(state)) as journal:
        servicer = PowerServicer(guard, record, Switches(hub, state, journal, execute))
        try:
            yield servicer
        finally:
            await servicer.stop()


def _unknown(device: AssignedDevice, steps: list[bool], why: str) -> CommandUnknown:
    name = device.facts.name
    what = f"switched {word(steps[0])}" if len(steps) == 1 else "power-cycled, and it may have been left off"
    return CommandUnknown(f"It is unknown whether {name} was {what}. {why} Nothing is sent again.")


def _cut_short(device: AssignedDevice, why: str) -> CommandUnknown:
    message = f"The cycle was cut short: {device.facts.name} was switched off, and not on again. {why}"
    return CommandUnknown(message, cut_short="true")
