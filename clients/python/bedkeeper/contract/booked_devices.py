"""Whether the devices of a booking meet a need's conditions, by their facts alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bedkeeper.api.inventory.v1.bed_pb2 import Device, Need
from bedkeeper.contract import conditions
from bedkeeper.contract.builds import builds_on, judged_devices
from bedkeeper.contract.device_types import standard_type
from bedkeeper.contract.keys import fold
from bedkeeper.contract.labels import Labels, declared_labels


@dataclass(frozen=True)
class _DescribedDevice:
    name: str
    product: str
    labels: Labels
    build: str
    base: str
    known_builds: tuple[str, ...]


def device_counts(need: Need) -> Counter[str]:
    """By folded type. Empty for the whole bed."""
    counts: Counter[str] = Counter()
    for device in need.devices:
        counts[fold(standard_type(device.type))] += device.count or 1
    return counts


def unmet_conditions(
    booked: Sequence[Device], counts: Counter[str], wanted: Sequence[conditions.Condition]
) -> Iterator[str]:
    """Each completes "the bed ..."."""
    named = conditions.kinds_named(wanted)
    if counts:
        counts = counts | Counter(named)
    judged = [fold(d.type) for d in judged_devices([d for d in booked if not counts or fold(d.type) in counts])]
    for kind in dict.fromkeys([*named, *judged]):
        if on_kind := conditions.for_devices(wanted, kind, is_judged=kind in judged):
            devices = [
                _DescribedDevice(d.name, d.product, declared_labels(d), d.build, d.base, tuple(builds_on(d)))
                for d in booked
                if fold(d.type) == kind
            ]
            yield from conditions.lacking_devices(devices, kind, counts[kind], on_kind)
