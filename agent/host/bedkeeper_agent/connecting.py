"""ConnectionService: the agent's part of `bed connect`."""

import asyncio
from pathlib import Path

from bedkeeper.api.agent.v1 import connection_service_pb2 as api
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed, AssignedDevice
from bedkeeper.contract.keys import fold
from bedkeeper.errors import DeviceUnavailable, InvalidArgument, NotFound
from bedkeeper_agent.device_logins import DeviceLogins
from bedkeeper_agent.fitness.worker import FitnessWorker
from bedkeeper_agent.gateways.runner_trial import runner_problems
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.secret_store import SecretStore
from bedkeeper_common import logs
from bedkeeper_common.callers import Caller, Users, allow

_LOGINS_AT_ONCE = 16


class ConnectionServicer:
    def __init__(self, state: Path, hub: Hub, fitness: FitnessWorker) -> None:
        self._fitness = fitness
        self._state = state
        self._hub = hub
        self._logins = DeviceLogins(state)
        self._secrets = SecretStore(state)
        self._turns = asyncio.Semaphore(_LOGINS_AT_ONCE)

    @allow(Users.ADMINS)
    async def ConnectDevices(self, request: api.ConnectDevicesRequest, caller: Caller) -> api.ConnectDevicesResponse:
        assignment = await self._hub.refresh()
        bed = next((each for each in assignment.beds if fold(each.name) == fold(request.bed)), AssignedBed())
        shared, accepted = set(map(fold, request.shared_devices)), set(map(fold, request.accept_host_keys))
        listed = [*bed.devices, *(each for each in assignment.shared if fold(each.facts.name) in shared)]
        devices = {each.path: each for each in listed if each.HasField("ssh")}.values()
        parts = [self._connect(each, caller, accepts_changed=fold(each.facts.name) in accepted) for each in devices]
        if bed.name and not bed.executor:
            parts.append(self._try_runner(bed))
        answer = api.ConnectDevicesResponse()
        for part in await asyncio.gather(*parts):
            answer.MergeFrom(part)
        return answer

    @allow(Users.ADMINS)
    async def CheckDevices(self, request: api.CheckDevicesRequest, caller: Caller) -> api.CheckDevicesResponse:
        assignment, shared = await self._hub.refresh(), set(map(fold, request.shared_devices))
        units = [each.path for each in assignment.shared if fold(each.facts.name) in shared]
        await asyncio.gather(*map(self._fitness.check_now, [f"bed/{fold(request.bed)}", *units]))
        return api.CheckDevicesResponse()

    async def _connect(
        self, device: AssignedDevice, caller: Caller, *, accepts_changed: bool
    ) -> api.ConnectDevicesResponse:
        """It sends no command, so it disturbs no holder."""
        name, answer = device.facts.name, api.ConnectDevicesResponse()
        problems = self._missing_secrets(device)
        try:
            async with self._turns:
                pinned = await self._logins.pin_host_key(device, accept_changed=accepts_changed)
                answer.host_keys.add(device=name, key=pinned.key, fingerprint=pinned.fingerprint, is_new=pinned.is_new)
                if pinned.is_new:
                    logs.info("host_key_pinned", device=device.path, fingerprint=pinned.fingerprint, by=caller.name)
                if not problems:
                    async with await self._logins.connect(device):
                        pass
        except DeviceUnavailable as error:
            problems.append(error.message)
        answer.problems.extend(api.ConnectionProblem(device=name, message=each) for each in problems)
        return answer

    def _missing_secrets(self, device: AssignedDevice) -> list[str]:
        ssh, problems = device.ssh, []
        for name in dict.fromkeys((ssh.secret, ssh.passphrase_secret, ssh.password_secret, ssh.enable_secret)):
            try:
                if name:
                    self._secrets.get(name)
            except (NotFound, InvalidArgument) as error:
                problems.append(error.message)
        return problems

    async def _try_runner(self, bed: AssignedBed) -> api.ConnectDevicesResponse:
        problems = await runner_problems(bed, self._state)
        return api.ConnectDevicesResponse(problems=[api.ConnectionProblem(message=each) for each in problems])
