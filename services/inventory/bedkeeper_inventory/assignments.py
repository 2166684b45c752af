"""Each agent's part of a manifest."""

import hashlib
from collections import defaultdict

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedBed, AssignedDevice, Assignment
from bedkeeper.api.inventory.v1.bed_pb2 import Backend
from bedkeeper_inventory.facts import device_message
from bedkeeper_inventory.manifest.model import Bed, Device, Manifest


def assignments_of(manifest: Manifest) -> dict[str, Assignment]:
    """By agent. Nothing that is withheld can be reached through one."""
    found: dict[str, Assignment] = defaultdict(Assignment)
    for bed in manifest.beds.values():
        if bed.agent:
            found[bed.agent].beds.append(_assigned_bed(bed))
    for device in manifest.shared:
        if device.agent:
            found[device.agent].shared.append(_assigned_device(device, device.agent))
    for instrument in {each.key: each for each in manifest.instruments.values()}.values():
        if instrument.key not in manifest.withheld:
            found[instrument.broker].instruments.append(instrument)
    return {agent: sealed(agent, assignment) for agent, assignment in found.items()}


def sealed(agent: str, assignment: Assignment) -> Assignment:
    """Gives it its agent's name and its digest."""
    assignment.agent = agent
    assignment.digest = hashlib.sha256(assignment.SerializeToString(deterministic=True)).hexdigest()
    return assignment


def _assigned_bed(bed: Bed) -> AssignedBed:
    return AssignedBed(
        name=bed.name,
        devices=[_assigned_device(device, bed.agent) for device in bed.devices],
        services=[
            Backend(device=s.host, address=str(s.address), protocol=s.protocol, port=s.port) for s in bed.services
        ],
        changes=bed.changes,
        runner=bed.runner,
        executor=bed.executor,
        network=bed.network,
    )


def _assigned_device(device: Device, agent: str) -> AssignedDevice:
    assigned = AssignedDevice(facts=device_message(device), path=device.path)
    if device.served and device.agent == agent and not device.withheld:
        assigned.MergeFrom(device.served)
    return assigned
