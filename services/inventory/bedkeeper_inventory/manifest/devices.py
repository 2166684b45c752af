"""Reads devices, and the shared ones that a bed uses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_EXCLUSIVE, Access
from bedkeeper.contract.device_types import standard_type
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.keys import fold
from bedkeeper.contract.labels import Labels
from bedkeeper_inventory.addresses import Address
from bedkeeper_inventory.manifest.connections import read_connection
from bedkeeper_inventory.manifest.interfaces import read_device_addresses
from bedkeeper_inventory.manifest.model import Device, network_type_near
from bedkeeper_inventory.manifest.networks import read_management
from bedkeeper_inventory.manifest.nodes import Fields, Names, Node, nearest
from bedkeeper_inventory.manifest.report import quoted

DEVICE_KEYS = (
    *("name", "type", "ipv4", "ipv6", "interfaces", "management", "product", "installed"),
    *("channels", "access", "connection", "safe_state", "labels"),
)
# Read later, in agents.py, and never taken from a gateway's export. The last two are there to be refused.
WAYS_IN = ("ssh", "console", "power")
DEVICE_AGENT_KEYS = (
    *("agent", "platform", "ssh", "console", "power", "probes", "error_pattern", "health", "reset"),
    *("check_time_limit", "reset_time_limit", "reset_reboot_wait"),
    *("password", "private_key"),
)
_ACCESS = {word.replace("_", "-"): value for word, value in words_of(Access).items()}


@dataclass(frozen=True)
class DeclaredDevice:
    """A device, and where the file declares it and each of its addresses."""

    device: Device
    node: Node
    addresses: Mapping[Address, Node]
    # An address could not be read, so nothing can be said to lie outside this device's subnets.
    incomplete: bool
    fields: Fields


def read_labels(node: Node) -> Labels:
    names = Names("label")
    named = ((entry.child("", entry.key).literal(), entry) for entry in node.entries())
    return {name: _label_value(entry) for name, entry in named if names.is_new(name, entry)}


def _label_value(node: Node) -> str | tuple[str, ...]:
    return tuple(item.literal() for item in node.items()) if isinstance(node.value, list) else node.literal()


def read_devices(node: Node, key_prefix: str, names: Names) -> list[DeclaredDevice]:
    return [_read_device(item, key_prefix, names) for item in node.items() if item.is_mapping("a device")]


def _read_device(node: Node, key_prefix: str, names: Names) -> DeclaredDevice:
    fields = node.fields(DEVICE_KEYS, set_aside=DEVICE_AGENT_KEYS)
    name = fields["name"].name()
    names.is_new(name, fields["name"])
    device_type = standard_type(fields["type"].required("type"))
    if meant := network_type_near(device_type):
        fields["type"].warn(
            f"The type {quoted(device_type)} is only a label: it gives no listener, trigger or backend.",
            f"Did you mean {meant!r}?",
        )
    addresses = read_device_addresses(fields)
    installed = fields["installed"].fields(("build", "base"))
    build, base = installed["build"].text(), installed["base"].text()
    if base and not build:
        installed["base"].warn("A base without a build is no record of what is installed.", "Add the build.")
    channels = Names("channel")
    access = fields["access"].choice("access", _ACCESS) if fields["access"].text() else None
    own_channels = tuple(each for item in fields["channels"].items() if channels.is_new(each := item.name(), item))
    safe_state = [command.required("command") for command in fields["safe_state"].items()]
    device = Device(
        name=name,
        type=device_type,
        product=fields["product"].text(),
        build=build,
        base=base if build else "",
        interfaces=tuple(addresses.interfaces.values()),
        mentioned=addresses.mentioned,
        ports=tuple(addresses.ports),
        management=read_management(fields["management"]),
        channels=own_channels,
        access=access or ACCESS_EXCLUSIVE,
        labels=read_labels(fields["labels"]),
        key_prefix=key_prefix,
        instruments=read_connection(fields["connection"], safe_state, own_channels),
    )
    return DeclaredDevice(device, node, addresses.nodes, addresses.incomplete, fields)


def read_uses(node: Node, shared: Mapping[str, DeclaredDevice], names: Names) -> list[DeclaredDevice]:
    """Each shared device that is named, whole or by channel, with only those channels."""
    used: dict[str, tuple[Node, set[str]]] = {}
    for item in node.items():
        name, by_channel, channel = (fold(part) for part in item.required("device").partition("/"))
        if name not in shared:
            if name:
                item.error(
                    f"No shared device is called {quoted(name)}.", f"{nearest(name, shared)}Declare it in shared."
                )
            continue
        device = shared[name].device
        channels = {fold(each) for each in device.channels}
        if by_channel and channel not in channels:
            known = f"Its channels are {', '.join(device.channels)}." if channels else "Name it whole: it has none."
            item.error(f"{device.name} has no channel {quoted(channel)}.", known)
        elif name in used or names.is_new(device.name, item):
            used.setdefault(name, (item, set()))[1].update({channel} if by_channel else channels)
    return [_narrowed(shared[name], item, channels) for name, (item, channels) in used.items()]


def _narrowed(whole: DeclaredDevice, use: Node, channels: set[str]) -> DeclaredDevice:
    device = replace(whole.device, channels=tuple(each for each in whole.device.channels if fold(each) in channels))
    return replace(whole, device=device, addresses=dict.fromkeys(whole.addresses, use))
