"""Work that callers share, and that goes on when they hang up."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class SharedCalls(Generic[_T]):
    """Callers who ask for one key at once share one task, and its result or failure."""

    def __init__(self, on_result: Callable[[Hashable, _T], None] = lambda _key, _result: None) -> None:
        self._on_result = on_result
        self._running: dict[Hashable, asyncio.Task[_T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        self.start(key, work)
        # One caller's deadline must not fail the others.
        return await asyncio.shield(self._running[key])

    def start(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        if key not in self._running:
            self._running[key] = asyncio.create_task(work())
            self._running[key].add_done_callback(lambda _: self._forget(key))

    async def finish(self) -> None:
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _forget(self, key: Hashable) -> None:
        task = self._running.pop(key)
        if not task.cancelled() and task.exception() is None:
            self._on_result(key, task.result())
