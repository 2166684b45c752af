"""Work that callers share, and that goes on when they hang up."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class SharedCalls(Generic[_T]):
    """A provider takes a code or a refresh token once, so its answer must be neither asked for twice nor dropped."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[_T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        self.start(key, work)
        return await asyncio.shield(self._running[key])

    def start(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        if key not in self._running:
            self._running[key] = asyncio.create_task(work())
            self._running[key].add_done_callback(lambda _: self._forget(key))

    async def finish(self) -> None:
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _forget(self, key: Hashable) -> None:
        if not (task := self._running.pop(key)).cancelled():
            task.exception()  # Its callers may all have left.
