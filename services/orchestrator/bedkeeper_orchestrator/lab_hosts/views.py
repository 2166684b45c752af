"""Cuts what the lease service knows down to what one lab host may see."""

from collections.abc import Set

from bedkeeper.api.leases.v1.lease_pb2 import Freeze, Lease, LeasePart, Pin
from bedkeeper.api.leases.v1.lease_service_pb2 import ReadKeysResponse
from bedkeeper.api.orchestrator.v1.lab_host_service_pb2 import ReadLeasesResponse
from bedkeeper.contract.keys import ADDRESS, BED


def view_of(found: ReadKeysResponse, name: str, own_keys: Set[str]) -> ReadLeasesResponse:
    """A key that has been taken from the host stays in view while it has it pinned, so that it can finish there."""
    view = ReadLeasesResponse(read_at=found.read_at, hides_holders=found.hides_holders)
    view.keys.extend(
        state for state in found.keys if state.key in own_keys or any(pin.lab_host == name for pin in state.pins)
    )
    for state in view.keys:
        marks: list[Freeze | Pin] = [*state.freezes, *state.pins]
        for mark in marks:
            mark.ClearField("bed_key")
    visible = own_keys | {state.key for state in view.keys}
    view.leases.extend(_own_part(lease, visible) for lease in found.leases if not visible.isdisjoint(lease.keys))
    return view


def _own_part(lease: Lease, visible: Set[str]) -> Lease:
    part = Lease()
    part.CopyFrom(lease)
    part.keys[:] = [key for key in lease.keys if key in visible or key.startswith(ADDRESS)]
    part.ClearField("last_freeze")
    part.ClearField("process")
    part.ClearField("parts")
    own = {key for key in part.keys if key.startswith(BED)}
    beds = lease.parts or [LeasePart(label=lease.label, keys=lease.keys)]
    part.label = next((each.label for each in beds if not own.isdisjoint(each.keys)), "")
    return part
