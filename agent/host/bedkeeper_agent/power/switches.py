"""Makes the switch that the manifest gives a device."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from bedkeeper.api.broker.v1.broker_service_pb2 import ExecuteRequest, ExecuteResponse
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice
from bedkeeper.errors import DeviceUnavailable
from bedkeeper_agent.hub import Hub
from bedkeeper_agent.power.journal import PowerJournal
from bedkeeper_agent.power.pdudaemon import Pdudaemon
from bedkeeper_agent.power.program import Program
from bedkeeper_agent.power.redfish import Redfish
from bedkeeper_agent.power.supply import Supply
from bedkeeper_agent.power.switch import Switch
from bedkeeper_agent.secret_store import SecretStore
from bedkeeper_common.callers import Caller

# The broker's.
Execute = Callable[[ExecuteRequest, Caller], Awaitable[ExecuteResponse]]


@dataclass(frozen=True)
class Switches:
    hub: Hub
    state: Path
    journal: PowerJournal
    execute: Execute | None

    async def of(self, device: AssignedDevice, lease_id: str, caller: Caller) -> Switch:
        match device.power.WhichOneof("method"):
            case "pdudaemon":
                return Pdudaemon(device.power.pdudaemon)
            case "redfish":
                return await self._redfish(device)
            case "supply":
                return self._supply(device, lease_id, caller)
            case "program":
                return Program(device.power.program, self.state)
        raise DeviceUnavailable(f"This agent is too old for the power of {device.facts.name}. An admin upgrades it.")

    async def _redfish(self, device: AssignedDevice) -> Switch:
        """A slip in the manifest must not send a password that has worked to another host."""
        power, secrets = device.power.redfish, SecretStore(self.state)
        password = secrets.password(power.secret) if power.secret else ""
        version = f"{power.secret} {(secrets.folder / power.secret).stat().st_mtime_ns}" if power.secret else ""
        if (pinned := await self.journal.controller_of(device.path, version)) not in ("", power.url):
            raise DeviceUnavailable(
                f"The Redfish controller of {device.facts.name} has moved from {pinned} to {power.url}, so its "
                "password was not sent. An admin accepts that by storing it again, with "
                f"`bedkeeperd agent secret {power.secret} --state DIR`."
            )

        async def pin() -> None:
            if version and not pinned:
                await self.journal.pin_controller(device.path, version, power.url)

        return Redfish(power, password, pin)

    def _supply(self, device: AssignedDevice, lease_id: str, caller: Caller) -> Switch:
        power, execute = device.power.supply, self.execute
        names = [each.names[0] for each in self.hub.assignment.instruments if each.key == power.instrument_key]
        if not (execute and names):
            raise DeviceUnavailable(f"This agent runs no broker for the supply of {device.facts.name}. Tell an admin.")
        return Supply(power, ExecuteRequest(device=names[0], lease_id=lease_id), lambda each: execute(each, caller))
