"""Switches a device that a lease holds, through its agent."""

from datetime import timedelta

from bedkeeper.api.agent.v1 import power_service_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.contract.enums import words_of
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper.transport.connection import Connection

# Longer than the agent's own limits for the slowest cycle.
_TIMEOUT = timedelta(minutes=20)


def send_power(
    connection: Connection, lease_id: str, bed: str, device: Device, action: str, request_id: str = ""
) -> api.PowerReading:
    if action not in (actions := words_of(api.PowerAction)) and action != "status":
        raise InvalidArgument(f"{action!r} is not on, off, cycle or status.")
    if not (device.agent and device.has_power):
        raise NotFound(f"{device.name} cannot be switched. An admin gives it `agent` and `power` in the manifest.")
    if action == "status":
        read = api.ReadPowerRequest(lease_id=lease_id, bed=bed, device=device.name)
        return connection.call(read, api.ReadPowerResponse, agent=device.agent).reading
    switch = api.SwitchPowerRequest(
        lease_id=lease_id, bed=bed, device=device.name, action=actions[action], request_id=request_id
    )
    return connection.call(switch, api.SwitchPowerResponse, timeout=_TIMEOUT, agent=device.agent).reading
