"""`Client.leases`: reading leases and their history, and the changes that need no run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from datetime import timedelta
from typing import Union

from google.protobuf.message import Message
from typing_extensions import TypeAlias, Unpack

from bedkeeper.api.inventory.v1 import bed_pb2
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import (
    EVENT_KIND_RESUMED,
    LEASE_STATE_SUSPENDED,
    TERM_HEARTBEAT,
    Closure,
    Event,
    KeySet,
    KeyState,
    Lease,
    Waiter,
)
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import (
    GetRunRequest,
    GetRunResponse,
    RecheckRunRequest,
    RecheckRunResponse,
)
from bedkeeper.bookings import Booking
from bedkeeper.contract import keys
from bedkeeper.contract.ids import as_id
from bedkeeper.contract.lease_words import is_on
from bedkeeper.contract.limits import MAX_KEYS_PAGE_SIZE, MAX_PAGE_SIZE
from bedkeeper.contract.pins import AGENT, BROKER
from bedkeeper.errors import BedkeeperError, InvalidArgument, NotAvailableToYou, NotFound
from bedkeeper.holding.acquiring import acquire_locks
from bedkeeper.holding.dead_processes import descends_from, identity_of
from bedkeeper.holding.held_lease import Holding, OnLost, is_renewed_by
from bedkeeper.holding.reclaiming import reclaim_if_gone
from bedkeeper.resources.options import (
    DurationLike,
    LockOptions,
    duration_of,
    heartbeat_tenure,
    require_known,
    tenure_of,
    wait_of,
)
from bedkeeper.transport.cancellation import sleep
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.streams import Stream

# A lease, its id, or the name of a bed or lock on which the caller has one lease.
_TIME_TO_CUT, _CUT_POLL = timedelta(seconds=3), timedelta(milliseconds=100)

LeaseReference: TypeAlias = Union[Booking, Holding, Lease, str]

# An audit or a prune goes through the whole history, in small steps.
_CHORE_TIMEOUT = timedelta(hours=6)
# A report may cover years.
_REPORT_TIMEOUT = timedelta(minutes=2)


class Leases:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, lease: LeaseReference, *, mine: bool = True) -> Lease:
        """A bed's name stands for the caller's lease on it or, without `mine`, for anyone's."""
        request = api.GetLeaseRequest(lease_id=self.id_of(lease, mine=mine))
        return self._connection.call(request, api.GetLeaseResponse).lease

    def live(
        self,
        *,
        mine: bool = False,
        with_shared: bool = False,
        holder: str = "",
        key_prefix: str = "",
        beds: Iterable[str] = (),
        page_size: int = MAX_PAGE_SIZE,
    ) -> Iterator[Lease]:
        """The leases that have not ended, oldest first. With `beds`, only the bookings of those.

        `with_shared` adds to `mine` the leases that others share with the caller.
        """
        request = api.ListLeasesRequest(
            mine=mine,
            with_shared=with_shared,
            holder=holder,
            key_prefix=keys.fold(key_prefix),
            labels=beds,
            page_size=page_size,
        )
        for page in self._connection.pages(request, api.ListLeasesResponse):
            yield from page.leases

    def history(
        self,
        *,
        key: str = "",
        key_prefix: str = "",
        user: str = "",
        lease_id: str = "",
        within: DurationLike | None = None,
    ) -> Iterator[Event]:
        """Newest first."""
        request = api.ListEventsRequest(
            key=keys.fold(key),
            key_prefix=keys.fold(key_prefix),
            user=user,
            lease_id=lease_id,
            within=duration_of(within),
        )
        for page in self._connection.pages(request, api.ListEventsResponse):
            yield from page.events

    def page_of_history(self, size: int, token: str = "", *, key_prefix: str = "") -> api.ListEventsResponse:
        """Part of `history()`. Its `next_page_token`, if it has one, gives the older events."""
        request = api.ListEventsRequest(key_prefix=keys.fold(key_prefix), page_size=size, page_token=token)
        return self._connection.call(request, api.ListEventsResponse)

    def usage(self, within: DurationLike, *, bed: str = "") -> api.GetUsageResponse:
        """The sums behind `Client.usage`. For one bed it also gives who held it when."""
        request = api.GetUsageRequest(within=duration_of(within), bed=bed)
        return self._connection.call(request, api.GetUsageResponse, timeout=_REPORT_TIMEOUT)

    def watch(
        self, *, key_prefix: str = "", after: int | None = None, on_start: Callable[[int], object] | None = None
    ) -> Generator[Event, None, None]:
        """Events as they happen, from now or from after a sequence number. It outlasts outages with no gap or repeat.

        The watch begins at the first read, and `on_start` then hears the sequence that it follows.
        """
        request = api.WatchEventsRequest(key_prefix=keys.fold(key_prefix), after=after)
        with closing(Stream(self._connection, request)) as stream:
            for batch in stream:
                if on_start and stream.retry_for != timedelta.max:
                    on_start(batch.cursor if after is None else after)
                request.after, stream.retry_for = batch.cursor, timedelta.max
                yield from batch.events

    def queue(self, of_keys: Iterable[str] = ()) -> Iterator[Waiter]:
        """In the order of service."""
        request = api.ListWaitersRequest(keys=of_keys, page_size=MAX_PAGE_SIZE)
        for page in self._connection.pages(request, api.ListWaitersResponse):
            yield from page.waiters

    def lock(
        self, *names: str, duration: DurationLike | None = None, request_id: str = "", **options: Unpack[LockOptions]
    ) -> Lease:
        """Book things that are not in the manifest, such as licences: all of them or none."""
        return self._lock(
            names, api.AcquireLeaseRequest(duration=duration_of(duration), request_id=request_id), options
        )

    def hold(
        self,
        *names: str,
        ttl: DurationLike | None = None,
        preempt: bool = True,
        on_lost: OnLost | None = None,
        **options: Unpack[LockOptions],
    ) -> Holding:
        """`lock`, by heartbeat. See `Client.hold`."""
        request = api.AcquireLeaseRequest(tenure=heartbeat_tenure(ttl, identity_of(os.getpid()), preempt=preempt))
        return Holding(self._connection, self._lock(names, request, options), on_lost=on_lost)

    def checkpoint(self, lease: LeaseReference, *, wait: DurationLike = "8h") -> bed_pb2.Booking | None:
        """`Holding.checkpoint` and a fence check, for a lease that something else keeps.

        Only the work that a heartbeat lease is for can be between steps. Anywhere else this yields as `give_way` does.
        If the lease has ever resumed after maintenance, it gives the bed as it now is, or raises `ManifestChanged`.
        """
        found = self.get(lease)
        beats = found.term == TERM_HEARTBEAT
        if beats and not (isinstance(lease, (Booking, Holding)) or _is_held_for_this_process(found)):
            self.give_way(found)
            self.check_fence(found)
            return self._recheck_if_resumed(found)
        with Holding(self._connection, found, borrowed=True) as holding:
            try:
                holding.checkpoint(wait=wait)
            except BaseException:
                # The caller may go on to its next step, so the process that keeps the lease must stop it.
                if beats and holding.lease.state == LEASE_STATE_SUSPENDED:
                    with suppress(BedkeeperError):
                        ending = api.ReleaseLeaseRequest(lease_id=found.lease_id, process_may_be_running=True)
                        self._connection.call(ending, api.ReleaseLeaseResponse)
                raise
            holding.fence()
        return self._recheck_if_resumed(found)

    def _recheck_if_resumed(self, lease: Lease) -> bed_pb2.Booking | None:
        # The history is asked, because the lease may have yielded and resumed before this process began.
        if lease.run_id and any(event.kind == EVENT_KIND_RESUMED for event in self.history(lease_id=lease.lease_id)):
            return self._connection.call(RecheckRunRequest(run_id=lease.run_id), RecheckRunResponse).booking
        return None

    def give_way(self, lease: LeaseReference) -> Lease:
        """Yield to the maintenance that is asking, if any. The lease is suspended until it has its keys again.

        A lease that another process holds by heartbeat is pre-empted instead, since that process is in mid-step.
        """
        lease_id = self.id_of(lease)
        is_own = isinstance(lease, Holding) or is_renewed_by(self._connection, lease_id)
        request = api.YieldLeaseRequest(lease_id=lease_id, process_may_be_running=not is_own)
        return reclaim_if_gone(self._connection, self._connection.call(request, api.YieldLeaseResponse).lease)

    def freeze(self, of_keys: Iterable[str], reason: str, *, request_id: str = "") -> str:
        """For admins. Gives the freeze's id."""
        request = api.FreezeKeysRequest(keys=map(keys.fold, of_keys), reason=reason, request_id=request_id)
        return self._connection.call(request, api.FreezeKeysResponse).freeze_id

    def thaw(
        self, of_keys: Iterable[str], reason: str, *, force: bool = False, freeze_id: str = "", request_id: str = ""
    ) -> api.ThawKeysResponse:
        """With `freeze_id`, it lifts only that freeze."""
        request = api.ThawKeysRequest(
            keys=map(keys.fold, of_keys), reason=reason, force=force, freeze_id=freeze_id, request_id=request_id
        )
        return self._connection.call(request, api.ThawKeysResponse)

    def key_states(self, *prefixes: str) -> Iterator[KeyState]:
        """The keys that are held, frozen, pinned, earmarked, unhealthy, or being cleaned or checked."""
        request = api.ListKeysRequest(prefixes=prefixes, page_size=MAX_KEYS_PAGE_SIZE)
        for page in self._connection.pages(request, api.ListKeysResponse):
            yield from page.keys

    def marks_left_by(self, lease: Lease) -> list[KeyState]:
        """The keys of an ended lease that are frozen, or still pinned for its job, instrument, process or sessions.

        An agent or a broker that is running clears its pin in a moment, so this waits up to 3 s for that.
        """
        give_up_at = time.monotonic() + _TIME_TO_CUT.total_seconds()
        while True:
            states = [state for state in self.key_states(*lease.keys) if state.key in lease.keys]
            pins = {each.key: [pin.service for pin in each.pins if pin.lease_id == lease.lease_id] for each in states}
            if time.monotonic() > give_up_at or all({AGENT, BROKER}.isdisjoint(each) for each in pins.values()):
                return [state for state in states if state.freezes or pins[state.key]]
            sleep(_CUT_POLL.total_seconds())

    def closure(self) -> Closure | None:
        """Why the lab grants nothing after a restore or a failover. None if it is open."""
        answer = self._connection.call(api.ListKeysRequest(page_size=1), api.ListKeysResponse)
        return answer.closure if answer.HasField("closure") else None

    def reopen(self, of_keys: Iterable[str], reason: str) -> bool:
        """For admins. With no keys, the whole lab. False if it was open."""
        request = api.ReopenLabRequest(keys=map(keys.fold, of_keys), reason=reason)
        return self._connection.call(request, api.ReopenLabResponse).was_closed

    def check_fence(self, lease: LeaseReference) -> None:
        """Raises unless the lease gives the caller the right to touch its devices now."""
        self._connection.call(api.CheckFenceRequest(lease_id=self.id_of(lease)), api.CheckFenceResponse)

    def transfer(self, lease: LeaseReference, to: str, *, request_id: str = "") -> Lease:
        request = api.TransferLeaseRequest(lease_id=self.id_of(lease), to_user=to, request_id=request_id)
        return self._connection.call(request, api.TransferLeaseResponse).lease

    def share(self, lease: LeaseReference, user: str, *, request_id: str = "") -> Lease:
        """Let a colleague log in, command instruments, and run and read jobs, in their own name."""
        request = api.ShareLeaseRequest(lease_id=self.id_of(lease), user=user, request_id=request_id)
        return self._connection.call(request, api.ShareLeaseResponse).lease

    def unshare(self, lease: LeaseReference, user: str, *, request_id: str = "") -> Lease:
        """The colleague can start nothing more. Their sessions are then cut, and their job is cancelled."""
        request = api.UnshareLeaseRequest(lease_id=self.id_of(lease), user=user, request_id=request_id)
        return self._connection.call(request, api.UnshareLeaseResponse).lease

    def force_release(self, lease: LeaseReference, reason: str) -> Lease:
        """For admins. A bed's name stands for the one lease on it, whoever holds that."""
        request = api.ForceReleaseLeaseRequest(lease_id=self.id_of(lease, mine=False), reason=reason)
        return reclaim_if_gone(self._connection, self._connection.call(request, api.ForceReleaseLeaseResponse).lease)

    def audit(self, *, rebuild: bool = False) -> api.AuditLeasesResponse:
        return self._connection.call(
            api.AuditLeasesRequest(rebuild=rebuild), api.AuditLeasesResponse, timeout=_CHORE_TIMEOUT
        )

    def prune(self, older_than: DurationLike) -> int:
        """Gives the number of events deleted."""
        request = api.PruneHistoryRequest(older_than=duration_of(older_than))
        return self._connection.call(request, api.PruneHistoryResponse, timeout=_CHORE_TIMEOUT).events_deleted

    def id_of(self, lease: LeaseReference, *, mine: bool = True) -> str:
        if isinstance(lease, Holding):
            return lease.lease.lease_id
        if not isinstance(lease, str):
            return lease.lease_id
        named = self._named_lease(lease, api.GetLeaseRequest(lease_id=as_id(lease)), api.GetLeaseResponse, mine=mine)
        return named.lease_id if named else as_id(lease)

    def run_id_of(self, run: str) -> str:
        named = self._named_lease(run, GetRunRequest(run_id=as_id(run)), GetRunResponse, mine=True)
        return named.run_id if named else as_id(run)

    def _lock(self, names: Iterable[str], request: api.AcquireLeaseRequest, options: LockOptions) -> Lease:
        require_known(options, LockOptions.__optional_keys__)
        wanted = KeySet(keys=[keys.LOCK + keys.fold(name).removeprefix(keys.LOCK) for name in names])
        note, station = options.get("note", ""), options.get("station", "")
        request.MergeFrom(api.AcquireLeaseRequest(keys=wanted, note=note, station=station, tenure=tenure_of(options)))
        return acquire_locks(self._connection, request, wait_of(options), options.get("on_wait"))

    def _named_lease(self, text: str, read_by_id: Message, answer: type[Message], *, mine: bool) -> Lease | None:
        """None if the text is to be taken as an id. A bed's name can look like one, so the lab is asked."""
        if not as_id(text):
            return self._only_lease_on(text, mine=mine)
        try:
            self._connection.call(read_by_id, answer)
        except (NotFound, NotAvailableToYou):
            with suppress(NotFound):
                return self._only_lease_on(text, mine=mine)
        return None

    def _only_lease_on(self, name: str, *, mine: bool) -> Lease:
        if not (folded := keys.fold(name)):
            raise InvalidArgument("The lease is empty. Give its id, or the name of its bed.")

        def on_it(leases: Iterable[Lease]) -> list[Lease]:
            return [lease for lease in leases if is_on(lease, name) or folded in lease.keys]

        found = on_it(self.live(mine=mine))
        if mine and not found:
            found = on_it(self.live(mine=True, with_shared=True))
        if not found:
            whose = "You hold no" if mine else "There is no"
            raise NotFound(f"{whose} lease on {name!r}, and it is not a lease id. `bedkeeper lease list` shows them.")
        if len(found) > 1:
            ids = ", ".join(lease.lease_id for lease in found)
            raise InvalidArgument(f"There are {len(found)} leases on {name}. Name one by its id: {ids}.")
        return found[0]


def _is_held_for_this_process(lease: Lease) -> bool:
    return os.getenv("BEDKEEPER_LEASE") == lease.lease_id or descends_from(lease.process)
