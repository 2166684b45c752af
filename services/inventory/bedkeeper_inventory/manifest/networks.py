"""Reads a bed's `network` and `floating`, and a device's `management`.

Release 0.1.0 let a manifest use these keys for anything. So in one that it stored they have no effect.
"""

from collections import defaultdict
from dataclasses import replace
from ipaddress import ip_address

from bedkeeper.contract.keys import fold
from bedkeeper_inventory.addresses import Address
from bedkeeper_inventory.manifest.address_fields import read_address, read_interface
from bedkeeper_inventory.manifest.model import Device, Management, Manifest
from bedkeeper_inventory.manifest.nodes import Node
from bedkeeper_inventory.manifest.report import Report, quoted
from bedkeeper_inventory.manifest.values import read_host


def if_in_effect(node: Node) -> Node:
    """The value, or null in a file that predates it. In a stored file, a bad one withholds no device."""
    if node.report.predates_networks:
        if not node.is_null:
            node.warn(
                f"This very file was first published when {quoted(node.key)} had no effect, and so it still has none.",
                "Check what it means now, change anything in the file, even a comment, and publish again.",
            )
        return node.holding(None)
    return node.holding(node.value, Report(is_of_stored_file=True)) if node.report.is_of_stored_file else node


def read_network(node: Node) -> str:
    if (node := if_in_effect(node)).is_null or node.value == "":
        return ""
    problems, name = len(node.report.problems), node.name()
    if "@" in name:
        node.error(f"The name {quoted(name)} holds an '@'.", "Use another character, such as '-'.")
    return fold(name) if len(node.report.problems) == problems else ""


def read_floating(node: Node) -> dict[Address, Node]:
    """A prefix length is allowed, as that is how devices list them."""
    found = {}
    for item in if_in_effect(node).items():
        if (text := item.required("address")) and (address := _read_with_any_prefix(item, text).address) is not None:
            found[address] = item
    return found


def read_management(node: Node) -> Management:
    if not (text := (node := if_in_effect(node)).text()):
        return Management()
    if _address_or_none(text.split()[0].partition("/")[0]) is not None:
        return _read_with_any_prefix(node, text)
    host = read_host(node)
    return Management(host, _address_or_none(host))


def _address_or_none(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None


def _read_with_any_prefix(node: Node, text: str) -> Management:
    if "/" not in text and len(text.split()) == 1:
        address = read_address(node, text)
        return Management() if address is None else Management(str(address), address)
    interface = read_interface(node, 6 if ":" in text else 4)
    return Management(str(interface.address), interface.address, interface.subnet) if interface else Management()


def with_floating(manifest: Manifest) -> Manifest:
    """Tells each device which floating addresses a probe may find on it."""
    floating: dict[str, dict[Address, None]] = defaultdict(dict)
    for bed in manifest.beds.values():
        for device in bed.devices if bed.floating else ():
            floating[device.path].update(dict.fromkeys(bed.floating))
    if not floating:
        return manifest

    def told(devices: tuple[Device, ...]) -> tuple[Device, ...]:
        return tuple(replace(d, floating=tuple(floating[d.path])) if d.path in floating else d for d in devices)

    beds = {name: replace(bed, devices=told(bed.devices)) for name, bed in manifest.beds.items()}
    return replace(manifest, beds=beds, shared=told(manifest.shared))
