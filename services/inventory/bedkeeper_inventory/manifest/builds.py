"""Which names stand for the same build."""

from collections import defaultdict
from collections.abc import Iterable, Mapping


class Builds:
    def __init__(self, aliases: Iterable[tuple[str, str]]) -> None:
        """Each alias is a folded build and its folded base."""
        self._bases: dict[str, set[str]] = defaultdict(set)
        self._derived: dict[str, set[str]] = defaultdict(set)
        self._families: dict[str, frozenset[str]] = {}
        for build, base in aliases:
            self._bases[build].add(base)
            self._derived[base].add(build)

    def family_of(self, build: str) -> frozenset[str]:
        """Every name that resolves to a base that `build` resolves to."""
        if build not in self._bases and build not in self._derived:
            return frozenset({build})
        if build not in self._families:
            self._families[build] = frozenset(_reachable(_reachable({build}, self._bases), self._derived))
        return self._families[build]


def _reachable(start: set[str], steps: Mapping[str, set[str]]) -> set[str]:
    found, left = set(start), list(start)
    while left:
        new = steps.get(left.pop(), set()) - found
        found |= new
        left += new
    return found
