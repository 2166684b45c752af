"""The waiters whose streams this replica serves. An idle one costs no connection and no query."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice
from uuid import uuid4

from bedkeeper.api.leases.v1.lease_service_pb2 import AcquireLeaseRequest, WaitForLeaseResponse
from bedkeeper.errors import OutcomeUnknown, Unavailable
from bedkeeper_common.callers import Caller
from bedkeeper_common.streams import Streams
from bedkeeper_common.tasks import to_completion
from bedkeeper_leases.metrics import note_wait
from bedkeeper_leases.places import Place, places_in
from bedkeeper_leases.service import Leases
from bedkeeper_leases.views import Row

_FRESH = timedelta(milliseconds=500)
_SHORTEST_REST = timedelta(milliseconds=50)
# Reading places takes at most a fifth of this replica's time, however long the queue.
_REST_PER_WORK = 4
# Those this far forward hear of a new place at once, and the rest at 100 a second.
_FRONT = 10
_TOLD_AT_ONCE, _TELL_EVERY = 5, timedelta(milliseconds=50)


def waiter_name(caller: Caller, *, run_id: str, request_id: str) -> str:
    """A run is the user's own request. A wait that a service has named is out of the user's reach."""
    if run_id:
        return f"run {run_id}"
    name = f"request {request_id or uuid4()}"
    return f"{caller.service} {name}" if caller.service else name


@dataclass(eq=False)
class _Seat:
    news: asyncio.Event = field(default_factory=asyncio.Event)
    place: Place | None = None
    # It is no longer in line: it was granted, timed out or passed over.
    called: bool = False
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
        self._seats: dict[int, set[_Seat]] = defaultdict(set)
        self._stale = asyncio.Event()
        # Those whose place has changed, the longest untold first.
        self._untold: dict[_Seat, None] = {}
        self._has_untold = asyncio.Event()

    async def wait(
        self, request: AcquireLeaseRequest, wish: Row, caller: Caller
    ) -> AsyncGenerator[WaitForLeaseResponse, None]:
        viewer = self._leases.viewer(caller)
        name = waiter_name(caller, run_id=request.run_id, request_id=request.request_id)
        stream = {"waiter": name, "replica": str(self.replica), "stream": str(uuid4())}
        may_be_in_line = True
        try:
            while True:
                # To completion, or the detach below could overtake it and leave a waiter that nobody speaks for.
                answer = await to_completion(self._leases.try_change("wait", request, caller, **wish, **stream))
                may_be_in_line = "ticket" in answer and "lease" not in answer
                if not may_be_in_line:
                    break
                wish = wish | {"rejoins": True}
                with self._seated(answer["ticket"]) as seat:
                    while await seat.news.wait() and not seat.called:
                        seat.news.clear()
                        assert seat.place is not None
                        yield WaitForLeaseResponse(waiter=seat.place.shown_to(viewer))
                if grant := seat.fresh_grant():
                    answer, may_be_in_line = {"lease": grant}, False
                    break
            note_wait(answer)
            yield WaitForLeaseResponse(lease=viewer.lease(self._leases.accepted(answer, caller)["lease"]))
        finally:
            # The waiters of a replica that stops are kept for as long as those of one that is killed.
            if may_be_in_line and not self._streams.stopping:
                with suppress(Unavailable, OutcomeUnknown):
                    await to_completion(self._leases.store.change({"action": "detach", "caller": caller.name} | stream))

    def call(self, ticket: int, grant: Row | None = None) -> None:
        for seat in self._seats.get(ticket, ()):
            seat.called, seat.grant = True, grant or seat.grant
            seat.news.set()

    def refresh(self) -> None:
        self._stale.set()

    async def keep_places(self) -> None:
        """One query tells every waiter its place. It also finds a call whose notification was lost."""
        while await self._stale.wait():
            self._stale.clear()
            if not self._seats:
                continue
            started = time.monotonic()
            try:
                await self._tell_places()
            except Unavailable:
                self._stale.set()
            await asyncio.sleep(
                max(_SHORTEST_REST.total_seconds(), _REST_PER_WORK * min(time.monotonic() - started, 0.25))
            )

    async def _tell_places(self) -> None:
        # Taken first: a seat that is newer than the snapshot would be missing from it.
        seats = [(ticket, seat) for ticket, seated in self._seats.items() for seat in seated]
        places = places_in(await self._leases.store.queue())
        for ticket, seat in seats:
            if ticket not in places or places[ticket] != seat.place:
                is_first_news, seat.place = seat.place is None, places.get(ticket)
                seat.called |= seat.place is None
                if is_first_news or seat.place is None or seat.place.position <= _FRONT:
                    seat.news.set()
                else:
                    self._untold[seat] = None
                    self._has_untold.set()

    async def keep_telling(self) -> None:
        """Each grant moves everyone up. Told at once, a long queue would hold up the next grant."""
        while await self._has_untold.wait():
            for seat in list(islice(self._untold, _TOLD_AT_ONCE)):
                del self._untold[seat]
                seat.news.set()
            if not self._untold:
                self._has_untold.clear()
            await asyncio.sleep(_TELL_EVERY.total_seconds())

    @contextmanager
    def _seated(self, ticket: int) -> Iterator[_Seat]:
        self._seats[ticket].add(seat := _Seat())
        self.refresh()
        try:
            yield seat
        finally:
            self._untold.pop(seat, None)
            self._seats[ticket].discard(seat)
            if not self._seats[ticket]:
                del self._seats[ticket]
