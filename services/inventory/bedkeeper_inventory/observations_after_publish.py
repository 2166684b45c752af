"""What a new manifest does to the observations about devices that it changes, drops or adds.

A manifest does not say whether a new name is new hardware. So a device that may be an earlier one does not inherit
that one's observed build, but does inherit any doubt about it, until a probe has read the device.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest.builds import Builds
from bedkeeper_inventory.manifest.hardware import clues_to
from bedkeeper_inventory.manifest.model import Device, Manifest
from bedkeeper_inventory.observations import (
    DeviceId,
    Kind,
    LatestByKind,
    ObservationRecord,
    addresses_differ,
    device_id_of,
    observed,
)


@dataclass(frozen=True)
class _Dropped:
    """What is remembered of a device that has left the manifest."""

    kind: str
    # Also its login, console, outlet and connection.
    addresses: list[str]
    # What the manifest said was installed, if that was not known to be so.
    doubted_build: str | None
    undeclared_addresses: list[str]


def after_publish(
    before: Manifest, after: Manifest, records: Mapping[DeviceId, LatestByKind]
) -> list[ObservationRecord]:
    old, new = ({device_id_of(device): device for device in each.devices} for each in (before, after))
    swapped = _swapped(old, new)
    kept = (old.keys() & new.keys()) - swapped
    dropped = {
        device_id: _dropped(old[device_id], records.get(device_id, {}), before.builds)
        for device_id in old.keys() - kept
    }
    dropped_earlier = {
        device_id: _Dropped(**json.loads(latest[Kind.DROPPED].observation.values[0]))
        for device_id, latest in records.items()
        if Kind.DROPPED in latest and device_id not in old
    }
    new_records = [
        ObservationRecord(Kind.DROPPED, *device_id, Observation(values=[json.dumps(asdict(each))]))
        for device_id, each in dropped.items()
        if device_id in records
    ]
    for device_id in kept:
        new_records += _after_edit(old[device_id], new[device_id], records.get(device_id, {}))
    added = [device for device_id, device in new.items() if device_id not in kept]
    for device, earlier in _possible_predecessors(added, dropped, dropped_earlier):
        new_records += _after_adding(device, earlier, records.get(device_id_of(device), {}))
    for device_id in old.keys() | (new.keys() & records.keys()):
        new_records += _login_change(old.get(device_id), new.get(device_id))
    return new_records


def _login_change(before: Device | None, after: Device | None) -> Iterator[ObservationRecord]:
    """A job that is running may have lost its way onto the device, or have been led to other hardware."""
    had, has = (
        (each.agent, each.served.ssh) if each and each.served and each.served.ssh.host else None
        for each in (before, after)
    )
    if had != has and (device := after or before):
        change = Observation(values=[device.path, f"{has[1].host}:{has[1].port}" if has else ""])
        yield ObservationRecord(Kind.LOGIN, *device_id_of(device), change)


def _clues(device: Device) -> set[str]:
    return {str(clue) for clues in clues_to(device).values() for clue in clues}


def _swapped(old: Mapping[DeviceId, Device], new: Mapping[DeviceId, Device]) -> set[DeviceId]:
    """Names that stay, but trade their addresses, login, console, outlet or connection with another device."""
    changed = []
    for device_id in old.keys() | new.keys():
        had, has = (clues_to(each[device_id]) if device_id in each else {} for each in (old, new))
        if had != has:
            changed += [(device_id, had.get(key, set()), has.get(key, set())) for key in had.keys() | has.keys()]
    lost = {clue for _, had, has in changed for clue in had - has}
    traded = lost & {clue for _, had, has in changed for clue in has - had}
    return {device_id for device_id, had, has in changed if not had & has and (had | has) & traded}


def _dropped(declared: Device, latest: LatestByKind, builds: Builds) -> _Dropped:
    device = observed(declared, latest, builds)
    is_as_declared = builds.family_of(fold(device.build)).issuperset(map(fold, device.known_builds))
    return _Dropped(
        kind=device.kind,
        addresses=sorted(_clues(device)),
        doubted_build=None if is_as_declared and not device.build_doubt else fold(device.build),
        undeclared_addresses=sorted(map(str, device.undeclared_addresses)),
    )


def _possible_predecessors(
    added: list[Device], dropped: Mapping[DeviceId, _Dropped], dropped_earlier: Mapping[DeviceId, _Dropped]
) -> Iterator[tuple[Device, list[_Dropped]]]:
    """The dropped devices that each may be: by name or address, or else by type among those dropped just now."""
    by_clue: dict[DeviceId | str, list[_Dropped]] = defaultdict(list)
    for device_id, each in (*dropped.items(), *dropped_earlier.items()):
        by_clue[device_id].append(each)
        for address in each.addresses:
            by_clue[address].append(each)
    taken = {address for device in added for address in _clues(device)}
    unexplained: dict[str, list[_Dropped]] = defaultdict(list)
    for each in dropped.values():
        if taken.isdisjoint(each.addresses) and (each.doubted_build is not None or each.undeclared_addresses):
            unexplained[each.kind].append(each)
    given_up = {address for each in dropped.values() for address in each.addresses}
    for device in added:
        clues: list[DeviceId | str] = [device_id_of(device), *_clues(device)]
        by_type = unexplained[device.kind] if given_up.isdisjoint(_clues(device)) else []
        yield device, [each for clue in clues for each in by_clue.get(clue, ())] + by_type


def _after_edit(before: Device, after: Device, latest: LatestByKind) -> Iterator[ObservationRecord]:
    if (fold(before.build), fold(before.base)) != (fold(after.build), fold(after.base)):
        yield ObservationRecord(Kind.DECLARED, *device_id_of(after))
    observed_addresses = latest.get(Kind.ADDRESSES)
    if (
        observed_addresses
        and before.interfaces != after.interfaces
        and addresses_differ(observed_addresses.observation.values, after)
    ):
        # The device may have been changed with the manifest. What was on it is still not handed out.
        outdated = Observation(stale=True)
        outdated.MergeFrom(observed_addresses.observation)
        yield ObservationRecord(Kind.ADDRESSES, *device_id_of(after), outdated)


def _after_adding(device: Device, earlier: list[_Dropped], latest: LatestByKind) -> Iterator[ObservationRecord]:
    if any(each.doubted_build == fold(device.build) for each in earlier):
        yield ObservationRecord(Kind.DOUBTED, *device_id_of(device))
    elif latest:
        yield ObservationRecord(Kind.DECLARED, *device_id_of(device))
    undeclared = sorted({address for each in earlier for address in each.undeclared_addresses})
    if undeclared or Kind.ADDRESSES in latest:
        yield ObservationRecord(Kind.ADDRESSES, *device_id_of(device), Observation(values=undeclared, stale=True))
