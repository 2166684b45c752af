"""Tells one piece of hardware from another, by the SSH endpoint, the console and the outlet that an agent uses."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from bedkeeper.api.inventory.v1.assignment_pb2 import PowerControl
from bedkeeper.api.inventory.v1.instrument_pb2 import Resource
from bedkeeper.contract.instrument_resources import endpoint_of, normalised_host
from bedkeeper.contract.keys import BED
from bedkeeper_inventory.manifest.model import Device
from bedkeeper_inventory.manifest.nodes import Node

_WEB_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class _WayIn:
    # The manifest's key.
    key: str
    agent: str
    # Empty for what is on the lab host itself.
    host: str
    part: str

    @property
    def hardware_id(self) -> str:
        """The same however it is spelled, and through any agent that could mean the same thing by it."""
        is_local = self.host in ("", "::1") or self.host.startswith("127.")
        return f"{self.agent if is_local else ''} {self.host} {self.part}".lower()

    @property
    def may_be_isolated(self) -> bool:
        """Whether two lab hosts may each have their own at this address."""
        with suppress(ValueError):
            return not ip_address(self.host).is_global
        return "." not in self.host or self.host.endswith(".local")


def hardware_ids(device: Device) -> set[str]:
    """They stay the same when the device is renamed or moved."""
    return {each.hardware_id for each in _ways_in(device) if each.key != "connection"}


def require_own_hardware(declared: Iterable[tuple[Device, Node]]) -> None:
    """Reports each device that an agent would reach where it reaches another."""
    seen: dict[str, dict[str, tuple[Device, _WayIn]]] = {}
    for device, node in declared:
        for way in _ways_in(device):
            by_agent = seen.setdefault(way.hardware_id, {})
            other, its_way = by_agent.get(way.agent) or next(iter(by_agent.values()), (device, way))
            by_agent.setdefault(way.agent, (device, way))
            if other is device or way.key == its_way.key == "connection":  # Instruments have a check of their own.
                continue
            message = f"Its {way.key} reaches the same hardware as the {its_way.key} of {other.path.removeprefix(BED)}."
            if way.agent != its_way.agent and way.may_be_isolated:
                node.child(way.key).warn(message, "Correct one, unless their agents' networks are isolated.")
            else:
                node.child(way.key).error(message, "Correct one, or declare the device once in shared.")


def _ways_in(device: Device) -> Iterator[_WayIn]:
    for each in device.instruments.values():
        if not each.resource.can:
            yield _resource("connection", each.broker, each.resource)
    if not (served := device.served):
        return
    if served.ssh.host:
        yield _WayIn("ssh", device.agent, normalised_host(served.ssh.host), str(served.ssh.port))
    if served.console.url:
        yield _resource("console", device.agent, Resource(serial=served.console.url.replace("telnet:", "socket:", 1)))
    if served.power.WhichOneof("method"):
        yield _WayIn("power", device.agent, *_outlet(served.power))


def _resource(key: str, agent: str, resource: Resource) -> _WayIn:
    endpoint = endpoint_of(resource)
    if endpoint.kind == "network":
        return _WayIn(key, agent, endpoint.location, endpoint.part)
    return _WayIn(key, agent, "", str(endpoint))


def _outlet(power: PowerControl) -> tuple[str, str]:
    if power.HasField("supply"):
        return "", f"supply {power.supply.instrument_key}"
    if power.HasField("program"):
        return "", f"program {power.program.name} {power.program.outlet.lstrip('0')}"
    url = urlsplit(power.pdudaemon.url or power.redfish.url)
    host, port = normalised_host(url.hostname or ""), url.port or _WEB_PORTS[url.scheme]
    if power.HasField("redfish"):
        return host, f"redfish {'' if port in _WEB_PORTS.values() else port} {power.redfish.system}"
    return host, f"pdudaemon {port} {power.pdudaemon.pdu} {power.pdudaemon.outlet.lstrip('0')}"
