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
    return new_records


def _addresses(device: Device | None) -> set[str]:
    return {str(each.address) for each in device.interfaces} if device else set()


def _swapped(old: Mapping[DeviceId, Device], new: Mapping[DeviceId, Device]) -> set[DeviceId]:
    """Names that stay, but keep none of their addresses and trade one with another device."""
    changed = {
        device_id: (_addresses(old.get(device_id)), _addresses(new.get(device_id)))
        for device_id in old.keys() | new.keys()
        if device_id not in old or device_id not in new or old[device_id].interfaces != new[device_id].interfaces
    }
    lost = {address for had, has in changed.values() for address in had - has}
    traded = lost & {address for had, has in changed.values() for address in has - had}
    return {device_id for device_id, (had, has) in changed.items() if not had & has and (had | has) & traded}


def _dropped(declared: Device, latest: LatestByKind, builds: Builds) -> _Dropped:
    device = observed(declared, latest, builds)
    is_as_declared = builds.family_of(fold(device.build)).issuperset(map(fold, device.known_builds))
    return _Dropped(
        kind=device.kind,
        addresses=sorted(_addresses(device)),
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
    taken = {address for device in added for address in _addresses(device)}
    unexplained: dict[str, list[_Dropped]] = defaultdict(list)
    for each in dropped.values():
        if taken.isdisjoint(each.addresses) and (each.doubted_build is not None or each.undeclared_addresses):
            unexplained[each.kind].append(each)
    given_up = {address for each in dropped.values() for address in each.addresses}
    for device in added:
        clues: list[DeviceId | str] = [device_id_of(device), *_addresses(device)]
        by_type = unexplained[device.kind] if given_up.isdisjoint(_addresses(device)) else []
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
