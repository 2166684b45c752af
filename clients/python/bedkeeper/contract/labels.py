"""Labels, whose value is text or a list, and their form in the API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Union

from typing_extensions import TypeAlias

from bedkeeper.api.inventory.v1.bed_pb2 import BedFacts, Device, LabelList

Labels: TypeAlias = Mapping[str, Union[str, tuple[str, ...]]]


def label_texts(labels: Labels) -> dict[str, str]:
    return {name: value if isinstance(value, str) else ",".join(value) for name, value in labels.items()}


def label_lists(labels: Labels) -> dict[str, LabelList]:
    return {name: LabelList(values=value) for name, value in labels.items() if not isinstance(value, str)}


def declared_labels(owner: BedFacts | Device) -> Labels:
    return {**owner.labels, **{name: tuple(each.values) for name, each in owner.label_lists.items()}}
