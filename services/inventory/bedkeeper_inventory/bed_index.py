"""Finds the beds that may meet a need, in the order of preference, without looking at the others.

It may offer a bed that does not meet the need, since matching decides. It never leaves out one that does.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.contract.keys import SHARED, fold
from bedkeeper.contract.natural_order import natural_key
from bedkeeper_inventory import matching
from bedkeeper_inventory.condition_index import ConditionIndex
from bedkeeper_inventory.manifest.model import LOAD_BALANCER, Bed, Manifest
from bedkeeper_inventory.needs import Requirement

# Something that is true of a bed, such as ("devices", "client", 2).
_Trait: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class BedIndex:
    # Beds are given by their folded names.
    _with_trait: Mapping[_Trait, frozenset[str]]
    _by_name: Sequence[str]
    _smallest_first: Sequence[str]
    _certified_first: Sequence[str]
    conditions: ConditionIndex
    in_natural_order: Sequence[str]

    @classmethod
    def of(cls, manifest: Manifest) -> "BedIndex":
        found: dict[_Trait, list[str]] = defaultdict(list)
        for name, bed in manifest.beds.items():
            for trait in _traits(bed):
                found[trait].append(name)
        by_name = sorted(manifest.beds)
        smallest_first = sorted(by_name, key=lambda name: len(manifest.beds[name].devices))
        with_trait = {trait: frozenset(names) for trait, names in found.items()}
        return cls(
            with_trait,
            by_name,
            smallest_first,
            _certified_first(smallest_first, manifest),
            ConditionIndex(manifest.beds),
            sorted(by_name, key=natural_key),
        )

    def updated(self, before: Manifest, after: Manifest, changed: Iterable[str]) -> "BedIndex":
        """The index of `after`, which differs from `before` by observations of the changed beds."""
        flipped: dict[_Trait, set[str]] = defaultdict(set)
        for name in changed:
            for trait in _traits(before.beds[name]) ^ _traits(after.beds[name]):
                flipped[trait].add(name)
        traits = {trait: self._having(trait) ^ names for trait, names in flipped.items()}
        is_same_order = before.certified == after.certified
        order = self._certified_first if is_same_order else _certified_first(self._smallest_first, after)
        conditions = self.conditions.with_builds_of(after.beds)
        return replace(self, _with_trait={**self._with_trait, **traits}, _certified_first=order, conditions=conditions)

    def candidates(
        self, requirement: Requirement, verdict: api.BuildVerdict.ValueType, *, is_for_job: bool, in_doubt: bool = False
    ) -> Iterator[str]:
        """The beds that might be had at this verdict: certified ones first for a job, then the smallest, then by name.

        A whole bed has no spare device, so its size counts only for a job.
        """
        wanted = [self._having(("devices", kind, count)) for kind, count in requirement.counts.items()]
        if in_doubt:
            if not self._having(("in doubt",)):
                return iter(())
            wanted.append(self._having(("in doubt",)))
        wanted += map(self.conditions.beds_meeting, requirement.conditions)
        if is_for_job:
            wanted.append(self._having(("gateway",)))
        if verdict == api.BUILD_VERDICT_MATCH:
            wanted.append(self._having(*(("build", name) for name in {fold(requirement.build), *requirement.family})))
        elif verdict == api.BUILD_VERDICT_NO_RECORD and (is_for_job or not requirement.counts):
            wanted.append(self._having(("no record",)))
        elif verdict == api.BUILD_VERDICT_NO_RECORD:
            kinds = [LOAD_BALANCER] if LOAD_BALANCER in requirement.counts else requirement.counts
            wanted.append(self._having(*(("no record", kind) for kind in kinds)))
        names = iter(
            self._certified_first if is_for_job else self._smallest_first if requirement.counts else self._by_name
        )
        for having in sorted(wanted, key=len):
            names = filter(having.__contains__, names)
        return names

    def using(self, shared_key: str) -> frozenset[str]:
        return self._having(("uses", shared_key))

    def _having(self, *any_of: _Trait) -> frozenset[str]:
        found = [self._with_trait[trait] for trait in any_of if trait in self._with_trait]
        return found[0] if len(found) == 1 else frozenset().union(*found)


def _certified_first(names: Sequence[str], manifest: Manifest) -> Sequence[str]:
    return sorted(names, key=lambda n: manifest.beds[n].job_executor not in manifest.certified)


def _traits(bed: Bed) -> set[_Trait]:
    counts = Counter(device.kind for device in bed.devices)
    traits: set[_Trait] = {("devices", kind, n + 1) for kind, count in counts.items() for n in range(count)}
    if bed.job_executor:
        traits.add(("gateway",))
    if bed.is_in_doubt:
        traits.add(("in doubt",))
    judged = matching.judged_kinds(matching.devices_by_kind(bed))
    for device in bed.devices:
        if device.key_prefix == SHARED:
            traits.update(("uses", key) for key in device.keys)
        for build in device.known_builds:
            traits.add(("build", fold(build)))
            if build == device.build and device.base:
                traits.add(("build", fold(device.base)))
        if not matching.has_record(device):
            traits.add(("no record", device.kind))
            if device.kind in judged:
                traits.add(("no record",))
    return traits
