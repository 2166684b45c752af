"""Says what a new manifest changes."""

from collections.abc import Iterable, Iterator

from bedkeeper.api.inventory.v1.bed_pb2 import Access, Protocol
from bedkeeper.contract import keys
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.labels import label_texts
from bedkeeper_inventory.addresses import address_at, address_in
from bedkeeper_inventory.manifest.model import Bed, Manifest
from bedkeeper_inventory.manifest.report import Report


def changes(before: Bed | None, after: Bed) -> list[str]:
    """A line for each statement about the bed that went or came."""
    old, new = dict.fromkeys(_statements(before) if before else ()), dict.fromkeys(_statements(after))
    return [f"- {line}" for line in old if line not in new] + [f"+ {line}" for line in new if line not in old]


def _statements(bed: Bed) -> Iterator[str]:
    yield f"bed {bed.name}"
    for device in bed.devices:
        yield f"device {device.name}: {device.type}, {word_for(Access, device.access)}"
        yield from (f"address of {device.name}: {i.address}/{i.subnet.prefixlen}" for i in device.interfaces)
        for port in device.ports:
            link, vlan = f", link {port.link}" * bool(port.link), f", vlan {port.vlan}" * bool(port.vlan)
            addresses = "".join(f", {each.address}" for each in port.interfaces)
            yield f"interface of {device.name}: {port.name}{addresses}{link}{vlan}"
        if (management := device.management).host:
            prefix = f"/{management.subnet.prefixlen}" if management.subnet else ""
            yield f"management of {device.name}: {management.host}{prefix}"
        yield from (f"channel of {device.name}: {channel}" for channel in device.channels)
        yield from (f"label of {device.name}: {name}={value}" for name, value in label_texts(device.labels).items())
        details = {"product": device.product, "build": device.build, "base": device.base}
        yield from (f"{name} of {device.name}: {value}" for name, value in details.items() if value)
    for service in bed.services:
        yield f"service on {service.host}: {word_for(Protocol, service.protocol)} {service.address} port {service.port}"
    yield from (f"reserved {address_at(first)}-{address_at(last)}" for first, last in bed.reserved)
    yield from (f"label {name}={value}" for name, value in label_texts(bed.labels).items())
    yield from (f"floating {address}" for address in bed.floating)
    if bed.network:
        yield f"network {bed.network}"
    if bed.executor:
        yield f"executor {bed.executor}"


def warn_of_held_keys(manifest: Manifest, held: Iterable[str], report: Report) -> None:
    for key in held:
        if key.startswith(keys.DEVICES) and key not in manifest.device_keys:
            report.warn(
                "",
                f"{key} is held, frozen or pinned, and this manifest lacks it. That goes on.",
                "Until it is released or thawed, a manifest that adds any device is refused, as it could be this one.",
            )
        elif (address := address_in(key)) and address in manifest.never_handed_out(keys.network_of(key)):
            report.warn(
                "",
                f"{address} is held, and this manifest uses or reserves it. Its lease goes on.",
                "Do not put it on a device until that lease has ended.",
            )
