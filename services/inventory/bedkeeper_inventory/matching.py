"""Which beds could meet a need, and with which devices. It knows nothing of leases."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.contract import builds, conditions
from bedkeeper.contract.enums import word_for
from bedkeeper.errors import NoMatchingBed
from bedkeeper_inventory.manifest.model import Bed, Device
from bedkeeper_inventory.needs import Requirement

_MISMATCHES_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Option:
    device: Device
    # Unspecified for a device that the build is not judged on. A higher verdict is a worse one.
    verdict: api.BuildVerdict.ValueType
    # Those that a booking takes.
    keys: tuple[str, ...]
    is_withheld: bool = False


@dataclass(frozen=True, slots=True)
class DeviceChoice:
    """`count` devices of one type, with the options from the best verdict to the worst."""

    count: int
    options: tuple[Option, ...]


@dataclass(frozen=True, slots=True)
class Candidate:
    bed: Bed
    choices: tuple[DeviceChoice, ...]

    @property
    def spare_devices(self) -> int:
        return len(self.bed.devices) - sum(choice.count for choice in self.choices)

    @property
    def withheld(self) -> str:
        """Names a withheld device that the need cannot do without, and why it is withheld. Usually empty."""
        devices = (option.device for choice in self.choices for option in choice.options if option.is_withheld)
        return next((f"has {each.name} withheld ({each.withheld})" for each in devices), "")

    @property
    def best_options(self) -> list[Option]:
        return [option for choice in self.choices for option in choice.options[: choice.count]]


@dataclass(frozen=True, slots=True)
class Mismatch:
    bed: Bed
    reasons: tuple[str, ...]
    # Lower is nearer: a bed that has the devices but fails a later test comes first.
    distance: int = 0
    # The caller may not have it, so no refusal suggests it.
    is_hidden: bool = False


def devices_by_kind(bed: Bed) -> dict[str, list[Device]]:
    by_kind: dict[str, list[Device]] = defaultdict(list)
    for device in bed.devices:
        by_kind[device.kind].append(device)
    return by_kind


def match(bed: Bed, requirement: Requirement) -> Candidate | Mismatch:
    by_kind = devices_by_kind(bed)
    if reasons := [
        *_lacking_devices(by_kind, requirement),
        *conditions.lacking_labels(bed.labels, requirement.conditions),
    ]:
        return Mismatch(bed, tuple(reasons), distance=len(reasons))
    counts = requirement.counts or {kind: len(devices) for kind, devices in by_kind.items()}
    judged = judged_kinds({kind: by_kind[kind] for kind in counts}) if requirement.build else set()
    if reasons := _narrow_to_conditions(by_kind, requirement):
        return Mismatch(bed, tuple(reasons), distance=len(reasons))
    choices = []
    for kind, count in counts.items():
        options = [
            Option(
                device,
                requirement.verdict_on(device) if kind in judged else api.BUILD_VERDICT_UNSPECIFIED,
                requirement.keys_of(device),
                # A whole bed can be booked without a device that such a booking would not take.
                bool(device.withheld and (requirement.counts or requirement.keys_of(device))),
            )
            for device in by_kind[kind]
        ]
        if len(usable := [option for option in options if not option.is_withheld]) >= count:
            options = usable
        # A device that needs no booking goes first, since choosing it keeps nobody out.
        choices.append(DeviceChoice(count, tuple(sorted(options, key=lambda o: (o.verdict, bool(o.keys))))))
    return Candidate(bed, tuple(choices))


def judgement(chosen: Sequence[Option]) -> api.BuildJudgement:
    """With no build asked for, it still says what the devices carry."""
    judged = [option for option in chosen if option.verdict] or chosen
    return builds_of([option.device for option in judged], verdict_of(judged))


def builds_of(devices: Iterable[Device], verdict: api.BuildVerdict.ValueType) -> api.BuildJudgement:
    recorded = [device for device in devices if has_record(device)]
    source = api.BUILD_SOURCE_OBSERVED if all(device.is_observed for device in recorded) else api.BUILD_SOURCE_DECLARED
    if any(device.build_doubt for device in recorded):
        source = api.BUILD_SOURCE_UNKNOWN
    return api.BuildJudgement(
        verdict=verdict,
        source=source if recorded else api.BUILD_SOURCE_UNSPECIFIED,
        builds=dict.fromkeys(build for device in recorded for build in device.known_builds),
        declared_builds=dict.fromkeys(device.build for device in recorded if device.build),
        drift=any(device.observed_build and device.observed_build.drift for device in recorded),
    )


def describe_source(build: api.BuildJudgement) -> str:
    declared = ", ".join(build.declared_builds)
    differs = build.drift and declared and build.builds != build.declared_builds
    return word_for(api.BuildSource, build.source) + (f"; declared {declared}" if differs else "")


def describe_mismatch(bed: Bed, chosen: Sequence[Option], wanted: str) -> str:
    """Why the build is no match, as words to put after the bed's name."""
    if unknown := unknown_on(chosen):
        return f"has an unknown build on {unknown}, until `bedkeeper observe {shlex.quote(bed.name)}` reads it"
    build = judgement(chosen)
    if build.verdict == api.BUILD_VERDICT_NEEDS_UPGRADE:
        return f"carries {', '.join(build.builds)} ({describe_source(build)}), not {wanted}"
    return "has no record of its build"


