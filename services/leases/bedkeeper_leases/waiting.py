"""The waiters whose streams this replica serves. An idle one costs no connection and no query."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from uuid import uuid4

from bedkeeper.api.leases.v1.lease_service_pb2 import WaitForLeaseRequest, WaitForLeaseResponse
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common.callers import Caller
from bedkeeper_common.streams import Streams
from bedkeeper_common.tasks import to_completion
from bedkeeper_leases.commands import Acquire, Detach, Wait
from bedkeeper_leases.metrics import note_wait
from bedkeeper_leases.queue_positions import Position, positions_in
from bedkeeper_leases.service import Leases, sender_of
from bedkeeper_leases.views import Row

_FRESH = timedelta(milliseconds=500)
_SHORTEST_REST = timedelta(milliseconds=50)
# Reading positions takes at most a fifth of this replica's time, however long the queue.
_REST_PER_WORK = 4
# Those this far forward hear of a new position at once, and the rest at 100 a second.
_FRONT = 10
_TOLD_AT_ONCE, _TELL_EVERY = 5, timedelta(milliseconds=50)


def waiter_name(caller: Caller, *, run_id: str, request_id: str, is_service_run: bool) -> str:
    """Users can end the waits of their own requests and runs, but not those that a service started for them."""
    if run_id and not is_service_run:
        return f"run {run_id}"
    name = f"run {run_id}" if run_id else f"request {request_id or uuid4()}"
    return f"{caller.service} {name}" if caller.service else name


@dataclass(eq=False)
class _Stream:
    news: asyncio.Event = field(default_factory=asyncio.Event)
    position: Position | None = None
    # It was granted, timed out or passed over.
    is_out_of_line: bool = False
    grant: Row | None = None

    def fresh_grant(self) -> Row | None:
        """One that is old by this clock, as after a pause, may have lapsed. The database is asked about that."""
        age = self.grant and datetime.now(UTC) - datetime.fromisoformat(self.grant["granted_at"])
        return self.grant if isinstance(age, timedelta) and abs(age) < _FRESH else None


class Waits:
    def __init__(self, leases: Leases, streams: Streams) -> None:
        self.replica = uuid4()
        self._leases = leases
        self._streams = streams
        self._open_streams: dict[int, set[_Stream]] = defaultdict(set)
        self._stale = asyncio.Event()
        # Those whose position has changed, the longest untold first.
        self._untold: dict[_Stream, None] = {}
        self._has_untold = asyncio.Event()

    async def wait(
        self, asked: WaitForLeaseRequest, acquire: Acquire, timeout: timedelta, caller: Caller
    ) -> AsyncGenerator[WaitForLeaseResponse, None]:
        request = asked.acquire
        viewer, sender = self._leases.viewer(caller), sender_of(caller, request)
        name = waiter_name(
            caller, run_id=request.run_id, request_id=request.request_id, is_service_run=request.is_service_run
        )
        command = Wait(
            request=acquire,
            waiter=name,
            replica=self.replica,
            stream=uuid4(),
            timeout=timeout,
            is_shortlist=asked.is_shortlist,
            is_detached=asked.is_detached,
        )
        may_be_in_line = True
        try:
            while True:
                # To completion, or the detach below could overtake it and leave a waiter that nobody speaks for.
                answer = await to_completion(self._leases.ask(command, sender))
                may_be_in_line = "ticket" in answer and "lease" not in answer
                if not may_be_in_line:
                    break
                command = replace(command, deadline=datetime.fromisoformat(answer["deadline"]))
                with self._listening(answer["ticket"]) as stream:
                    while await stream.news.wait() and not stream.is_out_of_line:
                        stream.news.clear()
                        assert stream.position is not None
                        yield WaitForLeaseResponse(waiter=stream.position.shown_to(viewer))
                if grant := stream.fresh_grant():
                    answer, may_be_in_line = {"lease": grant}, False
                    break
            note_wait(answer)
            yield WaitForLeaseResponse(lease=viewer.lease(self._leases.accepted(answer, caller)["lease"]))
        finally:
            # The waiters of a replica that stops are kept for as long as those of one that is killed.
            if may_be_in_line and not self._streams.stopping:
                with suppress(Unavailable, OutcomeUnknown):
                    detach = Detach(waiter=name, stream=command.stream)
                    await to_completion(self._leases.store.change(detach, sender_of(caller)))

    def wake(self, ticket: int, grant: Row | None = None) -> None:
        for stream in self._open_streams.get(ticket, ()):
            stream.is_out_of_line, stream.grant = True, grant or stream.grant
            stream.news.set()

    def refresh(self) -> None:
        self._stale.set()

    async def read_positions(self) -> None:
        """One query tells every waiter its position. It also finds a grant whose notification was lost."""
        while await self._stale.wait():
            self._stale.clear()
            if not self._open_streams:
                continue
            started = time.monotonic()
            try:
                await self._read_positions_once()
            except Unavailable:
                self._stale.set()
            await asyncio.sleep(
                max(_SHORTEST_REST.total_seconds(), _REST_PER_WORK * min(time.monotonic() - started, 0.25))
            )

    async def _read_positions_once(self) -> None:
        # Taken first: a stream that is newer than the snapshot would be missing from it.
        known = [(ticket, stream) for ticket, streams in self._open_streams.items() for stream in streams]
        positions = positions_in(await self._leases.queries.queue())
        for ticket, stream in known:
            if ticket not in positions or positions[ticket] != stream.position:
                is_first_news, stream.position = stream.position is None, positions.get(ticket)
                stream.is_out_of_line |= stream.position is None
                if is_first_news or stream.position is None or stream.position.number <= _FRONT:
                    stream.news.set()
                else:
                    self._untold[stream] = None
                    self._has_untold.set()

    async def send_positions(self) -> None:
        """Each grant moves everyone up. Told at once, a long queue would hold up the next grant."""
        while await self._has_untold.wait():
            for stream in list(islice(self._untold, _TOLD_AT_ONCE)):
                del self._untold[stream]
                stream.news.set()
            if not self._untold:
                self._has_untold.clear()
            await asyncio.sleep(_TELL_EVERY.total_seconds())

    @contextmanager
    def _listening(self, ticket: int) -> Iterator[_Stream]:
        self._open_streams[ticket].add(stream := _Stream())
        self.refresh()
        try:
            yield stream
        finally:
            self._untold.pop(stream, None)
            self._open_streams[ticket].discard(stream)
            if not self._open_streams[ticket]:
                del self._open_streams[ticket]
