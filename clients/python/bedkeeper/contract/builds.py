"""What a device's facts say of its build."""

from collections.abc import Collection, Sequence

from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.contract.device_types import LOAD_BALANCER, NETWORK_TYPES
from bedkeeper.contract.keys import fold


def builds_on(device: Device) -> list[str]:
    """An observation outranks the declaration. Empty if it has no record, or its build is unknown."""
    if device.observed_build.values and not device.observed_build.stale:
        return list(device.observed_build.values)
    return [device.build] if device.build and not device.build_doubt else []


def base_of(build: str, device: Device) -> str:
    """The folded name that one of the device's builds is matched by."""
    return fold((build == device.build and device.base) or build)


def judged_kinds(kinds: Collection[str], *, recorded: set[str], declared: set[str]) -> set[str]:
    """The folded device types that a bed's build is judged on, of which some have a build on record or declared."""
    if LOAD_BALANCER in kinds:
        return {LOAD_BALANCER}
    # A power supply has no build, and must not turn the match of the device that it powers into "no record". Nor must
    # a client's kernel, which a probe has merely read, turn it into a mismatch.
    return (recorded - (set(NETWORK_TYPES) - declared)) or recorded or set(kinds)


def judged_devices(devices: Sequence[Device], *, probed: Collection[str] = ()) -> list[Device]:
    """`probed` has the folded names of those whose build is about to be on record."""
    recorded = [each for each in devices if builds_on(each) or each.build_doubt or fold(each.name) in probed]
    kinds = judged_kinds(
        {fold(each.type) for each in devices},
        recorded={fold(each.type) for each in recorded},
        declared={fold(each.type) for each in devices if each.build},
    )
    return [each for each in devices if fold(each.type) in kinds]
