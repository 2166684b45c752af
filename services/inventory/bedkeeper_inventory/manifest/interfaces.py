"""Reads a device's addresses: those that it lists, and those of its named `interfaces`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

from bedkeeper_inventory.addresses import Address
from bedkeeper_inventory.manifest.address_fields import read_interface
from bedkeeper_inventory.manifest.model import Interface, Port
from bedkeeper_inventory.manifest.nodes import Fields, Names, Node, is_ignored
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.manifest.trees import Tree
from bedkeeper_inventory.manifest.values import read_number

_INTERFACE_KEYS = ("name", "ipv4", "ipv6", "link", "vlan")
_HIGHEST_VLAN = 4094
_ADDRESS_LIKE = (re.compile(r"\d+(?:\.\d+){3}", re.ASCII), re.compile(r"[0-9a-fA-F:]+"))


@dataclass
class DeviceAddresses:
    interfaces: dict[Address, Interface] = field(default_factory=dict)
    # Where each is first declared.
    nodes: dict[Address, Node] = field(default_factory=dict)
    # Addresses that stand under `interfaces` in some other form.
    mentioned: tuple[Address, ...] = ()
    ports: list[Port] = field(default_factory=list)
    # Some address could not be read.
    incomplete: bool = False

    def read(self, node: Node, version: int, *, may_repeat: bool) -> Interface | None:
        if (interface := read_interface(node, version)) is None:
            self.incomplete = True
            return None
        address, first = interface.address, self.nodes.setdefault(interface.address, node)
        if self.interfaces.setdefault(address, interface) != interface and may_repeat:
            node.error(f"{address} has another prefix length at {first.pointer}.", "Give both the same one.")
        elif first is not node and not may_repeat:
            node.error(f"{address} is on this device twice, also at {first.pointer}.", "Remove one of them.")
        return interface


def read_device_addresses(device: Fields) -> DeviceAddresses:
    found = DeviceAddresses()
    for node, version in _listed(device):
        found.read(node, version, may_repeat=False)
    if (interfaces := device["interfaces"]).is_null:
        return found
    names, are_named = Names("interface"), isinstance(interfaces.value, dict)
    for entry in interfaces.entries() if are_named else interfaces.items():
        if is_ignored(entry.key):
            continue
        fields = entry.fields(_INTERFACE_KEYS) if isinstance(entry.value, dict) else Fields(entry)
        listed = _listed(fields) if isinstance(entry.value, dict) else _bare_addresses(entry)
        # An export lists each address twice: for the device, and for its interface.
        own = tuple(filter(None, [found.read(node, version, may_repeat=True) for node, version in listed]))
        if not entry.report.predates_networks:
            is_only_a_name = isinstance(entry.value, str) and not listed
            name = entry.holding(entry.key) if are_named else entry if is_only_a_name else fields["name"]
            found.ports += _read_port(name, fields, own, names)
    found.mentioned = tuple(dict.fromkeys(a for a in _addresses_in(interfaces.value) if a not in found.interfaces))
    return found


def _listed(fields: Fields) -> list[tuple[Node, int]]:
    return [(item, version) for version in (4, 6) for item in fields[f"ipv{version}"].items()]


def _read_port(name: Node, fields: Fields, own: tuple[Interface, ...], names: Names) -> list[Port]:
    """A mistake here is only a warning: it puts no address at risk, and these keys could once hold anything."""
    report = Report(is_of_stored_file=True)
    named, link, vlan = (node.holding(node.value, report) for node in (name, fields["link"], fields["vlan"]))
    port = Port(named.text(), own, link.text(), read_number(vlan, "a VLAN", 0, _HIGHEST_VLAN))
    is_new = names.is_new(port.name, named)
    if not port.name and (port.link or port.vlan):
        named.error("This interface has a link or a VLAN, but no name.", "Add one.")
    for problem in report.problems:
        name.report.warn(problem.pointer, f"{problem.message} It is left out.", problem.fix)
    return [port] if is_new else []


def _bare_addresses(interface: Node) -> list[tuple[Node, int]]:
    # As in "eth1: 192.0.2.9/29". Text with no address in it is only a name, as in "[eth0, eth1]".
    addressed = ((item, next(_addresses_in(item.value), None)) for item in interface.items())
    return [(item, address.version) for item, address in addressed if address]


def _addresses_in(tree: Tree) -> Iterator[Address]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            if not is_ignored(key):
                yield from _addresses_in([key, value])
    elif isinstance(tree, list):
        for item in tree:
            yield from _addresses_in(item)
    elif tree:
        for word in (word for pattern in _ADDRESS_LIKE for word in pattern.findall(tree)):
            with suppress(ValueError):
                yield ip_address(word)
