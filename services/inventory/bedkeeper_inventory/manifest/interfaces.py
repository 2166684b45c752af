"""Reads a device's addresses: those that it lists, and those of its named `interfaces`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

from bedkeeper_inventory.addresses import Address
from bedkeeper_inventory.manifest.address_fields import read_interface
from bedkeeper_inventory.manifest.model import Interface
from bedkeeper_inventory.manifest.nodes import Fields, Node, is_ignored
from bedkeeper_inventory.manifest.trees import Tree

_INTERFACE_KEYS = ("name", "ipv4", "ipv6", "link", "vlan")
_ADDRESS_LIKE = (re.compile(r"\d+(?:\.\d+){3}", re.ASCII), re.compile(r"[0-9a-fA-F:]+"))


@dataclass
class DeviceAddresses:
    interfaces: dict[Address, Interface] = field(default_factory=dict)
    # Where each is first declared.
    nodes: dict[Address, Node] = field(default_factory=dict)
    # Addresses that stand under `interfaces` in some other form.
    mentioned: tuple[Address, ...] = ()
    # Some address could not be read.
    incomplete: bool = False

    def read(self, node: Node, version: int, *, may_repeat: bool) -> None:
        if (interface := read_interface(node, version)) is None:
            self.incomplete = True
            return
        address, first = interface.address, self.nodes.setdefault(interface.address, node)
        if self.interfaces.setdefault(address, interface) != interface and may_repeat:
            node.error(f"{address} has another prefix length at {first.pointer}.", "Give both the same one.")
        elif first is not node and not may_repeat:
            node.error(f"{address} is on this device twice, also at {first.pointer}.", "Remove one of them.")


def read_device_addresses(device: Fields) -> DeviceAddresses:
    found = DeviceAddresses()
    for node, version in _listed(device):
        found.read(node, version, may_repeat=False)
    if (interfaces := device["interfaces"]).is_null:
        return found
    for interface in interfaces.entries() if isinstance(interfaces.value, dict) else interfaces.items():
        if not is_ignored(interface.key):
            # An export lists each address twice: for the device, and for its interface.
            for node, version in _addresses_of(interface):
                found.read(node, version, may_repeat=True)
    found.mentioned = tuple(dict.fromkeys(a for a in _addresses_in(interfaces.value) if a not in found.interfaces))
    return found


def _listed(fields: Fields) -> list[tuple[Node, int]]:
    return [(item, version) for version in (4, 6) for item in fields[f"ipv{version}"].items()]


def _addresses_of(interface: Node) -> list[tuple[Node, int]]:
    if isinstance(interface.value, dict):
        return _listed(interface.fields(_INTERFACE_KEYS))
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
