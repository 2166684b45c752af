"""What a test's `bed` markers ask for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest


@dataclass(frozen=True)
class BedRequest:
    name: str | None
    options: Mapping[str, Any]


def bed_request_of(test: pytest.Item) -> BedRequest:
    """The markers merge, and the nearest wins for each argument."""
    options: dict[str, Any] = {}
    for marker in _nearest_first(test):
        if marker.name == "bed":
            options = ({"name": marker.args[0]} if marker.args else {}) | dict(marker.kwargs) | options
    return BedRequest(options.pop("name", None), options)


def _nearest_first(test: pytest.Item) -> Iterator[pytest.Mark]:
    """pytest's own order has a function before its parameter, and a base class before its subclass."""
    if hasattr(test, "callspec"):
        yield from test.callspec.marks
    for node in reversed(test.listchain()):
        classes = node.obj.__mro__ if isinstance(node, pytest.Class) else ()
        # Under pytest 6 a class lists its bases' markers too, so the last class to list one is its own.
        depths = {id(marker): depth for depth, each in enumerate(classes) for marker in _markers_on(each)}
        yield from sorted(node.own_markers, key=lambda marker: depths.get(id(marker), -1))


def _markers_on(holder: type) -> list[object]:
    listed = vars(holder).get("pytestmark", [])
    return [getattr(each, "mark", each) for each in (listed if isinstance(listed, list) else [listed])]
