"""What a test's `bed` markers ask for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from bedkeeper.bed_fit import BedRequest
from bedkeeper.contract.device_types import standard_type
from bedkeeper.contract.keys import fold
from bedkeeper.pytest_plugin import shared_scope_of
from bedkeeper.resources.options import need_of, where_of


def bed_request_of(test: pytest.Item) -> BedRequest:
    """The markers merge, and the nearest wins for each argument."""
    options: dict[str, Any] = {}
    for marker in _nearest_first(test):
        if marker.name == "bed":
            options = ({"name": marker.args[0]} if marker.args else {}) | dict(marker.kwargs) | options
    return BedRequest(options.pop("name", None), options)


def shared_request_of(test: pytest.Item) -> BedRequest:
    """One bed for all the tests that will share this test's: the most that any asks for.

    Every `where` applies. In any other conflict, this test wins.
    """
    node = test.getparent(shared_scope_of(test) or pytest.Function) or test
    others = (each for each in test.session.items if shared_scope_of(each) and node in each.listchain())
    options: dict[str, Any] = {}
    labels: dict[str, str] = {}
    where: list[str] = []
    devices, addresses = Counter[str](), Counter[str]()
    for each in map(bed_request_of, (test, *others)):
        given = {"name": each.name, **each.options}
        options = {name: value for name, value in given.items() if value is not None} | options
        labels = dict(given.get("labels") or {}) | labels
        where += [text for text in where_of(given.get("where")) if text not in where]
        counts = Counter[str]()
        for device in need_of({"need": given.get("need")}).devices:
            counts[fold(standard_type(device.type))] += device.count
        devices |= counts
        wanted = given.get("addresses") or {}
        addresses |= Counter(wanted if isinstance(wanted, Mapping) else {"": wanted})
    options |= {"need": dict(devices), "labels": labels, "where": where, "addresses": dict(addresses)}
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
