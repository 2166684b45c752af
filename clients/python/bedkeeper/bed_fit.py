"""Whether a bed that is held already meets what a test or a nested `exec` asks for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Any, cast

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.bookings import Booking
from bedkeeper.client import Client
from bedkeeper.contract import conditions
from bedkeeper.contract.booked_devices import device_counts, unmet_conditions
from bedkeeper.contract.builds import base_of, builds_on, judged_devices
from bedkeeper.contract.condition_parser import parse_conditions
from bedkeeper.contract.keys import fold
from bedkeeper.contract.labels import declared_labels
from bedkeeper.contract.limits import MAX_BEDS
from bedkeeper.resources.options import BookingOptions, NeedOptions, beds_wanted, need_of, require_known

MARKER_OPTIONS = BookingOptions.__optional_keys__ | {"ttl", "preempt", "on_lost", "pid"}


@dataclass(frozen=True)
class BedRequest:
    name: str | None
    options: Mapping[str, Any]


def shortfalls(booking: Booking, bed_request: BedRequest, lab: Client | None) -> list[str]:
    """Each completes "the bed ...". With no `lab`, the bed is judged by what its context file says."""
    require_known(bed_request.options, MARKER_OPTIONS)
    if (beds := bed_request.options.get("beds")) is not None:
        return _shortfalls_of_several(booking, *beds_wanted(bed_request.name, beds), bed_request.options, lab)
    need = need_of(cast(NeedOptions, bed_request.options))
    lacks = [*_lacking_addresses(booking, bed_request)]
    if bed_request.name and fold(bed_request.name) != fold(booking.bed):
        lacks.append(f"is not {bed_request.name}")
    if need.ByteSize():
        # An upgrade may have changed the bed since it was booked.
        facts = lab.facts(booking.bed).facts if lab else booking.facts
        booked = {device.name for device in booking.devices}
        devices = [device for device in facts.devices if device.name in booked]
        wanted = [*conditions.label_conditions(need.labels), *parse_conditions(need.where)]
        lacks += [*conditions.lacking_labels(declared_labels(facts), wanted), *_lacking_devices(facts, devices, need)]
        lacks = lacks or [*unmet_conditions(devices, device_counts(need), wanted)]
        if lab and not lacks and any(each.is_negated and each.subject.is_label for each in wanted):
            lab.search(need=bed_request.options.get("need"), where=need.where, limit=1)  # Refuses a misspelt label.
        if need.build and not lacks and not bed_request.options.get("allow_upgrade"):
            names = _names_by_lab(lab, facts, bed_request) if lab else _names_in(booking, need.build)
            lacks += _lacking_build(
                devices, need, names, bool(bed_request.name or bed_request.options.get("allow_no_record"))
            )
    return lacks


def _shortfalls_of_several(
    booking: Booking, names: list[str], count: int, options: Mapping[str, Any], lab: Client | None
) -> list[str]:
    if missing := [name for name in names if fold(name) not in map(fold, booking.beds)]:
        return [f"is not leased with {', '.join(missing)}"]
    if count > len(booking.beds):
        return [f"is not one of {count} beds in a lease"]
    return [
        lack if name == booking.bed else f"is leased with {name}, which {lack}"
        for name in names or booking.beds[:count]
        for lack in shortfalls(booking.on(name), BedRequest(name if names else None, {**options, "beds": None}), lab)
    ]


def _lacking_addresses(booking: Booking, bed_request: BedRequest) -> Iterator[str]:
    wanted = bed_request.options.get("addresses") or 0
    by_subnet: Mapping[str, int] = wanted if isinstance(wanted, Mapping) else {"": wanted}
    if (total := sum(by_subnet.values())) > len(booking.addresses):
        yield f"has {len(booking.addresses)} addresses booked, not {total}"
        return
    booked = Counter(ip_network(each.subnet) for each in booking.granted.addresses)
    for subnet, count in by_subnet.items():
        if subnet and (present := booked[ip_network(subnet.strip(), strict=False)]) < count:
            yield f"has {present} addresses booked in {subnet}, not {count}"


def _lacking_devices(facts: api.BedFacts, booked: list[api.Device], need: api.Need) -> Iterator[str]:
    for kind, count in device_counts(need).items():
        if (present := len(_of_kind(facts.devices, kind))) < count:
            yield f"has {present} {kind}, not {count}" if present else f"has no {kind}"
        elif len(_of_kind(booked, kind)) < count:
            yield f"was booked without {kind}"


def _lacking_build(booked: list[api.Device], need: api.Need, names: set[str], allow_no_record: bool) -> Iterator[str]:
    def meets(device: api.Device) -> bool:
        builds = builds_on(device)
        is_same = all(fold(build) == fold(need.build) or base_of(build, device) in names for build in builds)
        return is_same if builds else allow_no_record and not device.build_doubt

    counts = device_counts(need) or Counter(fold(device.type) for device in booked)
    for kind in _judged_kinds(booked, counts):
        devices = _of_kind(booked, kind)
        if sum(map(meets, devices)) < counts[kind]:
            other_builds = dict.fromkeys(
                build for device in devices if not meets(device) for build in builds_on(device)
            )
            lack = "an unknown build" if any(device.build_doubt for device in devices) else "no build on record"
            yield f"carries {', '.join(other_builds) or lack}, not {need.build}"


def _names_in(booking: Booking, build: str) -> set[str]:
    return {fold(build)} | {base for base, names in booking.build_names.items() if fold(build) in names}


def _names_by_lab(lab: Client, facts: api.BedFacts, bed_request: BedRequest) -> set[str]:
    """A search says whether the bed's best devices match. Those that were booked may be others."""
    need = {name: value for name, value in bed_request.options.items() if name in NeedOptions.__optional_keys__}
    names = {fold(need["build"])}
    for row in lab.search(limit=MAX_BEDS, **need):
        if row.bed == facts.bed and row.build.verdict != api.BUILD_VERDICT_NEEDS_UPGRADE:
            chosen = [device for device in facts.devices if device.name in row.devices]
            names |= {base_of(build, each) for each in chosen for build in builds_on(each) if build in row.build.builds}
    return names


def _judged_kinds(devices: list[api.Device], kinds: Collection[str]) -> list[str]:
    judged = {fold(each.type) for each in judged_devices([each for each in devices if fold(each.type) in kinds])}
    return [kind for kind in kinds if kind in judged]


def _of_kind(devices: Iterable[api.Device], kind: str) -> list[api.Device]:
    return [device for device in devices if fold(device.type) == kind]
