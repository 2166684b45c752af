"""Ends streams and waiting calls that must not go on: at shutdown, or when their caller loses a token or a right."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bedkeeper.errors import BedkeeperError, Unavailable
from bedkeeper_common.auth import POLL_PERIOD


@dataclass(eq=False)
class _Stream:
    task: asyncio.Task[object]
    recheck: Callable[[], Awaitable[object]] | None
    ends_at_shutdown: bool
    ended_by: BedkeeperError | None = None

    def end(self, error: BedkeeperError) -> None:
        if self.ended_by is None:
            self.ended_by = error
            self.task.cancel()


class Streams:
    def __init__(self) -> None:
        self._open: set[_Stream] = set()
        self.stopping = False

    @contextmanager
    def open(
        self, recheck: Callable[[], Awaitable[object]] | None = None, *, ends_at_shutdown: bool = True
    ) -> Iterator[None]:
        """For the length of the current task's stream. `recheck` raises if its caller may no longer have it."""
        task = asyncio.current_task()
        assert task is not None
        self._open.add(stream := _Stream(task, recheck, ends_at_shutdown))
        try:
            yield
        except asyncio.CancelledError:
            if stream.ended_by is None or task.uncancel():
                raise
            raise stream.ended_by from None
        finally:
            self._open.discard(stream)

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(POLL_PERIOD.total_seconds())
            for stream in list(self._open):
                try:
                    if stream.recheck:
                        await stream.recheck()
                except BedkeeperError as error:
                    if stream in self._open:  # It may have ended during a check, and its task gone on to answer.
                        stream.end(error)

    def end_all(self) -> None:
        """A stream would otherwise use up the whole grace of a shutdown, during which no new call is served."""
        self.stopping = True
        for stream in self._open:
            if stream.ends_at_shutdown:
                stream.end(Unavailable("The service is stopping. Call again: nothing is lost."))
