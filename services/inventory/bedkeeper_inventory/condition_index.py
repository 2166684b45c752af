"""Finds the beds that may meet a condition, by testing each distinct value once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import TypeAlias

from bedkeeper.contract.conditions import Condition, Subject, Values
from bedkeeper.contract.keys import fold
from bedkeeper.errors import NoMatchingBed
from bedkeeper_inventory.manifest.model import Bed
from bedkeeper_inventory.manifest.nodes import nearest
from bedkeeper_inventory.manifest.report import quoted

_SUBJECTS_KEPT = 64
_NAMES_SHOWN = 10

# The folded names of the beds that have each value of one subject.
_BedsByValue: TypeAlias = Mapping[Values, Sequence[str]]


class ConditionIndex:
    """A subject is indexed when it is first asked for, so labels that nobody chooses by cost nothing."""

    def __init__(self, beds: Mapping[str, Bed]) -> None:
        self._beds = beds
        self._declared = self._builds = _indexer(beds)

    def with_builds_of(self, beds: Mapping[str, Bed]) -> "ConditionIndex":
        """For the same declarations, after new observations."""
        updated = copy(self)
        updated._builds = _indexer(beds)
        return updated

    def beds_meeting(self, condition: Condition) -> frozenset[str]:
        """For a condition on devices, those where any one device meets it."""
        by_value = (self._builds if condition.subject.is_build else self._declared)(condition.subject)
        return frozenset().union(*(names for values, names in by_value.items() if condition.holds(values)))

    def require_known_names(self, conditions: Iterable[Condition]) -> None:
        """Otherwise a slip in `!broken` or `rev!=v3` would take every bed."""
        for condition in conditions:
            if problem := self._unknown(condition.subject):
                raise NoMatchingBed(problem.strip(), nearest="")

    def _unknown(self, subject: Subject) -> str:
        kind, name, known = subject.kind, subject.name, self._label_names
        if kind not in known or (subject.is_label and name not in known[kind]):
            if kind and f"{kind}.{name}" in known[""]:
                return f'A dot follows a device type. For the bed\'s own label, write "{kind}.{name}" in quotes.'
            if kind not in known:
                return f"No bed has a device of the type {quoted(kind)}. {_advice(kind, known.keys() - {''})}"
            if kind:
                fields = {"build", "product", "name"}
                return f"No {kind} has the label {quoted(name)}. {_advice(name, known[kind] | fields)}"
            on_devices = [f"{each}.{name}" for each in sorted(known) if name in known[each]]
            advice = f"Did you mean {on_devices[0]!r}?" if on_devices else _advice(name, known[""] | {"build"})
            return f"No bed has the label {quoted(name)}. {advice}"
        return ""

    @cached_property
    def _label_names(self) -> Mapping[str, set[str]]:
        """By device type, and under "" those of beds."""
        names: dict[str, set[str]] = {"": set()}
        for bed in self._beds.values():
            names[""].update(map(fold, bed.labels))
            for device in bed.devices:
                names.setdefault(device.kind, set()).update(map(fold, device.labels))
        return names


def _advice(word: str, known: set[str]) -> str:
    listed = ", ".join(sorted(known)[:_NAMES_SHOWN]) + (" and more" if len(known) > _NAMES_SHOWN else "")
    return nearest(word, known) or (f"The lab has {listed}." if known else "")


def _indexer(beds: Mapping[str, Bed]) -> Callable[[Subject], _BedsByValue]:
    return lru_cache(_SUBJECTS_KEPT)(partial(_beds_by_value, beds))


def _beds_by_value(beds: Mapping[str, Bed], subject: Subject) -> _BedsByValue:
    found: dict[Values, list[str]] = defaultdict(list)
    for name, bed in beds.items():
        for values in _values_in(bed, subject):
            found[values].append(name)
    return found


def _values_in(bed: Bed, subject: Subject) -> Iterator[Values]:
    if subject.is_bed_label:
        yield subject.in_labels(bed.labels)
    else:
        yield from (subject.on_device(device) for device in bed.devices if subject.kind in ("", device.kind))
