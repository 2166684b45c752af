"""What a device's facts say of its build."""

from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.contract.keys import fold


def builds_on(device: Device) -> list[str]:
    """An observation outranks the declaration. Empty if it has no record, or its build is unknown."""
    if device.observed_build.values and not device.observed_build.stale:
        return list(device.observed_build.values)
    return [device.build] if device.build and not device.build_doubt else []


def base_of(build: str, device: Device) -> str:
    """The folded name that one of the device's builds is matched by."""
    return fold((build == device.build and device.base) or build)
