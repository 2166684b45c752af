"""Reads how a broker reaches a device."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from itertools import pairwise

from bedkeeper.api.inventory.v1 import instrument_pb2 as api
from bedkeeper.api.inventory.v1.instrument_pb2 import Instrument, Resource
from bedkeeper.contract.durations import parse_duration
from bedkeeper.contract.keys import BED, fold
from bedkeeper.contract.limits import DEFAULT_REPLY_TIMEOUT, LONGEST_TIMEOUT
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import InvalidArgument
from bedkeeper_inventory.manifest.model import Device, place_of
from bedkeeper_inventory.manifest.nodes import Fields, Node
from bedkeeper_inventory.manifest.report import quoted
from bedkeeper_inventory.manifest.typed_secrets import refuse_passwords

_KINDS = ("visa", "serial", "can")
# Each key's field of the resource, and the values that it takes.
_SERIAL_CHOICES: dict[str, tuple[str, dict[str, object]]] = {
    "data_bits": ("data_bits", {"7": 7, "8": 8}),
    "stop_bits": ("stop_bits", {"1": 1, "2": 2}),
    "parity": ("parity", {"none": 0, "odd": api.PARITY_ODD, "even": api.PARITY_EVEN}),
    "flow_control": (
        "flow_control",
        {"none": 0, "rtscts": api.FLOW_CONTROL_RTS_CTS, "xonxoff": api.FLOW_CONTROL_XON_XOFF},
    ),
}
_CHOICES: dict[str, tuple[str, dict[str, object]]] = _SERIAL_CHOICES | {
    "termination": ("termination", {"lf": "\n", "crlf": "\r\n", "cr": "\r", "none": ""}),
    "protocol": ("is_not_scpi", {"scpi": False, "text": True}),
    "writes": ("answers_writes", {"silent": False, "answered": True}),
}
_KEYS = ("broker", *_KINDS, "baud", "bitrate", "channel", "ids", *_CHOICES, "timeout", "reads")
_LAST_FRAME_ID = 0x1FFFFFFF
_RANGE = re.compile(r"0x([0-9a-f]{1,8})\s*-\s*0x([0-9a-f]{1,8})", re.IGNORECASE)


def read_connection(node: Node, safe_state: list[str], channels: tuple[str, ...]) -> dict[str, Instrument]:
    """By folded channel, or under "" if the device has none. Keys, names and access are left for the caller."""
    if not node.report.is_of_stored_file and refuse_passwords(node):
        return {}
    if not (fields := node.fields(_KEYS)):
        return {}
    if sum(bool(fields[kind].text()) for kind in _KINDS) != 1:
        node.error("A connection has exactly one of visa, serial and can.", "Name the resource that the broker opens.")
        return {}
    resource = Resource(speed=_speed(fields["bitrate" if fields["can"].text() else "baud"]))
    setattr(resource, kind := next(kind for kind in _KINDS if fields[kind].text()), fields[kind].text())
    resource.termination = "\n"
    for key, (name, choices) in _CHOICES.items():
        if fields[key].text() and (chosen := fields[key].choice(key.replace("_", " "), choices)) is not None:
            setattr(resource, name, chosen)
            if key in _SERIAL_CHOICES and not (resource.serial or resource.visa.upper().startswith("ASRL")):
                fields[key].error(f"Only a serial line has {key}.", "Remove it, or name a serial port.")
    shared = Instrument(
        broker=fold(fields["broker"].required("broker")),
        resource=resource,
        reads=[item.required("command") for item in fields["reads"].items()],
        timeout=to_duration(_timeout(fields["timeout"])),
    )
    instruments = {}
    for channel in channels or ("",):
        instruments[fold(channel)] = instrument = Instrument()
        instrument.CopyFrom(shared)
        instrument.safe_state.extend(command.replace("{channel}", channel) for command in safe_state)
        if resource.can:
            _read_can(instrument, fields, channel)
    _require_distinct_frame_ids(list(instruments.values()), node)
    return instruments


def require_own_resources(declared: Iterable[tuple[Device, Node]]) -> None:
    """Reports each device whose resource is another's too. Devices may share a CAN bus if their frame ids differ."""
    users: dict[str, list[tuple[int, int, Device, Node]]] = defaultdict(list)
    for device, node in declared:
        for each in device.instruments.values():
            users[place_of(each)].append((each.first_frame_id, each.last_frame_id, device, node))
    conflicts: dict[Node, Device] = {}
    for sharing in users.values():
        sharing.sort(key=lambda user: user[0])
        _, reach, earlier, earlier_node = sharing[0]
        for first, last, device, node in sharing[1:]:
            if first <= reach and node is not earlier_node:
                conflicts.setdefault(earlier_node, device)
                conflicts.setdefault(node, earlier)
            if last > reach:
                reach, earlier, earlier_node = last, device, node
    for node, other in conflicts.items():
        node.child("connection").error(
            f"Its connection reaches the same instrument as that of {other.path.removeprefix(BED)}.",
            "Correct one, or declare the instrument once in shared. On one CAN bus, give each device its own ids.",
        )


def _read_can(instrument: Instrument, fields: Fields, channel: str) -> None:
    instrument.resource.can_channel = _of_channel(fields["channel"], channel).required("bus's channel")
    instrument.last_frame_id = _LAST_FRAME_ID
    if not (typed := (ids := _of_channel(fields["ids"], channel)).text()):
        return
    if (found := _RANGE.fullmatch(typed)) and int(found[1], 16) <= int(found[2], 16) <= _LAST_FRAME_ID:
        instrument.first_frame_id, instrument.last_frame_id = int(found[1], 16), int(found[2], 16)
    else:
        ids.error(f"{quoted(typed)} is not a range of frame ids.", "Write it like 0x100-0x1FF.")


def _of_channel(node: Node, channel: str) -> Node:
    """A value is for every channel, and a mapping has one for each."""
    if not isinstance(node.value, dict):
        return node
    return next((entry for entry in node.entries() if fold(entry.key) == fold(channel)), node.child(channel))


def _require_distinct_frame_ids(instruments: list[Instrument], node: Node) -> None:
    id_ranges = sorted(
        (i.resource.can_channel, i.first_frame_id, i.last_frame_id) for i in instruments if i.resource.can_channel
    )
    if any(one[0] == other[0] and one[2] >= other[1] for one, other in pairwise(id_ranges)):
        node.error("Two channels have the same frame ids on one bus.", "Give each its own channel, or its own ids.")


def _speed(node: Node) -> int:
    if re.fullmatch("[0-9]{0,9}", typed := node.text()):
        return int(typed or 0)
    node.error(f"{quoted(typed)} is not a speed.", "Write a whole number, such as 9600.")
    return 0


def _timeout(node: Node) -> timedelta:
    try:
        timeout = parse_duration(node.text()) if node.text() else DEFAULT_REPLY_TIMEOUT
        if timedelta() < timeout <= LONGEST_TIMEOUT:
            return timeout
        node.error("This timeout is out of range.", "Give one of at most 10m.")
    except InvalidArgument as error:
        node.error(error.message, "Give a timeout such as 5s.")
    return DEFAULT_REPLY_TIMEOUT
