"""Sorts a gateway's export into what is a fact of the bed, and what is a guess or private to one host.

It reads the fields by which cexg marks a guess.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import ip_address

from bedkeeper.contract.keys import fold
from bedkeeper_inventory.addresses import Address, AddressSet, interval_of
from bedkeeper_inventory.manifest.model import Bed, Manifest
from bedkeeper_inventory.manifest.nodes import Fields, Node, field_name
from bedkeeper_inventory.manifest.trees import Tree

_FAMILIES = ("ipv4", "ipv6")
_DOCKER = "docker0"
# Docker's other networks and libvirt's. One of these can be a real network of the bed, unless several hosts have it.
_BRIDGES = re.compile(r"br-[0-9a-f]{12}|virbr[0-9]+")


@dataclass
class UntrustedParts:
    # In use, though the export gives no device and prefix for them that can be trusted.
    in_use: list[Address] = field(default_factory=list)
    # The folded names of the devices that the gateway could not probe.
    unprobed: set[str] = field(default_factory=set)

    def to_reserve(self, manifest: Manifest, bed: Bed) -> list[str]:
        subnets = AddressSet(map(interval_of, bed.subnets))
        free = (each for each in self.in_use if each in subnets and each not in manifest.never_handed_out(bed.network))
        return list(dict.fromkeys(map(str, free)))

    def drop_services_without_subnet(self, services: Node, bed: Bed) -> bool:
        """Drops the services whose subnet was only guessed, and says whether there were any."""
        if not isinstance(services.value, list):
            return False
        subnets, kept = AddressSet(map(interval_of, bed.subnets)), []
        for service in services.items():
            address = _address(_field(service.value, "ip"))
            if _name(_field(service.value, "host")) in self.unprobed and address and address not in subnets:
                service.warn(
                    f"The service at {address} is left out, as the subnet of its host is not known.",
                    "Give the host its address in the manifest, and import again.",
                )
            else:
                kept.append(service.value)
        has_dropped, services.value = len(kept) < len(services.value), kept
        return has_dropped


def remove_untrusted(export_fields: Fields, observation: Tree) -> UntrustedParts:
    """Takes the guesses and the private addresses out of the devices of `export_fields`."""
    untrusted = UntrustedParts()
    devices = export_fields["devices"].items() if isinstance(export_fields["devices"].value, list) else []
    listed_as_unprobed = set(map(_name, _texts(_field(observation, "unprobed_devices"))))
    hosts_with = Counter(address for device in devices for address in set(_addresses_of(device.value)))
    for device in devices:
        name = _name(_field(device.value, "name"))
        # The devices under test are listed as unprobed even when they have given their interfaces.
        if _field(device.value, "_mask_assumed") == "true" or (
            name in listed_as_unprobed and not _field(device.value, "interfaces")
        ):
            untrusted.unprobed.add(name)
            untrusted.in_use += _addresses_of(device.value)
            _drop_guess(device)
        else:
            _drop_private_bridges(device, hosts_with)
    untrusted.in_use += filter(None, map(_address, _texts(_field(observation, "unregistered_neighbours"))))
    return untrusted


def _drop_guess(device: Node) -> None:
    if isinstance(device.value, dict):
        for key in [key for key in device.value if field_name(key) in _FAMILIES]:
            del device.value[key]
        device.warn(
            f"The gateway could not probe {_field(device.value, 'name')}, so its addresses are not imported.",
            "Make it reachable and import again, or write them in the manifest.",
        )


def _drop_private_bridges(device: Node, hosts_with: Counter[Address]) -> None:
    if not isinstance(interfaces := _field(device.value, "interfaces"), dict):
        return
    for name, interface in list(interfaces.items()):
        private = set(_addresses_of(interface))
        if name == _DOCKER or (_BRIDGES.fullmatch(name) and any(hosts_with[each] > 1 for each in private)):
            del interfaces[name]
            for family in _FAMILIES:
                if isinstance(listed := _field(device.value, family), list):
                    listed[:] = [each for each in listed if _address(each) not in private]


def _field(mapping: Tree, name: str) -> Tree:
    if not isinstance(mapping, dict):
        return None
    return next((value for key, value in mapping.items() if field_name(key) == name), None)


def _name(tree: Tree) -> str:
    return fold(tree) if isinstance(tree, str) else ""


def _texts(tree: Tree) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif tree:
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _texts(item)


def _addresses_of(mapping: Tree) -> list[Address]:
    return [address for family in _FAMILIES for text in _texts(_field(mapping, family)) if (address := _address(text))]


def _address(tree: Tree) -> Address | None:
    """Without its prefix. What is no address is left for the manifest's reader to report."""
    try:
        return ip_address(tree.partition("/")[0].strip()) if isinstance(tree, str) else None
    except ValueError:
        return None
