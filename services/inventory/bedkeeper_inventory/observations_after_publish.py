"""What a new manifest does to the findings about devices that it changes, drops or adds.

A manifest does not say whether a new name is new hardware. So a device that may be an earlier one is never credited
with that one's build, and never rid of what was wrong with it, until a probe has read it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from bedkeeper.api.inventory.v1.bed_pb2 import Observation
from bedkeeper.contract.keys import fold
from bedkeeper_inventory.manifest.builds import Builds
from bedkeeper_inventory.manifest.model import Device, Manifest
from bedkeeper_inventory.observations import Finding, Found, Kind, Place, differ, observed, place_of


@dataclass(frozen=True)
class _Dropped:
    """What is remembered of a device that has left the manifest."""

    kind: str
    addresses: list[str]
    # What the manifest said was installed, if that was not known to be so.
    doubted_build: str | None
    undeclared_addresses: list[str]


def after_publish(before: Manifest, after: Manifest, findings: Mapping[Place, Found]) -> list[Finding]:
    old, new = ({place_of(device): device for device in each.devices} for each in (before, after))
    swapped = _swapped(old, new)
    kept = (old.keys() & new.keys()) - swapped
    dropped = {place: _dropped(old[place], findings.get(place, {}), before.builds) for place in old.keys() - kept}
    dropped_earlier = {
        place: _Dropped(**json.loads(found[Kind.DROPPED].observation.values[0]))
        for place, found in findings.items()
        if Kind.DROPPED in found and place not in old
    }
    news = [
        Finding(Kind.DROPPED, *place, Observation(values=[json.dumps(asdict(each))]))
        for place, each in dropped.items()
        if place in findings
    ]
    for place in kept:
        news += _after_edit(old[place], new[place], findings.get(place, {}))
    added = [device for place, device in new.items() if place not in kept]
    for device, earlier in _earlier_selves(added, dropped, dropped_earlier):
        news += _after_adding(device, earlier, findings.get(place_of(device), {}))
    return news


def _addresses(device: Device | None) -> set[str]:
    return {str(each.address) for each in device.interfaces} if device else set()


def _swapped(old: Mapping[Place, Device], new: Mapping[Place, Device]) -> set[Place]:
    """Names that stay, but keep none of their addresses and trade one with another device."""
    changed = {
        place: (_addresses(old.get(place)), _addresses(new.get(place)))
        for place in old.keys() | new.keys()
        if place not in old or place not in new or old[place].interfaces != new[place].interfaces
    }
    lost = {address for had, has in changed.values() for address in had - has}
    traded = lost & {address for had, has in changed.values() for address in has - had}
    return {place for place, (had, has) in changed.items() if not had & has and (had | has) & traded}


def _dropped(declared: Device, found: Found, builds: Builds) -> _Dropped:
    device = observed(declared, found, builds)
    is_as_declared = builds.family_of(fold(device.build)).issuperset(map(fold, device.known_builds))
    return _Dropped(
        kind=device.kind,
        addresses=sorted(_addresses(device)),
        doubted_build=None if is_as_declared and not device.build_doubt else fold(device.build),
        undeclared_addresses=sorted(map(str, device.undeclared_addresses)),
    )


def _earlier_selves(
    added: list[Device], dropped: Mapping[Place, _Dropped], dropped_earlier: Mapping[Place, _Dropped]
) -> Iterator[tuple[Device, list[_Dropped]]]:
    """The dropped devices that each may be: by name or address, or else by type among those dropped just now."""
    by_clue: dict[Place | str, list[_Dropped]] = defaultdict(list)
    for place, each in (*dropped.items(), *dropped_earlier.items()):
        by_clue[place].append(each)
        for address in each.addresses:
            by_clue[address].append(each)
    taken = {address for device in added for address in _addresses(device)}
    unexplained: dict[str, list[_Dropped]] = defaultdict(list)
    for each in dropped.values():
        if taken.isdisjoint(each.addresses) and (each.doubted_build is not None or each.undeclared_addresses):
            unexplained[each.kind].append(each)
    given_up = {address for each in dropped.values() for address in each.addresses}
    for device in added:
        clues: list[Place | str] = [place_of(device), *_addresses(device)]
        by_type = unexplained[device.kind] if given_up.isdisjoint(_addresses(device)) else []
        yield device, [each for clue in clues for each in by_clue.get(clue, ())] + by_type


def _after_edit(before: Device, after: Device, found: Found) -> Iterator[Finding]:
    if (fold(before.build), fold(before.base)) != (fold(after.build), fold(after.base)):
        yield Finding(Kind.DECLARED, *place_of(after))
    reading = found.get(Kind.ADDRESSES)
    if reading and before.interfaces != after.interfaces and differ(reading.observation.values, after):
        # The device may have been changed with the manifest. What was on it is still not handed out.
        outdated = Observation(stale=True)
        outdated.MergeFrom(reading.observation)
        yield Finding(Kind.ADDRESSES, *place_of(after), outdated)


def _after_adding(device: Device, earlier: list[_Dropped], found: Found) -> Iterator[Finding]:
    if any(each.doubted_build == fold(device.build) for each in earlier):
        yield Finding(Kind.DOUBTED, *place_of(device))
    elif found:
        yield Finding(Kind.DECLARED, *place_of(device))
    undeclared = sorted({address for each in earlier for address in each.undeclared_addresses})
    if undeclared or Kind.ADDRESSES in found:
        yield Finding(Kind.ADDRESSES, *place_of(device), Observation(values=undeclared, stale=True))
