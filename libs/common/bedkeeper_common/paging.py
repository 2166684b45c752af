"""Page tokens: opaque, and bound to the filter of the list that made them."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.errors import InvalidArgument

DEFAULT_PAGE_SIZE = 100
_CHECKSUM_BYTES = 8

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Page:
    size: int
    # Where the previous page ended; empty for the first.
    cursor: str
    scope: str

    def token(self, cursor: str) -> str:
        return base64.urlsafe_b64encode(_checksum(self.scope, cursor) + cursor.encode()).decode()

    def cut(self, rows: Sequence[_Row], cursor_of: Callable[[_Row], object]) -> tuple[Sequence[_Row], str]:
        """Split `size + 1` fetched rows into this page and the next page's token."""
        if len(rows) <= self.size:
            return rows, ""
        return rows[: self.size], self.token(str(cursor_of(rows[self.size - 1])))


def page_of(page_size: int, page_token: str, scope: str, *, most: int = MAX_PAGE_SIZE) -> Page:
    """The page that a request asks for. `scope` spells the list and its filter; a larger size is capped at `most`."""
    size = min(page_size or DEFAULT_PAGE_SIZE, most)
    if not page_token:
        return Page(size, "", scope)
    wrong_list = InvalidArgument("The page token belongs to another list or filter. Start again from the first page.")
    try:
        raw = base64.urlsafe_b64decode(page_token)
        cursor = raw[_CHECKSUM_BYTES:].decode()
    except ValueError as error:
        raise wrong_list from error
    if raw[:_CHECKSUM_BYTES] != _checksum(scope, cursor):
        raise wrong_list
    return Page(size, cursor, scope)


def _checksum(scope: str, cursor: str) -> bytes:
    return hashlib.sha256(f"{scope}\0{cursor}".encode()).digest()[:_CHECKSUM_BYTES]
