"""What a `--where` condition means. The hub chooses beds by it, and a job's tests, which cannot ask, judge theirs."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Optional, Protocol

from typing_extensions import TypeAlias

from bedkeeper.contract.keys import fold
from bedkeeper.contract.labels import Labels
from bedkeeper.contract.versions import version_in

ORDERINGS: Mapping[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
HAS, IN = "has", "in"
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)")


class Value(NamedTuple):
    text: str
    # What a build derives from.
    base: str = ""


# None if the label is missing, or no build is known.
Values: TypeAlias = Optional[tuple[Value, ...]]


class DescribedDevice(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def product(self) -> str: ...
    @property
    def labels(self) -> Labels: ...
    @property
    def build(self) -> str: ...
    @property
    def base(self) -> str: ...
    @property
    def known_builds(self) -> tuple[str, ...]: ...


class Subject(NamedTuple):
    """What a condition is about. Its names are folded."""

    # A device type. Empty for the bed.
    kind: str
    name: str
    # False for "build", and for a device's "product" and "name".
    is_label: bool = True

    @property
    def is_build(self) -> bool:
        return self.name == "build" and not self.is_label

    @property
    def is_bed_label(self) -> bool:
        return self.is_label and not self.kind

    def in_labels(self, labels: Labels) -> Values:
        for name, value in labels.items():
            if fold(name) == self.name:
                return (Value(value),) if isinstance(value, str) else tuple(map(Value, value))
        return None

    def on_device(self, device: DescribedDevice) -> Values:
        if self.is_label:
            return self.in_labels(device.labels)
        if self.is_build:
            return tuple(Value(b, device.base if b == device.build else "") for b in device.known_builds) or None
        text = device.name if self.name == "name" else device.product
        return (Value(text),) if text else None


@dataclass(frozen=True)
class Condition:
    subject: Subject
    # HAS, IN or one of ORDERINGS.
    test: str
    # Folded.
    operands: tuple[str, ...]
    is_negated: bool
    typed: str

    def holds(self, values: Values) -> bool:
        if self.test == HAS:
            return (values is not None) != self.is_negated
        if self.subject.is_build:
            # An unknown build may be the very one that `!=` is to keep out.
            return values is not None and all(self._holds_for_build(each) != self.is_negated for each in values)
        return any(self._holds_for_text(each.text) for each in values or ()) != self.is_negated

    def _holds_for_text(self, text: str) -> bool:
        if self.test == IN:
            return fold(text) in self.operands
        return is_number(text) and ORDERINGS[self.test](Decimal(text), Decimal(self.operands[0]))

    def _holds_for_build(self, build: Value) -> bool:
        if self.test != IN:
            return _compares(build, ORDERINGS[self.test], self.operands[0])
        names = {fold(name) for name in build if name}
        return any(wanted in names or _compares(build, operator.eq, wanted) for wanted in self.operands)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _compares(build: Value, compare: Callable[[Any, Any], bool], operand: str) -> bool:
    """An operand that names a product is compared only with that product's builds."""
    if wanted := version_in(operand):
        for version in filter(None, map(version_in, build)):
            if wanted.product in ("", version.product):
                return compare(version.order, wanted.order)
    return False


def label_conditions(labels: Mapping[str, str]) -> list[Condition]:
    """What `--label` asks for."""
    return [
        Condition(Subject("", fold(name)), IN, (fold(value),), False, f"{name}={value}")
        for name, value in sorted(labels.items())
    ]


def kinds_named(conditions: Iterable[Condition]) -> list[str]:
    return list(dict.fromkeys(each.subject.kind for each in conditions if each.subject.kind))


def for_devices(conditions: Iterable[Condition], kind: str, *, is_judged: bool) -> list[Condition]:
    """Those on a type of device. `is_judged` says whether the bed's build is that of this type."""
    return [c for c in conditions if c.subject.kind == kind or (is_judged and c.subject == Subject("", "build", False))]


def meets(device: DescribedDevice, conditions: Iterable[Condition]) -> bool:
    return all(each.holds(each.subject.on_device(device)) for each in conditions)


def lacking_labels(labels: Labels, conditions: Iterable[Condition]) -> Iterator[str]:
    """Each completes "the bed ..."."""
    for each in conditions:
        if each.subject.is_bed_label and not each.holds(values := each.subject.in_labels(labels)):
            if values is None:
                yield f"has no label {each.subject.name}"
            else:
                is_plain = each.test == IN and not each.is_negated
                wanted = f"not {' or '.join(each.operands)}" if is_plain else f"which fails {each.typed}"
                yield f"has {each.subject.name}={','.join(value.text for value in values)}, {wanted}"


def lacking_devices(
    devices: Iterable[DescribedDevice], kind: str, count: int, conditions: Iterable[Condition]
) -> Iterator[str]:
    """Says so if too few devices of a type meet the conditions on it. A count of zero stands for the whole bed.

    A whole bed needs one device that meets them all, and the bed's build on every device.
    """
    devices, conditions = list(devices), list(conditions)
    builds = [] if count else [each for each in conditions if not each.subject.kind]
    if other := next((device for device in devices if not meets(device, builds)), None):
        carried = ", ".join(other.known_builds) or "no known build"
        yield f"has {carried} on {other.name}, which fails {', '.join(each.typed for each in builds)}"
    elif (present := sum(meets(device, conditions) for device in devices)) < max(count, 1):
        wanted = ", ".join(each.typed for each in conditions)
        yield f"has {present} {kind} with {wanted}, not {count}" if present else f"has no {kind} with {wanted}"
