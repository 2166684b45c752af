"""Turns a lab host's report of a claim into what the inventory and the lease service need."""

from collections.abc import Iterator

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, Assignment
from bedkeeper.api.inventory.v1.bed_service_pb2 import RecordFindingsRequest
from bedkeeper.api.leases.v1.fitness_pb2 import ClaimResult
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReportClaimRequest
from bedkeeper.contract.keys import BED, bed_of


def _own_devices(assignment: Assignment, key: str) -> Iterator[AssignedDevice]:
    in_beds = (device for bed in assignment.beds for device in bed.devices)
    return (device for device in (in_beds if key.startswith(BED) else assignment.shared) if key in device.facts.keys)


def observations_in(
    report: ReportClaimRequest, assignment: Assignment
) -> tuple[RecordFindingsRequest, list[ClaimResult]]:
    """The observations are those of one unit, and only of devices that are still the lab host's."""
    observed, results = RecordFindingsRequest(), []
    for each in report.devices:
        results.append(result := ClaimResult())
        result.CopyFrom(each.result)
        key = result.keys[0] if result.keys else ""
        device, bed = next(_own_devices(assignment, key), None), bed_of(key) if key.startswith(BED) else ""
        if device is None or (observed.ListFields() and observed.bed != bed):
            # The inventory has not heard of what was read, so no address may be freed on the strength of it.
            result.has_read_addresses = False
            continue
        observed.bed, name = bed, device.facts.name
        if not bed:
            observed.shared_devices.append(name)
        if each.builds:
            observed.builds[name].values.extend(each.builds)
        if result.has_read_addresses:
            observed.addresses[name].values.extend(result.addresses)
        result.has_read_addresses |= not device.HasField("address_probe")
    return observed, results
