"""Reads a pyATS testbed, which is one bed. Only the keys named here are read, so no credential is."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import Any

from bedkeeper.importing import values
from bedkeeper.importing.collected import Collected, Device
from bedkeeper.importing.values import BadValue
from bedkeeper.importing.yaml_files import leave_out_others, mapping, shown, text

_LABELS = ("os", "platform", "alias", "role")
_CONSOLE_NAMES = ("a", "b", "console")
_USUAL_PORTS = {"ssh": "22", "telnet": "23"}
# Such as %ENV{HOME}, %CALLABLE{path} and %{testbed.passwords.enable}.
_MARKUP = re.compile(r"%[A-Z_]*\{")


def is_testbed(tree: dict[str, Any]) -> bool:
    devices = tree.get("devices")
    return (isinstance(devices, dict) and "matches" not in devices) or ("testbed" in tree and "beds" not in tree)


def read_testbed(file: str, tree: dict[str, Any], bed_name: str, collected: Collected) -> None:
    reader = _TestbedReader(collected)
    testbed, devices = mapping(tree.get("testbed"), "testbed"), mapping(tree.get("devices"), "devices")
    topology = mapping(tree.get("topology"), "topology")
    if not devices:
        raise BadValue("This testbed has no devices. If it extends another file, import that one.")
    leave_out_others(tree, ("testbed", "devices", "topology"), file, collected)
    leave_out_others(testbed, ("name",), f"{file}, testbed", collected)
    leave_out_others(topology, devices, f"{file}, topology", collected)
    name = bed_name or reader.literal(testbed.get("name"), "name", file) or PurePath(file).stem
    bed = collected.bed(values.name(name, "testbed's name"), file)
    for device_name, fields in devices.items():
        origin = f"{file}, device {shown(device_name)}"
        try:
            device = reader.device(origin, device_name, mapping(fields, "The device"))
            device.fields["interfaces"] = reader.interfaces(origin, mapping(topology.get(device_name), "Its topology"))
        except BadValue as error:
            collected.error(origin, str(error))
        else:
            collected.add_device(bed, device)


class _TestbedReader:
    def __init__(self, collected: Collected) -> None:
        self._collected = collected

    def literal(self, value: Any, key: str, origin: str) -> str:
        if _MARKUP.search(typed := text(value, key)):
            self._collected.leave_out(origin, f"{key}, as markup such as %ENV{{...}} is not filled in")
            return ""
        return typed

    def device(self, origin: str, name: str, typed: dict[str, Any]) -> Device:
        known = ("type", "model", "version", *_LABELS)
        leave_out_others(typed, (*known, "connections"), origin, self._collected)
        found = {key: self.literal(typed.get(key), key, origin) for key in known}
        fields = {
            "name": values.name(name, "name"),
            "type": values.plain(found["type"], "type") or "device",
            "product": found["model"],
            "installed": {"build": values.plain(found["version"], "version")} if found["version"] else None,
            "labels": {key: found[key] for key in _LABELS if found[key]},
        }
        for key, connection in mapping(typed.get("connections"), "connections").items():
            if not (isinstance(connection, dict) and self._connect(origin, key, connection, fields)):
                self._collected.leave_out(origin, f"connections.{shown(key)}")
        return Device(origin, fields)

    def _connect(self, origin: str, name: str, connection: dict[str, Any], fields: dict[str, Any]) -> bool:
        """Gives whether the connection added anything."""
        protocol, ip, host, port = (
            self.literal(connection.get(key), key, origin) for key in ("protocol", "ip", "host", "port")
        )
        # Behind a proxy, or with a port that is not known, the address alone may be another device's.
        if protocol not in _USUAL_PORTS or not (ip or host) or "proxy" in connection:
            return False
        if connection.get("port") and not port:
            return False
        where = f"connections.{shown(name)}"
        host, port = values.host(ip or host, where), values.port(port or _USUAL_PORTS[protocol], f"{where}.port")
        is_direct = port == _USUAL_PORTS[protocol]
        found: dict[str, Any] = {}
        if protocol == "telnet":
            found = {"management": host} if is_direct else {"console": values.url("telnet", host, port)}
        elif is_direct:
            found = {"management": host, "ssh": {"host": host}}
        elif name not in _CONSOLE_NAMES:
            found = {"ssh": {"host": host, "port": port}}
        if new := {key: value for key, value in found.items() if key not in fields}:
            fields |= new
            others = {f"{where}.{key}": value for key, value in connection.items()}
            read = [f"{where}.{key}" for key in ("protocol", "ip", "host", "port")]
            leave_out_others(others, read, origin, self._collected)
        return bool(new)

    def interfaces(self, origin: str, topology: dict[str, Any]) -> dict[str, Any]:
        leave_out_others(topology, ("interfaces",), origin, self._collected)
        ports = {}
        for name, typed in mapping(topology.get("interfaces"), "interfaces").items():
            where, fields = f"{origin}, interface {shown(name)}", mapping(typed, f"The interface {shown(name)}")
            leave_out_others(fields, ("link", "ipv4", "ipv6"), where, self._collected)
            port = {
                "ipv4": self._addresses(where, fields.get("ipv4"), 4),
                "ipv6": self._addresses(where, fields.get("ipv6"), 6),
                "link": values.plain(self.literal(fields.get("link"), "link", where), "link"),
            }
            ports[values.plain(name, "interface")] = {key: value for key, value in port.items() if value}
        return ports

    def _addresses(self, origin: str, typed: Any, version: int) -> list[str]:
        found = []
        for item in typed if isinstance(typed, list) else [typed]:
            address = self.literal(item, f"ipv{version}", origin)
            if address.lower() in ("dhcp", "autoconfig"):
                self._collected.leave_out(origin, "an address that is assigned automatically")
            elif address:
                # As pyATS reads an address with no prefix length.
                whole = "" if "/" in address else "/32" if version == 4 else "/128"
                found += values.addresses(address + whole, version)
        return found
