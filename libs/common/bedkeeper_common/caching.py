"""Remembers slow work. Nothing may be cached here whose answer could change."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

_Value = TypeVar("_Value")


class SharedCache(Generic[_Value]):
    """Callers who ask for one key at once share one computation. A failure is shared, and not remembered."""

    def __init__(self, capacity: int, size_of: Callable[[_Value], int] | None = None) -> None:
        self._values: LRUCache[Hashable, _Value] = LRUCache(capacity, size_of)
        self._computing: dict[Hashable, asyncio.Task[_Value]] = {}

    async def get(self, key: Hashable, compute: Callable[[], Coroutine[Any, Any, _Value]]) -> _Value:
        if key in self._values:
            return self._values[key]
        if key not in self._computing:
            self._computing[key] = task = asyncio.create_task(compute())
            task.add_done_callback(lambda _: self._finish(key))
        # One caller's deadline must not fail the others.
        return await asyncio.shield(self._computing[key])

    def put(self, key: Hashable, value: _Value) -> None:
        if self._values.getsizeof(value) <= self._values.maxsize:
            self._values[key] = value

    def pop(self, key: Hashable) -> _Value | None:
        return self._values.pop(key, None)

    def _finish(self, key: Hashable) -> None:
        task = self._computing.pop(key)
        if not task.cancelled() and task.exception() is None:
            self.put(key, task.result())
