"""Shows a long sequence a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from bedkeeper.contract.typed_values import whole_number

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class NumberedPage(Generic[_Row]):
    rows: Sequence[_Row]
    # From 1.
    number: int
    last: int
    total: int


def numbered_page(rows: Sequence[_Row], typed_number: str, size: int) -> NumberedPage[_Row]:
    """A page past the end is the last one, since a list may shrink while it is open."""
    last = max(1, -(-len(rows) // size))
    number = min(whole_number(typed_number or "1", "the page's number"), last)
    return NumberedPage(rows[(number - 1) * size : number * size], number, last, len(rows))
