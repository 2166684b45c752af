"""Finds the new keys that existing leases must also cover: renamed devices, and devices added to a held bed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain

from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_EXCLUSIVE
from bedkeeper.api.leases.v1.lease_service_pb2 import Addition, CoverNewKeysRequest, NetworkMove, Renaming
from bedkeeper.contract import keys
from bedkeeper_inventory.addresses import Address
from bedkeeper_inventory.manifest.hardware import clues_to
from bedkeeper_inventory.manifest.model import Bed, Device, Manifest


def cover_for(before: Manifest, after: Manifest, in_use: Collection[str]) -> CoverNewKeysRequest:
    """Of the keys in use, only those matter that an earlier manifest dropped."""
    dropped_earlier = set(in_use) - before.device_keys
    dropped = (before.device_keys | dropped_earlier) - after.device_keys
    new = after.device_keys - before.device_keys - dropped_earlier
    cover = CoverNewKeysRequest(additions=_additions(before, after, dropped_earlier))
    # A name, a type and an address can all change at once, so nothing proves that a new device is not a dropped one.
    if dropped and new:
        cover.renamings.add(old_keys=sorted(dropped), new_keys=sorted(new))
    cover.renamings.extend(
        Renaming(old_keys=sorted(lost), new_keys=sorted(gained))
        for lost, gained in _moves(before, after)
        if not (lost <= dropped and gained <= new)
    )
    cover.network_moves.extend(_network_moves(before, after, dropped_earlier, cover.renamings))
    moved = _beds_of(chain(dropped, *(each.old_keys for each in cover.renamings)))
    cover.renamed_beds.update(_renamed_beds(before, after, moved) if moved else ())
    return cover


def _renamed_beds(before: Manifest, after: Manifest, moved: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A bed's new name is that of the one bed that has its hardware, or else that of the only new bed."""
    added = after.beds.keys() - before.beds.keys()
    beds_by_id = {each: _beds_of(_keys_of(has.values())) for each, has in _devices_by_hardware_id(after).items()}

    def beds_with(device: Device) -> list[set[str]]:
        return [beds_by_id[each] for each in chain(*clues_to(device).values()) if each in beds_by_id]

    for name in moved:
        old = before.beds.get(name)
        traces = [beds_with(device) for device in (old.devices if old else ()) if _is_own(device)]
        homes = set.intersection(*chain(*traces)) if any(traces) else set()
        if name in after.beds:
            successors = homes if all(traces) and name not in homes else set()
        else:
            successors = homes & added or (homes if len(homes) == 1 else added)
        if len(successors) == 1:
            yield old.name if old else name, after.beds[min(successors)].name


def _network_moves(
    before: Manifest, after: Manifest, dropped_earlier: Iterable[str], renamings: Iterable[Renaming]
) -> Iterator[NetworkMove]:
    """A bed that comes back may have been on any network, and a renamed one is on those of its new names."""
    returning = _beds_of(dropped_earlier) - before.beds.keys()
    for name, bed in after.beds.items():
        if name in returning or before.beds.get(name, bed).network != bed.network:
            yield NetworkMove(beds=[name], networks=[bed.network])
    for renaming in renamings:
        networks = {after.beds[name].network for name in _beds_of(renaming.new_keys)}
        beds = [n for n in _beds_of(renaming.old_keys) if n not in before.beds or {before.beds[n].network} != networks]
        if beds and networks:
            yield NetworkMove(beds=sorted(beds), networks=sorted(networks))


def _beds_of(named: Iterable[str]) -> set[str]:
    return {keys.bed_of(key) for key in named if key.startswith(keys.BED)}


def _additions(before: Manifest, after: Manifest, dropped_earlier: Collection[str]) -> Iterator[Addition]:
    returning: dict[str, list[str]] = defaultdict(list)
    for key in sorted(key for key in dropped_earlier if key.startswith(keys.BED)):
        returning[keys.bed_of(key)].append(key)

    def is_booked_with_it(device: Device) -> bool:
        """A shared device that the lab already has may be in use through another bed, and stays out of it."""
        return _is_exclusive(device) and (_is_own(device) or before.device_keys.isdisjoint(device.keys))

    for name, bed in after.beds.items():
        old = before.beds.get(name)
        whole = _whole(old) if old else returning[name]
        own = _keys(bed, _is_own, but=_keys(old, _is_own) if old else whole)
        booked = _keys(bed, is_booked_with_it, but=_keys(old, _is_exclusive) if old else whole)
        if whole and (own or booked):
            maintained = dict.fromkeys(booked + own)
            yield Addition(whole=whole, for_production=booked, for_maintenance=maintained, for_freezes=own)


def _whole(bed: Bed) -> list[str]:
    """The keys that a booking, a maintenance lease and a freeze of the whole bed have in common."""
    return (
        _keys(bed, lambda device: _is_own(device) and _is_exclusive(device))
        or _keys(bed, _is_own)
        or _keys(bed, _is_exclusive)
    )


def _keys(bed: Bed, counts: Callable[[Device], bool], but: Collection[str] = ()) -> list[str]:
    left_out = set(but)
    return [key for device in bed.devices if counts(device) for key in device.keys if key not in left_out]


def _is_own(device: Device) -> bool:
    return device.key_prefix != keys.SHARED


def _is_exclusive(device: Device) -> bool:
    return device.access == ACCESS_EXCLUSIVE


def _moves(before: Manifest, after: Manifest) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    """The keys that had an address, connection, login, console or outlet, and those that may now be that hardware."""
    old, new = _devices_by_hardware_id(before), _devices_by_hardware_id(after)
    moves = (move for each in old if each in new for move in _moves_of(each, old[each], new[each], before, after))
    return iter(dict.fromkeys(move for move in moves if all(move)))


def _moves_of(
    hardware_id: object, had: Mapping[str, Device], has: Mapping[str, Device], before: Manifest, after: Manifest
) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    old_keys, new_keys = _keys_of(had.values()), _keys_of(has.values())
    yield old_keys - new_keys, new_keys - old_keys
    if not isinstance(hardware_id, Address) or hardware_id.is_link_local or hardware_id.is_loopback:
        return
    # A move can also take two publishes, a copy and then a drop, in either of which the device may be in use.
    # An address that several devices had already says nothing of which one is copied, as isolated beds repeat them.
    # Nor does one on another network.
    if len(had) == 1 and had.keys() < has.keys():
        yield old_keys, _keys_of(_on_networks_of(had.values(), before, has.values(), after)) - old_keys
    if has.keys() < had.keys():
        gone = [device for path, device in had.items() if path not in has]
        yield _keys_of(gone), _keys_of(_on_networks_of(gone, before, has.values(), after))


def _on_networks_of(old: Iterable[Device], before: Manifest, new: Iterable[Device], after: Manifest) -> list[Device]:
    networks = {network for device in old for network in before.networks_of(device)}
    return [device for device in new if not networks.isdisjoint(after.networks_of(device))]


def _keys_of(devices: Iterable[Device]) -> frozenset[str]:
    return frozenset(key for device in devices for key in device.keys)


def _devices_by_hardware_id(manifest: Manifest) -> dict[object, dict[str, Device]]:
    found: dict[object, dict[str, Device]] = defaultdict(dict)
    for device in manifest.devices:
        for hardware_id in chain(*clues_to(device).values()):
            found[hardware_id][device.path] = device
    return found
