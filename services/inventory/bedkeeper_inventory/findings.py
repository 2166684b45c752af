"""Lays what probes have read, and which executors are certified, over a manifest."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.keys import fold
from bedkeeper_inventory.manifest.model import Device, Manifest


class Kind(StrEnum):
    BUILD = auto()
    ADDRESSES = auto()
    CHANGING = auto()
    DECLARED = auto()
    CERTIFIED = auto()


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str
    device: str
    observation: Observation
    serial: int = 0


def after_publish(before: Manifest, after: Manifest) -> list[Finding]:
    installed = {(name, fold(d.name)): (d.build, d.base) for name, bed in before.beds.items() for d in bed.devices}
    return [
        Finding(Kind.DECLARED, name, fold(device.name), Observation())
        for name, bed in after.beds.items()
        for device in bed.devices
        if installed.get((name, fold(device.name))) not in (None, (device.build, device.base))
    ]


def overlaid(manifest: Manifest, latest: Iterable[Finding]) -> Manifest:
    by_bed: dict[str, dict[tuple[str, str], Finding]] = defaultdict(dict)
    certified = set()
    for finding in latest:
        if finding.kind != Kind.CERTIFIED:
            by_bed[finding.subject][finding.device, finding.kind] = finding
        elif finding.observation.values:
            certified.add(finding.subject)
    observed = {
        name: replace(bed, devices=tuple(_observed(device, found, manifest) for device in bed.devices))
        for name, found in by_bed.items()
        if (bed := manifest.beds.get(name))
    }
    return replace(manifest, beds={**manifest.beds, **observed}, certified=frozenset(certified))


def _observed(device: Device, found: dict[tuple[str, str], Finding], manifest: Manifest) -> Device:
    def latest(kind: Kind) -> Observation | None:
        if (finding := found.get((fold(device.name), kind))) is None:
            return None
        ending = (Kind.CHANGING, Kind.DECLARED) if kind == Kind.BUILD else (Kind.CHANGING,)
        changes = [found.get((fold(device.name), each)) for each in ending]
        finding.observation.stale = any(change and change.serial > finding.serial for change in changes)
        return finding.observation

    build, addresses = latest(Kind.BUILD), latest(Kind.ADDRESSES)
    if build and not build.stale and device.build:
        build.drift = not manifest.builds.family_of(fold(device.build)).issuperset(map(fold, build.values))
    if addresses and not addresses.stale:
        declared = {str(each.address): f"{each.address}/{each.subnet.prefixlen}" for each in device.interfaces}
        addresses.drift = {declared.get(value, value) for value in addresses.values} != set(declared.values())
    return replace(device, observed_build=build, observed_addresses=addresses)
