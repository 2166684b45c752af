"""The blocking client."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self, Unpack

from bedkeeper.api.agent.v1.connection_service_pb2 import BedConnection
from bedkeeper.api.agent.v1.power_service_pb2 import PowerReading
from bedkeeper.api.inventory.v1.bed_pb2 import BedMatch
from bedkeeper.api.inventory.v1.instrument_service_pb2 import LocateInstrumentRequest, LocateInstrumentResponse
from bedkeeper.api.leases.v1.lease_pb2 import KeyState, Lease, Tenure
from bedkeeper.api.leases.v1.lease_service_pb2 import ReleaseLeaseRequest, ReleaseLeaseResponse, ThawKeysResponse
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.api.orchestrator.v1 import run_pb2
from bedkeeper.bookings import Booking
from bedkeeper.contract import keys
from bedkeeper.contract.key_states import is_free
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.contract.usage import Usage, usage_of
from bedkeeper.errors import BedkeeperError, InvalidArgument, NotFound
from bedkeeper.holding.acquiring import acquire_bed
from bedkeeper.holding.dead_processes import identity_of
from bedkeeper.holding.held_bed import HeldBed
from bedkeeper.holding.held_lease import Holding, OnLost, is_renewed_by
from bedkeeper.holding.reclaiming import reclaim_if_gone
from bedkeeper.resources.agents import Agents
from bedkeeper.resources.bed_checks import BedCheck, check_bed
from bedkeeper.resources.bed_connecting import BedConnector, agents_of
from bedkeeper.resources.documents import Documents
from bedkeeper.resources.gateways import Gateways
from bedkeeper.resources.instruments import Instrument
from bedkeeper.resources.jobs import Jobs
from bedkeeper.resources.leases import LeaseReference, Leases
from bedkeeper.resources.logins import Logins
from bedkeeper.resources.notices import Destinations, Notices
from bedkeeper.resources.options import (
    BookingOptions,
    DurationLike,
    ListOptions,
    NeedOptions,
    acquire_of,
    duration_of,
    heartbeat_tenure,
    listing_of,
    need_of,
    require_known,
    timedelta_of,
)
from bedkeeper.resources.power import send_power
from bedkeeper.resources.reservations import Reservations
from bedkeeper.resources.users import Users
from bedkeeper.resources.waits import Waits
from bedkeeper.transport.cancellation import uninterruptible
from bedkeeper.transport.connection import Connection
from bedkeeper.transport.target import find_target


class Client:
    """A lab, as one user. Safe across threads. Every failure is a `BedkeeperError`.

    What is not given is read from BEDKEEPER_ADDRESS, BEDKEEPER_TOKEN and BEDKEEPER_CA, and then from what
    `bedkeeper login` remembers. A call that gets no answer is retried for `retry_for`, with the same request id.
    `endpoints` has addresses by service, for calls that should go straight there and not through `address`.

    With `act_for`, or BEDKEEPER_ACT_FOR, each call is made as that person. An admin must have allowed it.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        ca: str | Path | None = None,
        insecure: bool | None = None,
        act_for: str | None = None,
        retry_for: DurationLike = "10s",
        endpoints: Mapping[str, str] | None = None,
    ) -> None:
        target = find_target(address, token, ca, insecure, act_for)
        self._connection = Connection(target, timedelta_of(retry_for), endpoints)
        self.leases = Leases(self._connection)
        self.documents = Documents(self._connection, self.leases)
        self.users = Users(self._connection)
        self.notices = Notices(self._connection)
        self.destinations = Destinations(self._connection)
        self.agents = Agents(self._connection)
        self.jobs = Jobs(self._connection, self.leases)
        self.waits = Waits(self._connection)
        self.reservations = Reservations(self._connection, self.leases)
        self.logins = Logins(self._connection, self.leases)
        self.gateways = Gateways(self._connection, self.jobs)

    @property
    def address(self) -> str:
        return self._connection.target.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @uninterruptible()
    def close(self) -> None:
        """Releases what is held by heartbeat. Bookings go on until they are released or expire."""
        self._connection.close()

    def search(self, *, limit: int = 100, **need: Unpack[NeedOptions]) -> list[BedMatch]:
        """The beds that could meet the need, best first."""
        require_known(need, NeedOptions.__optional_keys__)
        query = run_pb2.BedSearch(need=need_of(need))
        rows: list[BedMatch] = []
        while len(rows) < limit:
            query.page_size = min(limit - len(rows), MAX_PAGE_SIZE)
            page = self.start_run(run_pb2.Parameters(bed_search=query)).run.result.search
            rows += page.beds
            if not page.next_page_token:
                break
            query.page_token = page.next_page_token
        return rows

    def facts(self, bed: str, *, resolve: Iterable[str] = ()) -> run_pb2.FactsResult:
        query = run_pb2.BedFactsQuery(bed=bed, resolve=resolve)
        return self.start_run(run_pb2.Parameters(bed_facts=query)).run.result.facts

    def book(
        self,
        bed: str | None = None,
        *,
        duration: DurationLike | None = None,
        request_id: str = "",
        **options: Unpack[BookingOptions],
    ) -> Booking:
        """Book a named bed or the best match, for two hours unless `duration` or the lab says otherwise."""
        acquire = acquire_of(bed, options)
        acquire.MergeFrom(run_pb2.Acquire(duration=duration_of(duration)))
        return acquire_bed(self._connection, acquire, request_id, options.get("on_wait"))

    def hold(
        self,
        bed: str | None = None,
        *,
        ttl: DurationLike | None = None,
        preempt: bool = True,
        on_lost: OnLost | None = None,
        pid: int | None = None,
        keep_on_failure: DurationLike | None = None,
        needed_for: DurationLike | None = None,
        **options: Unpack[BookingOptions],
    ) -> HeldBed:
        """Hold a bed by heartbeat until the `with` block ends, or at most one `ttl` longer than this process.

        With `preempt=False`, maintenance waits for a checkpoint however long that takes. `on_lost` is called once, on
        any thread. The lease may be reclaimed when the process `pid` is gone, which is this one unless it is given.
        With `keep_on_failure`, an exception from the block turns the lease into a booking of that length.
        A reservation can end the lease, at `must_end_by`. `needed_for` takes only a bed that is free that long.
        """
        acquire = acquire_of(bed, options)
        acquire.tenure.MergeFrom(heartbeat_tenure(ttl, identity_of(pid or os.getpid()), preempt=preempt))
        acquire.tenure.MergeFrom(Tenure(keep_for=duration_of(keep_on_failure), needed_for=duration_of(needed_for)))
        booking = acquire_bed(self._connection, acquire, "", options.get("on_wait"))
        return HeldBed(self._connection, booking, on_lost=on_lost, keep_on_failure=keep_on_failure)

    def borrow(self, booking: Booking, *, on_lost: OnLost | None = None) -> HeldBed:
        """Checkpoints and fence checks for a lease that something else keeps and releases, such as a booking."""
        current = Booking(booking.run, self.leases.get(booking), booking.parameters)
        return HeldBed(self._connection, current, on_lost=on_lost, borrowed=True)

    def extend(
        self,
        lease: LeaseReference,
        duration: DurationLike | None = None,
        *,
        request_id: str = "",
        exceed_term: str = "",
    ) -> Lease:
        """Add to a booking's expiry. With a reason in `exceed_term`, an admin may go past the terms."""
        extend = run_pb2.Extend(
            duration=duration_of(duration), lease_id=self.leases.id_of(lease), exceed_term_reason=exceed_term
        )
        return self.start_run(
            run_pb2.Parameters(bed_booking=run_pb2.BedBooking(extend=extend)), request_id=request_id
        ).lease

    @uninterruptible()
    def release(self, lease: LeaseReference, *, request_id: str = "") -> Lease:
        """End a lease. One that has ended already stays as it is.

        If another process holds it by heartbeat, the next holder waits until that has stopped: see `Lease.stop_by`.
        """
        if isinstance(lease, Holding) and lease.held_until is not None and not lease.lease.HasField("kept_at"):
            lease.release()
            return lease.lease
        booking = run_pb2.BedBooking(release=run_pb2.Release(lease_id=self.leases.id_of(lease)))
        ended = self.start_run(run_pb2.Parameters(bed_booking=booking), request_id=request_id).lease
        if ended.HasField("stop_by") and is_renewed_by(self._connection, ended.lease_id):
            with suppress(BedkeeperError):
                return self._connection.call(ReleaseLeaseRequest(lease_id=ended.lease_id), ReleaseLeaseResponse).lease
        return reclaim_if_gone(self._connection, ended)

    @uninterruptible()
    def cancel(self, request_id: str) -> None:
        """Withdraw the booking or the job that was asked for with this id, whether it waits or has been granted."""
        if not request_id:
            raise InvalidArgument("Give the request id of what is to be cancelled.")
        self._connection.call(api.CancelRunRequest(request_id=request_id), api.CancelRunResponse)

    def connect_bed(
        self,
        bed: str,
        *,
        accept_host_keys: Collection[str] = (),
        bundle: Path | bytes | None = None,
        wait: DurationLike | None = None,
        observe: bool = True,
        tell: Callable[[str], None] = lambda _: None,
    ) -> BedConnection:
        """For admins: pin the host keys of an agent's bed, log in, observe, certify and check. Safe to repeat.

        What stands in the way is not raised, but listed in the answer's `problems`. `tell` hears of each step.
        """
        connector = BedConnector(self._connection, self.agents, self.jobs, self.leases, bundle, wait, observe, tell)
        return connector.connect(self.facts(bed).facts, accept_host_keys)

    def connect_beds(
        self,
        *,
        bundle: Path | bytes | None = None,
        wait: DurationLike | None = None,
        tell: Callable[[str], None] = lambda _: None,
    ) -> Iterator[BedConnection]:
        """`connect_bed` for each bed that an agent serves."""
        for name in self.bed_names():
            if agents_of(self.facts(name).facts):
                yield self.connect_bed(name, bundle=bundle, wait=wait, tell=tell)

    def beds(self, **options: Unpack[ListOptions]) -> api.ListBedsResponse:
        """The beds that pass the filters, with rack-2 before rack-100. With a need, its matches, best first.

        With neither, every bed, and the held keys that the manifest lacks.
        """
        request, listing = listing_of(options), api.ListBedsResponse()
        request.page_size = MAX_PAGE_SIZE
        for page in self._connection.pages(request, api.ListBedsResponse):
            listing.MergeFrom(page)
        listing.next_page_token = listing.previous_page_token = ""
        return listing

    def bed_names(self) -> list[str]:
        """Of every bed, in the order of `beds()`. It reads no state, so it is quick in a large lab."""
        request = api.ListBedsRequest(page_size=MAX_PAGE_SIZE, only_names=True)
        return [row.bed for page in self._connection.pages(request, api.ListBedsResponse) for row in page.beds]

    def page_of_beds(
        self, size: int, token: str = "", *, unknowns_last: bool = False, **options: Unpack[ListOptions]
    ) -> api.ListBedsResponse:
        """Part of `beds()`. Its `next_page_token`, if it has one, gives the next part.

        `unknowns_last` leaves the search for held keys that the manifest lacks to the last part, to speed up the first.
        """
        request = listing_of(options)
        request.page_size, request.page_token, request.unknowns_last = size, token, unknowns_last
        return self._connection.call(request, api.ListBedsResponse)

    def bed(self, name: str) -> api.GetBedResponse:
        return self._connection.call(api.GetBedRequest(bed=name), api.GetBedResponse)

    def check(self, bed: str, *, wait: DurationLike = "2m", request_id: str = "") -> BedCheck:
        """Check a bed now. From a user who may do maintenance, this also ends a report and repeats a failed reset."""
        return check_bed(self._connection, self.jobs, bed, timedelta_of(wait), request_id)

    def report(self, bed: str, reason: str, *, request_id: str = "") -> None:
        """Keep a bed that the caller holds from later holders, until someone who may do maintenance has checked it."""
        self._connection.call(
            api.ReportBedRequest(bed=bed, reason=reason, request_id=request_id), api.ReportBedResponse
        )

    def usage(self, since: DurationLike = "7d") -> Usage:
        """Utilisation and waiting time for each bed and each user, over the time just past."""
        return usage_of(self.leases.usage(since), self.bed_names())

    def power(self, device: str, action: str, *, lease_id: str = "", request_id: str = "") -> PowerReading:
        """`Booking.power` for BED/DEVICE. With no `lease_id`, it uses whichever lease of the caller's holds that."""
        bed, found = self.logins.find(device)
        lease_id = lease_id or self.logins.holding(device)[0].lease_id
        return send_power(self._connection, lease_id, bed, found, action, request_id)

    def instrument(self, device: str, lease: LeaseReference | None = None, *, station: str = "") -> Instrument:
        """BED/DEVICE or shared/DEVICE. A time-shared one needs no lease, nor do a shared-read one's reads."""
        return Instrument(self._connection, device, "" if lease is None else self.leases.id_of(lease), station)

    def locate(self, device: str) -> LocateInstrumentResponse:
        """An instrument's key, and its broker."""
        return self._connection.call(
            LocateInstrumentRequest(device=device, takes_ticket=True), LocateInstrumentResponse
        )

    def freeze(self, bed: str, reason: str, *, request_id: str = "") -> str:
        """For admins: keep a bed's own devices from everyone. It ends no lease. Gives the freeze's id."""
        freeze_id = self.leases.freeze(frozen := self._own_keys(bed), reason, request_id=request_id)
        # A publish that came between the read and the freeze found no freeze to put on the devices that it added.
        while not set(frozen).issuperset(own := self._own_keys(bed)):
            self.leases.freeze(frozen := own, reason)
        return freeze_id

    def thaw(self, bed: str, reason: str, *, force: bool = False, request_id: str = "") -> ThawKeysResponse:
        """Lift a bed's freezes: an admin any, and a maintainer their own. `force` also clears its pins.

        What is another bed's stays, though it be on a device that they share. `bed` may also be "shared/DEVICE", or a
        bed that the manifest has dropped.
        """
        marked = [state.key for state in self.device_states(bed)]
        if not marked and keys.fold(bed).startswith(keys.SHARED):
            raise NotFound(f"Nothing is frozen or pinned under the name {bed}. `bedkeeper bed show BED` says what is.")
        return self.leases.thaw(marked or self._own_keys(bed), reason, force=force, request_id=request_id)

    def device_states(self, bed: str) -> list[KeyState]:
        """Of the devices that are not free, for a name that `thaw` takes."""
        try:
            states = self.bed(bed).facts.key_states
            return [state for state in states if state.key.startswith(keys.DEVICES) and not is_free(state)]
        except NotFound:
            prefix = f"{keys.fold(bed)}/" if keys.fold(bed).startswith(keys.SHARED) else keys.bed_prefix(bed)
            return [state for state in self.leases.key_states(prefix[:-1]) if f"{state.key}/".startswith(prefix)]

    def reopen(self, bed: str | None = None, *, reason: str) -> bool:
        """For admins: after a restore or a failover, let a bed or the whole lab be granted. False if it was open."""
        if bed is None:
            return self.leases.reopen((), reason)
        if not (every := [key for device in self.bed(bed).facts.devices for key in device.keys]):
            raise InvalidArgument(f"{bed} has no devices, so there is nothing to reopen.")
        return self.leases.reopen(every, reason)

    def start_run(
        self, parameters: run_pb2.Parameters, *, predecessor: str = "", request_id: str = ""
    ) -> api.StartRunResponse:
        request = api.StartRunRequest(parameters=parameters, predecessor=predecessor, request_id=request_id)
        return self._connection.call(request, api.StartRunResponse)

    def run(self, run: str) -> api.GetRunResponse:
        """A run, by its id or its bed's name, and the present state of its lease."""
        return self._connection.call(api.GetRunRequest(run_id=self.leases.run_id_of(run)), api.GetRunResponse)

    def runs(self, *, owner: str = "") -> Iterator[run_pb2.Run]:
        """Newest first."""
        for page in self._connection.pages(api.ListRunsRequest(owner=owner), api.ListRunsResponse):
            yield from page.runs

    def replay(self, run: str) -> api.ReplayRunResponse:
        return self._connection.call(api.ReplayRunRequest(run_id=self.leases.run_id_of(run)), api.ReplayRunResponse)

    def _own_keys(self, bed: str) -> list[str]:
        """Freezing a device that it shares would take the other beds out too."""
        every = [key for device in self.bed(bed).facts.devices for key in device.keys]
        return [key for key in every if key.startswith(keys.BED)] or every
