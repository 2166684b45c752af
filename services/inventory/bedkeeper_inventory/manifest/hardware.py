"""Tells one piece of hardware from another, by the SSH endpoint, the console and the outlet that an agent uses."""

from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from bedkeeper.api.inventory.v1.assignment_pb2 import PowerControl
from bedkeeper.api.inventory.v1.instrument_pb2 import Resource
from bedkeeper.contract.instrument_resources import Endpoint, endpoint_of, normalised_host
from bedkeeper.contract.keys import BED
from bedkeeper_inventory.addresses import Address
from bedkeeper_inventory.manifest.model import Device
from bedkeeper_inventory.manifest.nodes import Node

_WEB_PORTS = {"http": 80, "https": 443}


def hardware_ids(device: Device) -> dict[str, str]:
    """Each with the manifest's key that gives it. They stay the same when the device is renamed or moved.

    They have the form of an instrument's, since a console's serial port may be one's too.
    """
    return {f"{device.agent} {each}" if each.is_local else str(each): key for key, each in _endpoints(device)}


def clues_to(device: Device) -> dict[str, set[Address | str]]:
    """What a device keeps when it is renamed or moved, by the manifest's key that gives it."""
    clues: dict[str, set[Address | str]] = {key: {each} for each, key in hardware_ids(device).items()}
    clues["interfaces"] = {each.address for each in device.interfaces if each.address not in device.floating}
    clues["management"] = {device.management.address} if device.management.address else set()
    clues["connection"] = set(device.resources)
    return clues


def require_own_hardware(declared: Iterable[tuple[Device, Node]]) -> None:
    """Reports each device that an agent would reach where it reaches another."""
    devices = list(declared)
    first = {each: (device, "connection") for device, _ in devices for each in device.resources}
    for device, node in devices:
        for hardware_id, key in hardware_ids(device).items():
            other, its_key = first.setdefault(hardware_id, (device, key))
            if other is not device:
                node.child(key).error(
                    f"Its {key} reaches the same hardware as the {its_key} of {other.path.removeprefix(BED)}.",
                    "Correct one, or declare the device once in shared. On isolated networks, use two host names.",
                )


def _endpoints(device: Device) -> Iterator[tuple[str, Endpoint]]:
    if not (served := device.served):
        return
    if served.ssh.host:
        yield "ssh", Endpoint("network", normalised_host(served.ssh.host), str(served.ssh.port))
    if served.console.url:
        yield "console", endpoint_of(Resource(serial=served.console.url.replace("telnet://", "socket://")))
    if served.power.WhichOneof("method"):
        yield "power", _outlet(served.power)


def _outlet(power: PowerControl) -> Endpoint:
    if power.HasField("supply"):
        return Endpoint("supply", power.supply.instrument_key)
    if power.HasField("program"):
        return Endpoint("program", power.program.name, power.program.outlet.lstrip("0"))
    url = urlsplit(power.pdudaemon.url or power.redfish.url)
    host, port = normalised_host(url.hostname or ""), url.port or _WEB_PORTS[url.scheme]
    if power.HasField("redfish"):
        return Endpoint(
            "network", host, f"redfish {'' if port in _WEB_PORTS.values() else port} {power.redfish.system}"
        )
    return Endpoint("network", host, f"pdudaemon {port} {power.pdudaemon.pdu} {power.pdudaemon.outlet.lstrip('0')}")
