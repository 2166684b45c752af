"""Remembers slow work. Nothing may be cached here whose answer could change."""

from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from bedkeeper_common.shared_calls import SharedCalls

_Value = TypeVar("_Value")


class SharedCache(Generic[_Value]):
    """Callers who ask for one key at once share one computation. A failure is shared, and not remembered."""

    def __init__(self, capacity: int, size_of: Callable[[_Value], int] | None = None) -> None:
        self._values: LRUCache[Hashable, _Value] = LRUCache(capacity, size_of)
        self._computing: SharedCalls[_Value] = SharedCalls(self.put)

    async def get(self, key: Hashable, compute: Callable[[], Coroutine[Any, Any, _Value]]) -> _Value:
        if key in self._values:
            return self._values[key]
        return await self._computing.run(key, compute)

    def put(self, key: Hashable, value: _Value) -> None:
        if self._values.getsizeof(value) <= self._values.maxsize:
            self._values[key] = value

    def pop(self, key: Hashable) -> _Value | None:
        return self._values.pop(key, None)
