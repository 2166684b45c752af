"""Adds observations to a manifest: what probes read, what upgrades did, what is certified and who is absent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum, auto
from typing import TypeAlias

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.contract import keys
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.addresses import AddressSet, address_number
from bedkeeper_inventory.manifest.builds import Builds
from bedkeeper_inventory.manifest.model import Device, Manifest, Probed
from bedkeeper_inventory.policy.membership import pools_by_bed
from bedkeeper_inventory.policy.model import Policy


class Kind(StrEnum):
    # A probe's observations.
    BUILD = auto()
    ADDRESSES = auto()
    # In order: an upgrade may reach the device, it turned out to reach nothing, and it succeeded.
    CHANGING = auto()
    UNCHANGED = auto()
    UPGRADED = auto()
    # In order: a publish changed `installed`, dropped the device, and added a device whose build may be misstated.
    DECLARED = auto()
    DROPPED = auto()
    DOUBTED = auto()
    # A publish changed a device's SSH login or its agent. Its values are the device's path and its new endpoint.
    LOGIN = auto()
    CERTIFIED = auto()
    # Of an agent. It has a value while the agent is absent, and the time at which that was last seen.
    ABSENT = auto()
    # Of a bed whose gateway runs alone. Its probes have a value if one could not reach a device.
    PROBED = auto()
    # The first of its failures in a row, and the end of the time for which the last one has it passed over.
    FAILING = auto()
    RETRY_DUE = auto()
    # Of the lab. Its value is the policy that was published, so that a version of the observations names that too.
    POLICY = auto()


# Each ends the observation of a build that was made before it.
_ENDS_A_BUILD = (Kind.CHANGING, Kind.DECLARED, Kind.DOUBTED)
_DOUBTS = {
    Kind.CHANGING: "An upgrade may have reached it, and its build has not been read since.",
    Kind.DOUBTED: "It may be a renamed, moved or dropped device that was not known to carry its declared build.",
}

# The subject (a folded bed name, "shared/", an executor or an agent) and the folded device name.
DeviceId: TypeAlias = tuple[str, str]
THE_LAB: DeviceId = ("/lab", "")


@dataclass(frozen=True)
class ObservationRecord:
    """A row of the table `inventory.findings`."""

    kind: str
    subject: str
    device: str
    observation: Observation = field(default_factory=Observation)
    # Names one try at an upgrade.
    attempt: str = ""
    # For an observation: the version of the observations when the probes began.
    read_after: int | None = None
    serial: int = 0


# The latest of each kind.
LatestByKind: TypeAlias = Mapping[str, ObservationRecord]


def device_id_of(device: Device) -> DeviceId:
    """The same through every bed that uses the device."""
    is_shared = device.key_prefix == keys.SHARED
    return keys.SHARED if is_shared else device.key_prefix.removeprefix(keys.BED).removesuffix("/"), fold(device.name)


def superseding_kinds(kind: str) -> list[str]:
    """The kinds of observation that make an observation worthless if they come after its probes began."""
    if kind == Kind.RETRY_DUE:
        return [kind, Kind.PROBED]
    return [kind, Kind.CHANGING] if kind == Kind.ADDRESSES else [kind, *_ENDS_A_BUILD]


def latest_by_device(records: Iterable[ObservationRecord]) -> dict[DeviceId, LatestByKind]:
    latest: dict[DeviceId, dict[str, ObservationRecord]] = defaultdict(dict)
    for record in records:
        latest[record.subject, record.device][record.kind] = record
    return dict(latest)


def with_observations(manifest: Manifest, new_records: Mapping[DeviceId, LatestByKind]) -> tuple[Manifest, bool]:
    """The manifest with all that is now known of some devices, and whether that may change any plan."""
    pairs: list[tuple[Device, Device]] = []

    def updated(devices: Iterable[Device]) -> tuple[Device, ...]:
        both = [
            (d, observed(d, new_records[device_id_of(d)], manifest.builds) if device_id_of(d) in new_records else d)
            for d in devices
        ]
        pairs.extend(both)
        return tuple(after for _, after in both)

    subjects = {subject for subject, _ in new_records}
    names = subjects & manifest.beds.keys()
    if keys.SHARED in subjects:
        names |= {
            name for name, bed in manifest.beds.items() if any(device_id_of(d) in new_records for d in bed.devices)
        }
    beds = {name: replace(manifest.beds[name], devices=updated(manifest.beds[name].devices)) for name in names}
    claims = {name: latest[Kind.CERTIFIED] for (name, _), latest in new_records.items() if Kind.CERTIFIED in latest}
    certified = manifest.certified.difference(claims) | {name for name, c in claims.items() if c.observation.values}
    absent = _absent_agents(manifest.absent_agents, new_records)
    if absent != manifest.absent_agents:
        for name, bed in manifest.beds.items():
            if bed.agent in subjects and bed.serving_agent:
                beds[name] = replace(beds.get(name, bed), agent_absent_since=absent.get(bed.agent))
    for name, bed in beds.items():
        if bed.executor and Kind.PROBED in (latest := new_records.get((name, ""), {})):
            beds[name] = replace(bed, probed=_probed(latest))
    known = manifest.observed(beds, updated(manifest.shared), certified, absent)
    if THE_LAB in new_records:
        policy = Policy.decoded(new_records[THE_LAB][Kind.POLICY].observation.values[0])
        known = replace(known, pools_by_bed=pools_by_bed(policy.pools, known.beds))
    if any(before.undeclared_addresses != after.undeclared_addresses for before, after in pairs):
        return known.with_in_use(_in_use_by_network(known)), True
    changes_a_build = any((a.known_builds, a.build_doubt) != (b.known_builds, b.build_doubt) for a, b in pairs)
    changes_a_doubt = any(bed.is_in_doubt != manifest.beds[name].is_in_doubt for name, bed in beds.items())
    return known, changes_a_build or changes_a_doubt or certified != manifest.certified or THE_LAB in new_records


def _in_use_by_network(manifest: Manifest) -> dict[str, AddressSet]:
    numbers: dict[str, list[int]] = defaultdict(list)
    for device in manifest.devices:
        if seen := list(map(address_number, device.undeclared_addresses)):
            for network in manifest.networks_of(device):
                numbers[network] += seen
    return {network: AddressSet((each, each) for each in seen) for network, seen in numbers.items()}


def _absent_agents(before: Mapping[str, datetime], new_records: Mapping[DeviceId, LatestByKind]) -> dict[str, datetime]:
    news = {name: latest[Kind.ABSENT] for (name, _), latest in new_records.items() if Kind.ABSENT in latest}
    absent = {name: _time_of(record) for name, record in news.items() if record.observation.values}
    return {name: since for name, since in before.items() if name not in news} | absent


def _probed(latest: LatestByKind) -> Probed:
    last = latest[Kind.PROBED]
    if not last.observation.values:
        return Probed(_time_of(last))
    since = min(_time_of(last), _time_of(latest.get(Kind.FAILING, last)))
    return Probed(
        _time_of(last), last.observation.values[0], since, latest.get(Kind.RETRY_DUE, last).serial > last.serial
    )


def _time_of(record: ObservationRecord) -> datetime:
    return record.observation.observed_at.ToDatetime(UTC)


def observed(device: Device, latest: LatestByKind, builds: Builds) -> Device:
    def serial(kind: Kind) -> int:
        return latest[kind].serial if kind in latest else 0

    def observation_of(kind: Kind, *, is_ended: bool) -> Observation | None:
        if kind not in latest or not latest[kind].observation.values:
            return None
        copy = Observation(stale=is_ended)
        copy.MergeFrom(latest[kind].observation)
        return copy

    last = max((Kind.BUILD, *_ENDS_A_BUILD), key=serial)
    is_upgraded = serial(Kind.UPGRADED) > max(serial(Kind.DECLARED), serial(Kind.DOUBTED))
    upgraded_to = latest[Kind.UPGRADED].observation.values[0] if is_upgraded else ""
    build = observation_of(Kind.BUILD, is_ended=last != Kind.BUILD)
    addresses = observation_of(Kind.ADDRESSES, is_ended=serial(Kind.CHANGING) > serial(Kind.ADDRESSES))
    if build and not build.stale and (expected := upgraded_to or device.build):
        build.drift = not builds.family_of(fold(expected)).issuperset(map(fold, build.values))
    if addresses and not addresses.stale:
        addresses.drift = addresses_differ(addresses.values, device)
    # A device whose build nobody has ever stated or read, such as a client's, goes on having no record.
    has_record = bool(device.build or build or Kind.DOUBTED in latest)
    return replace(
        device,
        observed_build=build,
        observed_addresses=addresses,
        upgraded_to=upgraded_to,
        build_doubt=_DOUBTS.get(last, "") if has_record else "",
    )


def is_news(reading: Observation, on_record: Observation | None) -> bool:
    if on_record is None:
        return bool(reading.values)
    return on_record.stale or set(reading.values) != set(on_record.values)


def addresses_differ(addresses: Iterable[str], device: Device) -> bool:
    """Whether they differ from the declared ones. An observation need not give prefix lengths.

    A floating address and the management address may be there or not.
    """
    optional = {*map(str, device.floating), device.management.host}
    declared = {str(each.address): f"{each.address}/{each.subnet.prefixlen}" for each in device.interfaces}
    seen = {declared.get(value, value) for value in addresses}
    return any(value.partition("/")[0] not in optional for value in seen.symmetric_difference(declared.values()))
