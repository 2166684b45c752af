"""Reads the version in a build's name, so that builds can be put in order."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from bedkeeper.contract.keys import fold

# Where a version begins, most likely first. The digits in "c9300_17.9" and "x86_64-1.2" belong to the product.
_STARTS = (
    re.compile(r"(?<!\d)\d+\.\d|(?<![^\W_])\d+_\d"),
    re.compile(r"(?<![^\W_])\d"),
    re.compile(r"\d"),
)
_PRERELEASE = re.compile(r"(?<![a-z])(dev|alpha|beta|pre|rc)(?![a-z])")
_STAGES = ("dev", "alpha", "beta", "pre", "rc", "")


class Version(NamedTuple):
    # The letters and digits before it, as "edge" in "Edge_10_6_2".
    product: str
    # Sorts from the earliest to the latest.
    order: tuple[tuple[int, ...], int, tuple[int, ...], tuple[str, ...]]


@lru_cache(maxsize=4096)
def version_in(build: str) -> Version | None:
    """None if it has no number."""
    build = fold(build)
    start = next((found.start() for pattern in _STARTS if (found := pattern.search(build))), None)
    if start is None:
        return None
    product = "".join(filter(str.isalnum, build[:start]))
    release, stage, rest = [*_PRERELEASE.split(build[start:], maxsplit=1), "", ""][:3]
    letters = tuple(re.findall(r"[^\W\d_]+", f"{release} {rest}"))
    order = (_numbers(release), _STAGES.index(stage), _numbers(rest), letters)
    return Version("" if product == "v" else product, order)


def _numbers(text: str) -> tuple[int, ...]:
    numbers = [int(each) for each in re.findall(r"\d+", text)]
    while numbers and not numbers[-1]:
        numbers.pop()
    return tuple(numbers)
