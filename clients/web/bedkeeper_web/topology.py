"""Lays a bed out as a picture: devices in a row, each subnet a line below them, and each address a dot on its line.

A link is a line too, with a dot for each of its ports.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import TypeAlias

from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts, Device
from bedkeeper.contract.builds import builds_on

_LETTER = 7.4  # The width of one, in the picture's monospace font.
_NARROWEST_BOX, _GAP, _WIRE_GAP = 120, 16, 12
_BOX_TOP, _BOX_HEIGHT = 6, 62
_LINE, _ROW_PADDING = 15, 22

# By device and then by subnet: each address, with "listener", "blind", "back end", "management" or nothing.
_Addresses: TypeAlias = dict[str, dict[str, list[tuple[str, str]]]]


@dataclass(frozen=True)
class Box:
    device: Device
    build: str
    x: float
    y: float
    width: float
    height: float = _BOX_HEIGHT


@dataclass(frozen=True)
class Dot:
    """A device on a subnet."""

    x: float
    y: float
    # Clear of the device's other wires.
    label_x: float
    addresses: list[tuple[str, str]]

    @property
    def role(self) -> str:
        return next((role for _, role in self.addresses if role), "")


@dataclass(frozen=True)
class Bus:
    # A subnet, or "link NAME".
    name: str
    y: float
    dots: list[Dot]
    is_link: bool = False


@dataclass(frozen=True)
class Picture:
    width: float
    height: float
    boxes: list[Box]
    buses: list[Bus]
    # By device, for the table that says the same.
    addresses: dict[str, list[tuple[str, str]]]


def picture_of(facts: BedFacts) -> Picture:
    roles = {(each.device, each.address): "back end" for each in facts.backends}
    roles |= {(each.device, each.address): "blind" for each in facts.blind}
    roles |= {(each.device, each.address): "listener" for each in facts.listeners}
    roles |= {(each.name, each.management): "management" for each in facts.devices}
    addresses: _Addresses = {device.name: {} for device in facts.devices}
    for subnet in facts.subnets:
        for each in subnet.members:
            role = roles.get((each.device, each.address), "")
            addresses[each.device].setdefault(subnet.subnet, []).append((each.address, role))
    listed = {device: list(chain(*found.values())) for device, found in addresses.items()}
    links = {f"link {link.name}": link for link in facts.links}
    for line, link in links.items():
        for end in link.ends:
            port = end.interface + (f" VLAN {end.vlan}" if end.vlan else "")
            addresses[end.device].setdefault(line, []).append((port, ""))

    lines = [*(subnet.subnet for subnet in facts.subnets), *links]
    margin = _LETTER * max(map(len, lines), default=0) + _GAP
    boxes = list(_boxes(facts, addresses, margin))
    wires = {box.device.name: count(1) for box in boxes}
    buses, y = [], _BOX_TOP + _BOX_HEIGHT
    for line in lines:
        members = [(box, found) for box in boxes if (found := addresses[box.device.name].get(line))]
        y += _ROW_PADDING + _LINE * max([len(found) for _, found in members], default=0)
        dots = [
            Dot(box.x + _WIRE_GAP * next(wires[box.device.name]), y, _label_x(box, addresses), found)
            for box, found in members
        ]
        buses.append(Bus(line, y, dots, line in links))
    return Picture(boxes[-1].x + boxes[-1].width + _GAP if boxes else 0, y + _GAP, boxes, buses, listed)


def _boxes(facts: BedFacts, addresses: _Addresses, x: float) -> Iterator[Box]:
    for device in sorted(facts.devices, key=lambda each: not addresses[each.name]):
        labels = [f"{address} {role}" for found in addresses[device.name].values() for address, role in found]
        wires = _WIRE_GAP * (len(addresses[device.name]) + 1)
        texts = (device.name, device.type, _present_build(device))
        width = max(_NARROWEST_BOX, _LETTER * max(map(len, texts)) + 2 * _WIRE_GAP)
        width = round(max([width, *(wires + _LETTER * len(label) for label in labels)]))
        yield Box(device, _present_build(device), round(x), _BOX_TOP, width)
        x += width + _GAP


def _present_build(device: Device) -> str:
    return "build unknown" if device.build_doubt else ", ".join(builds_on(device))


def _label_x(box: Box, addresses: _Addresses) -> float:
    return box.x + _WIRE_GAP * (len(addresses[box.device.name]) + 1)