def unknown_on(chosen: Iterable[Option]) -> str:
    """The judged devices whose build is unknown."""
    return ", ".join(option.device.name for option in chosen if option.verdict and option.device.build_doubt)


def verdict_of(chosen: Iterable[Option]) -> api.BuildVerdict.ValueType:
    return max((option.verdict for option in chosen), default=api.BUILD_VERDICT_UNSPECIFIED)


def no_matching_bed(mismatches: Sequence[Mismatch], advice: str = "") -> NoMatchingBed:
    shown = [miss for miss in mismatches if not miss.is_hidden]
    nearest = nsmallest(_MISMATCHES_SHOWN, shown, key=lambda miss: (miss.distance, len(miss.reasons)))
    told = "; ".join(f"{miss.bed.name} {' and '.join(miss.reasons)}" for miss in nearest)
    if hidden := len(mismatches) - len(shown):
        told += f"{'; ' if told else ''}{hidden:,} {'bed is' if hidden == 1 else 'beds are'} kept for other teams"
    told = told or "the manifest has no beds"
    return NoMatchingBed(
        f"No bed can meet this need. Nearest: {told}. {advice or 'Change the need, or ask an admin.'}",
        nearest=",".join(miss.bed.name for miss in nearest),
    )


def judged_kinds(chosen: dict[str, list[Device]]) -> set[str]:
    return builds.judged_kinds(
        chosen.keys(),
        recorded={kind for kind, devices in chosen.items() if any(map(has_record, devices))},
        declared={kind for kind, devices in chosen.items() if any(device.build for device in devices)},
    )


def has_record(device: Device) -> bool:
    return bool(device.known_builds or device.build_doubt)


def _lacking_devices(by_kind: dict[str, list[Device]], requirement: Requirement) -> Iterable[str]:
    if not by_kind:
        yield "has no devices"
        return
    for kind, count in requirement.counts.items():
        if (present := len(by_kind.get(kind, ()))) < count:
            yield f"has {present} {kind}, not {count}" if present else f"has no {kind}"


def _narrow_to_conditions(by_kind: dict[str, list[Device]], requirement: Requirement) -> list[str]:
    """Leaves the devices that meet the conditions, and says where too few do. A whole bed keeps the others, last."""
    on_devices = [each for each in requirement.conditions if not each.subject.is_bed_label]
    if not on_devices:
        return []
    judged = judged_kinds({kind: by_kind[kind] for kind in requirement.counts or by_kind})
    reasons: list[str] = []
    for kind in dict.fromkeys([*conditions.kinds_named(on_devices), *sorted(judged)]):
        if wanted := conditions.for_devices(on_devices, kind, is_judged=kind in judged):
            devices = by_kind.get(kind, [])
            reasons += conditions.lacking_devices(devices, kind, requirement.counts.get(kind, 0), wanted)
            meeting = [device for device in devices if conditions.meets(device, wanted)]
            others = [] if requirement.counts else [each for each in devices if not conditions.meets(each, wanted)]
            by_kind[kind] = meeting + others
    return reasons
