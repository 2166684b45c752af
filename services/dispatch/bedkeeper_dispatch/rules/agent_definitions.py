"""The definition of a gateway that an agent runs. Nobody writes one: it follows from the manifest."""

from collections.abc import Collection
from typing import Any

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed, AssignedDevice
from bedkeeper.api.inventory.v1.bed_pb2 import Booking
from bedkeeper.contract.agent_gateways import gateway_path
from bedkeeper.contract.keys import fold
from bedkeeper_definitions.files import template, tree_of
from bedkeeper_definitions.model import JOB_BUILD, SEAT_ADDRESSES
from bedkeeper_dispatch.rules.lifecycle import CHANGES

# The exit code of a change whose device did not come back from its reboot. It needs no freeze on an agent's bed, which
# is checked before anyone else gets it.
_NOT_BACK = 3


def agent_definition(agent: str, premises: Any) -> Any:
    """What all of an agent's gateways have in common, as a tree."""
    tree = tree_of(template("bedkeeper"))
    del tree["credential"], tree["probe"]["bind"]["device_index"]
    # By name, since a new manifest may give an index to another device while a job reads.
    tree["probe"]["bind"]["device"] = "device"
    return tree | {"agent": agent, "target": f"https://{agent}/", "probes": {}, "premises": premises}


def bed_definition(
    common: Any, bed: AssignedBed, order: api.Order, booking: Booking, lease_keys: Collection[str]
) -> Any:
    """It reaches only the lease's devices. Raises ValueError for an upgrade that cannot keep to them."""
    known = {fold(device.name) for device in booking.facts.devices}
    held = [
        device
        for device in bed.devices
        if fold(device.facts.name) in known and device.facts.keys and set(device.facts.keys) <= set(lease_keys)
    ]
    seated = [each for each in held if each.HasField("ssh") and each.facts.name not in order.skipped_devices]
    change = common["change"]
    if order.kind in CHANGES:
        change = change | {"arguments": {"devices": _changed(bed, order.change or change["upgrade"], held)}}
        change["settled_codes"] = [*change["settled_codes"], _NOT_BACK]
    return common | {
        "target": common["target"].rstrip("/") + gateway_path(bed.name),
        "seats": [_seat(index, device) for index, device in enumerate(seated)],
        "change": change,
        "changes": sorted(bed.changes),
    }


def _changed(bed: AssignedBed, name: str, held: list[AssignedDevice]) -> list[str]:
    if name not in bed.changes:
        raise ValueError(
            f"The class of change {name!r} is not approved. An admin adds it to the bed's changes in the manifest."
        )
    devices = list(bed.changes[name].devices)
    if others := set(devices) - {each.facts.name for each in held}:
        raise ValueError(f"The lease does not cover {min(others)}, which the change {name} goes to. Book it too.")
    return devices


def _seat(index: int, device: AssignedDevice) -> dict[str, Any]:
    probes = {"build": (device.build_probe, JOB_BUILD), "addresses": (device.address_probe, SEAT_ADDRESSES)}
    own = {
        name: {"command": probe.command, "pattern": probe.pattern, "expect": expect}
        for name, (probe, expect) in probes.items()
        if probe.command
    }
    return {"index": index, "device": device.facts.name, "own_probes": own}
