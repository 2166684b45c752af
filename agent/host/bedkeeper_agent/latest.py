"""A value that changes, and that tasks can follow."""

import asyncio
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Latest(Generic[_T]):
    """A follower that is slow skips to the newest value."""

    def __init__(self, until_known: _T) -> None:
        self.value = until_known
        self.is_known = False
        self._changed = asyncio.Event()

    def set(self, value: _T) -> None:
        self.value, self.is_known = value, True
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self) -> AsyncIterator[_T]:
        while True:
            changed = self._changed
            if self.is_known:
                yield self.value
            await changed.wait()
