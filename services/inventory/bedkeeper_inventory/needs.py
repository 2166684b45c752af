"""A caller's need, checked and in the form that matching compares."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from ipaddress import ip_network

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.contract.booked_devices import device_counts
from bedkeeper.contract.condition_parser import parse_conditions
from bedkeeper.contract.conditions import Condition, kinds_named, label_conditions
from bedkeeper.contract.keys import MAX_KEYS, MAX_PARTS, SHARED, fold
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import checked_text
from bedkeeper_inventory.addresses import Network
from bedkeeper_inventory.manifest.model import Bed, Device, Manifest
from bedkeeper_inventory.manifest.nodes import MAX_TEXT
from bedkeeper_inventory.manifest.report import quoted

MAX_ENTRIES = 100


@dataclass(frozen=True)
class Requirement:
    # By kind. The whole bed if empty.
    counts: Mapping[str, int]
    # From both `labels` and `where`.
    conditions: tuple[Condition, ...]
    build: str
    # The folded names that are the same build.
    family: frozenset[str]
    is_for_maintenance: bool = False

    def keys_of(self, device: Device) -> tuple[str, ...]:
        if self.is_for_maintenance:
            is_taken = bool(self.counts) or device.key_prefix != SHARED
        else:  # A time-shared device is leased for each operation, by its broker.
            is_taken = bool(self.counts) and device.access == api.ACCESS_SHARED_READ
        return device.keys if is_taken or device.access == api.ACCESS_EXCLUSIVE else ()

    def verdict_on(self, device: Device) -> api.BuildVerdict.ValueType:
        if device.build_doubt:  # Worse than no record: it may be half installed.
            return api.BUILD_VERDICT_NEEDS_UPGRADE
        if not (builds := device.known_builds):
            return api.BUILD_VERDICT_NO_RECORD
        same = all(
            fold(build) == fold(self.build) or fold((build == device.build and device.base) or build) in self.family
            for build in builds
        )
        return api.BUILD_VERDICT_MATCH if same else api.BUILD_VERDICT_NEEDS_UPGRADE


WHOLE_BED = Requirement({}, (), "", frozenset())


@dataclass(frozen=True)
class AddressRequirement:
    # The bed's first listener subnet if None.
    subnet: Network | None
    count: int


def requirement_of(need: api.Need, manifest: Manifest) -> Requirement:
    if max(len(need.devices), len(need.labels)) > MAX_ENTRIES:
        raise LimitExceeded(f"A need names at most {MAX_ENTRIES} device types and {MAX_ENTRIES} labels.")
    for device in need.devices:
        if not checked_text(device.type, "device type", MAX_TEXT).strip():
            raise InvalidArgument("A device type is empty. Name it, such as load-balancer.")
    counts = device_counts(need)
    for text in (*need.labels, *need.labels.values()):
        checked_text(text, "label", MAX_TEXT)
    conditions = (*label_conditions(need.labels), *parse_conditions(need.where))
    if counts:  # A device that a condition names is taken too.
        counts |= Counter(kinds_named(conditions))
    build = checked_text(need.build, "build", MAX_TEXT).strip()
    return Requirement(counts, conditions, build, manifest.builds.family_of(fold(build)) if build else frozenset())


def beds_asked_for(booking: api.BookingNeed, manifest: Manifest) -> tuple[list[Bed], int]:
    """The beds that it names, and how many it takes."""
    if booking.other_beds and not booking.bed:
        raise InvalidArgument("Other beds are named, but no first one. Set `bed` too.")
    names = [booking.bed, *booking.other_beds] if booking.bed else []
    if names and booking.bed_count not in (0, len(names)):
        raise InvalidArgument("Name the beds or say how many to take, but not both.")
    if (count := len(names) or booking.bed_count or 1) > MAX_PARTS:
        raise LimitExceeded(f"A lease takes at most {MAX_PARTS} beds, not {count:,}.")
    named = [manifest.bed(name) for name in names]
    for name, times in Counter(bed.name for bed in named).items():
        if times > 1:
            raise InvalidArgument(f"{name} is named twice. Name each bed once.")
    return named, count


def address_requirements(needs: Iterable[api.AddressNeed]) -> list[AddressRequirement]:
    counts: Counter[Network | None] = Counter()
    for need in needs:
        if not need.count:
            raise InvalidArgument("The count of addresses is zero. Ask for at least one, or leave addresses out.")
        try:
            counts[ip_network(need.subnet.strip(), strict=False) if need.subnet.strip() else None] += need.count
        except ValueError as error:
            raise InvalidArgument(f"{quoted(need.subnet)} is not a subnet. Write it like 192.0.2.0/26.") from error
    if counts.total() > MAX_KEYS:
        raise LimitExceeded(f"A lease holds at most {MAX_KEYS:,} devices and addresses. Ask for fewer.")
    return [AddressRequirement(subnet, count) for subnet, count in counts.items()]
