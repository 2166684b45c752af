"""What the hub and a lab host must agree on about an assignment."""

from bedkeeper.api.inventory.v1.assignment_pb2 import Assignment


def keys_of(assignment: Assignment) -> frozenset[str]:
    """The keys of the devices and instruments that the lab host serves."""
    devices = [*(device for bed in assignment.beds for device in bed.devices), *assignment.shared]
    served = (key for device in devices if device.facts.agent == assignment.agent for key in device.facts.keys)
    return frozenset((*served, *(instrument.key for instrument in assignment.instruments)))
