"""Lays what probes have read, what upgrades have done, and which executors are certified, over a manifest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import TypeAlias

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.contract import keys
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.addresses import AddressSet, point
from bedkeeper_inventory.manifest.builds import Builds
from bedkeeper_inventory.manifest.model import Device, Manifest


class Kind(StrEnum):
    # A probe's readings.
    BUILD = auto()
    ADDRESSES = auto()
    # An upgrade may reach the device; it reached nothing after all; it succeeded.
    CHANGING = auto()
    UNCHANGED = auto()
    UPGRADED = auto()
    # A publish has said anew what is installed; has dropped the device; has added one whose build it may misstate.
    DECLARED = auto()
    DROPPED = auto()
    DOUBTED = auto()
    CERTIFIED = auto()


# Each ends the observation of a build that was made before it.
_ENDS_A_BUILD = (Kind.CHANGING, Kind.DECLARED, Kind.DOUBTED)
_DOUBTS = {
    Kind.CHANGING: "An upgrade may have reached it, and its build has not been read since.",
    Kind.DOUBTED: "It may be a renamed, moved or dropped device that was not known to carry its declared build.",
}

# A folded bed, "shared/" or an executor, and a folded device.
Place: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str
    device: str
    observation: Observation = field(default_factory=Observation)
    # Names one try at an upgrade.
    attempt: str = ""
    # For a reading: the version of the findings when the probes began.
    read_after: int | None = None
    serial: int = 0


# The latest of each kind.
Found: TypeAlias = Mapping[str, Finding]


def place_of(device: Device) -> Place:
    """The same through every bed that uses the device."""
    is_shared = device.key_prefix == keys.SHARED
    return keys.SHARED if is_shared else device.key_prefix.removeprefix(keys.BED).removesuffix("/"), fold(device.name)


def overtaking(kind: str) -> list[str]:
    """The kinds of finding that make a reading worthless if they come after its probes began."""
    return [kind, Kind.CHANGING] if kind == Kind.ADDRESSES else [kind, *_ENDS_A_BUILD]


def by_place(findings: Iterable[Finding]) -> dict[Place, Found]:
    found: dict[Place, dict[str, Finding]] = defaultdict(dict)
    for finding in findings:
        found[finding.subject, finding.device][finding.kind] = finding
    return dict(found)


def overlaid(manifest: Manifest, news: Mapping[Place, Found]) -> tuple[Manifest, bool]:
    """The manifest with all that is now known of some places, and whether that may change any plan."""
    pairs: list[tuple[Device, Device]] = []

    def updated(devices: Iterable[Device]) -> tuple[Device, ...]:
        both = [(d, observed(d, news[place_of(d)], manifest.builds) if place_of(d) in news else d) for d in devices]
        pairs.extend(both)
        return tuple(after for _, after in both)

    subjects = {subject for subject, _ in news}
    names = manifest.beds.keys() if keys.SHARED in subjects else subjects & manifest.beds.keys()
    beds = {name: replace(manifest.beds[name], devices=updated(manifest.beds[name].devices)) for name in names}
    claims = {name: found[Kind.CERTIFIED] for (name, _), found in news.items() if Kind.CERTIFIED in found}
    certified = manifest.certified.difference(claims) | {name for name, c in claims.items() if c.observation.values}
    known = replace(manifest, beds={**manifest.beds, **beds}, shared=updated(manifest.shared), certified=certified)
    if any(before.undeclared_addresses != after.undeclared_addresses for before, after in pairs):
        points = (point(address) for device in known.devices for address in device.undeclared_addresses)
        return replace(known, in_use=AddressSet((each, each) for each in points)), True
    changes_a_build = any((a.known_builds, a.build_doubt) != (b.known_builds, b.build_doubt) for a, b in pairs)
    return known, changes_a_build or certified != manifest.certified


def observed(device: Device, found: Found, builds: Builds) -> Device:
    def serial(kind: Kind) -> int:
        return found[kind].serial if kind in found else 0

    def reading(kind: Kind, *, is_ended: bool) -> Observation | None:
        if kind not in found or not found[kind].observation.values:
            return None
        copy = Observation(stale=is_ended)
        copy.MergeFrom(found[kind].observation)
        return copy

    last = max((Kind.BUILD, *_ENDS_A_BUILD), key=serial)
    is_upgraded = serial(Kind.UPGRADED) > max(serial(Kind.DECLARED), serial(Kind.DOUBTED))
    upgraded_to = found[Kind.UPGRADED].observation.values[0] if is_upgraded else ""
    build = reading(Kind.BUILD, is_ended=last != Kind.BUILD)
    addresses = reading(Kind.ADDRESSES, is_ended=serial(Kind.CHANGING) > serial(Kind.ADDRESSES))
    if build and not build.stale and (expected := upgraded_to or device.build):
        build.drift = not builds.family_of(fold(expected)).issuperset(map(fold, build.values))
    if addresses and not addresses.stale:
        addresses.drift = differ(addresses.values, device)
    # A seat whose build nobody has ever stated or read, such as a client's, goes on having no record.
    has_record = bool(device.build or build or Kind.DOUBTED in found)
    return replace(
        device,
        observed_build=build,
        observed_addresses=addresses,
        upgraded_to=upgraded_to,
        build_doubt=_DOUBTS.get(last, "") if has_record else "",
    )


def differ(addresses: Iterable[str], device: Device) -> bool:
    """From the declared ones. A reading need not give prefix lengths."""
    declared = {str(each.address): f"{each.address}/{each.subnet.prefixlen}" for each in device.interfaces}
    return {declared.get(value, value) for value in addresses} != set(declared.values())
