"""LabHostService. Each RPC takes the host's name from its token, and checks each key against the manifest."""

from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_INSTRUMENTS, User
from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_TIME_SHARED
from bedkeeper.api.inventory.v1.bed_service_pb2 import SelectNewFindingsRequest
from bedkeeper.api.inventory.v1.instrument_service_pb2 import AnnounceBrokerRequest
from bedkeeper.api.inventory.v1.instrument_service_pb2_grpc import InstrumentServiceStub
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.lease_pb2 import KeySet
from bedkeeper.api.orchestrator.v1 import lab_host_service_pb2 as api
from bedkeeper.contract.keys import MAX_KEYS
from bedkeeper.errors import InvalidArgument, NotFound, Refused, Unauthenticated, Unavailable
from bedkeeper_common.arguments import checked_duration, checked_text
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller, Load, allow, not_available
from bedkeeper_common.paging import DEFAULT_PAGE_SIZE
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.lab_hosts.assignments import Assignments
from bedkeeper_orchestrator.lab_hosts.changes import LeaseChanges
from bedkeeper_orchestrator.lab_hosts.observations import observations_in
from bedkeeper_orchestrator.lab_hosts.views import view_of
from bedkeeper_orchestrator.notices.store import NoticeStore
from bedkeeper_orchestrator.sitting_out import SittingOut

_LONGEST_ADDRESS = 1000
_LONGEST_SHORT_LEASE = timedelta(hours=1)


class LabHostServicer:
    def __init__(
        self, deps: Dependencies, changes: LeaseChanges, authenticator: Authenticator, notices: NoticeStore
    ) -> None:
        self._leases, self._api = deps.leases, deps.lease_api
        self._inventory, self._instruments = deps.inventory, InstrumentServiceStub(deps.inventory.channel)
        self._beds = deps.bed_api
        self._assignments = Assignments(deps.inventory)
        self._changes = changes
        self._authenticator = authenticator
        self._notices = notices

    @allow(agents=True, is_routine=True)
    async def ReadAssignment(self, request: api.ReadAssignmentRequest, caller: Caller) -> api.ReadAssignmentResponse:
        assignment = await self._assignments.fetch(caller)
        is_known = request.known_digest and request.known_digest == assignment.digest
        return api.ReadAssignmentResponse(assignment=None if is_known else assignment)

    @allow(agents=True, is_routine=True)
    async def RegisterBroker(self, request: api.RegisterBrokerRequest, caller: Caller) -> api.RegisterBrokerResponse:
        if bool(checked_text(request.address, "address", _LONGEST_ADDRESS)) != caller.is_lone_broker:
            raise InvalidArgument("A broker that runs alone gives its address, and an agent gives none.")
        announcement = AnnounceBrokerRequest(broker=caller.agent, address=request.address)
        await self._inventory.read(self._instruments.AnnounceBroker, announcement)
        return api.RegisterBrokerResponse()

    @allow(agents=True, load=Load.UNLIMITED, is_routine=True)
    async def ReadLeases(self, request: api.ReadLeasesRequest, caller: Caller) -> api.ReadLeasesResponse:
        return await self._read(caller, request.keys, request.lease_id)

    @allow(agents=True)
    async def WatchLeases(
        self, request: api.WatchLeasesRequest, caller: Caller
    ) -> AsyncIterator[api.WatchLeasesResponse]:
        own_keys = await self._assignments.own_keys(caller, request.keys)
        if not (named := set(request.keys)) <= own_keys:
            named &= own_keys | {state.key for state in (await self._read(caller, request.keys)).keys}
        with self._changes.watching(
            lambda: named if request.keys else self._assignments.last_seen(caller)[1]
        ) as wakeup:
            while True:
                wakeup.clear()
                yield api.WatchLeasesResponse()
                await wakeup.wait()

    @allow(agents=True, load=Load.UNLIMITED)
    async def CheckHolder(self, request: api.CheckHolderRequest, caller: Caller) -> api.CheckHolderResponse:
        await self._require_own(caller, request.keys)
        view = await self._read(caller, request.keys, request.lease_id)
        lease = next((each for each in view.leases if each.lease_id == request.lease_id.lower()), None)
        if lease is None or not set(lease.keys).issuperset(request.keys):
            raise NotFound(f"There is no lease with this id on {', '.join(request.keys)}. Book the bed first.")
        fence = leases.CheckFenceRequest(lease_id=lease.lease_id, keys=request.keys)
        await self._leases.read(self._api.CheckFence, fence, Caller(User(name=request.holder)))
        return api.CheckHolderResponse(lease=lease)

    @allow(agents=True, is_routine=True)
    async def ReadNotices(self, request: api.ReadNoticesRequest, caller: Caller) -> api.ReadNoticesResponse:
        await self._require_own(caller, [request.key])
        within = checked_duration(request.current_within, "time to look back")
        states = (await self._read(caller, [request.key])).keys
        if not (request.lease_id and any(state.lease_id == request.lease_id for state in states)):
            return api.ReadNoticesResponse()
        found = await self._notices.listed(
            request.user, current_within=within, session_lease_id=request.lease_id, limit=DEFAULT_PAGE_SIZE
        )
        return api.ReadNoticesResponse(notices=[each for _, each in found if each.lease_id == request.lease_id])

    @allow(agents=True, load=Load.UNLIMITED)
    async def PinDevice(self, request: api.PinDeviceRequest, caller: Caller) -> api.PinDeviceResponse:
        await self._require_own(caller, [request.key])
        pin = leases.PinKeysRequest(
            lease_id=request.lease_id,
            holder=request.holder,
            pin_id=request.pin_id,
            keys=[request.key],
            lab_host=leases.LabHost(name=caller.agent, is_broker=request.is_broker or caller.is_lone_broker),
        )
        pinned = await self._leases.change(self._api.PinKeys, pin, None)
        return api.PinDeviceResponse(fencing_token=pinned.tokens[request.key])

    @allow(agents=True, load=Load.UNLIMITED)
    async def UnpinDevice(self, request: api.UnpinDeviceRequest, caller: Caller) -> api.UnpinDeviceResponse:
        owner = leases.LabHost(name=caller.agent, is_broker=request.is_broker or caller.is_lone_broker)
        if owner.is_broker:
            # A pin from release 0.1.0 names no host, and is taken for that of the instrument's present broker.
            states = (await self._read(caller, [request.key])).keys
            if any(pin.pin_id == request.pin_id and not pin.lab_host for state in states for pin in state.pins):
                owner.name = ""
        unpin = leases.UnpinKeysRequest(pin_id=request.pin_id, lab_host=owner, freeze_reason=request.freeze_reason)
        if request.freeze_reason and request.key in await self._assignments.own_keys(caller, [request.key]):
            unpin.keys_if_unknown.append(request.key)
        await self._leases.change(self._api.UnpinKeys, unpin, None)
        return api.UnpinDeviceResponse()

    @allow(agents=True, load=Load.UNLIMITED)
    async def CheckLostPin(self, request: api.CheckLostPinRequest, caller: Caller) -> api.CheckLostPinResponse:
        if request.key not in await self._assignments.own_keys(caller, [request.key]):
            return api.CheckLostPinResponse()
        check = leases.CheckPinRequest(
            pin_id=request.pin_id, lab_host=leases.LabHost(name=caller.agent, is_broker=True)
        )
        found = await self._leases.read(self._api.CheckPin, check)
        return api.CheckLostPinResponse(may_be_lost=not found.is_known and found.HasField("last_closure"))

    @allow(agents=True, load=Load.UNLIMITED)
    async def AcquireShortLease(
        self, request: api.AcquireShortLeaseRequest, caller: Caller
    ) -> api.AcquireShortLeaseResponse:
        try:
            user = await self._authenticator.ticket_holder(request.ticket, caller)
        except Unauthenticated as error:  # Passed on as it is, it would tell the host that its own token is bad.
            raise Unavailable(f"The hub refused the user's ticket. {error.message}") from error
        await self._require_own(caller, [request.terms.key])
        instruments = self._assignments.last_seen(caller)[0].instruments
        is_time_shared = any(
            each.key == request.terms.key and each.access == ACCESS_TIME_SHARED for each in instruments
        )
        if not (is_time_shared and user.has(FEATURE_INSTRUMENTS)):
            raise not_available()
        if checked_duration(request.terms.duration, "duration") > _LONGEST_SHORT_LEASE:
            raise InvalidArgument("A lease for one operation lasts at most an hour.")
        wanted, sitting_out = _short_lease(request.terms, caller), SittingOut()
        # A refusal that is kept under the request id would answer every later try, so only the last may be kept.
        asker = replace(user, has_lost_an_answer=False)
        while True:
            try:
                granted = await self._leases.change(self._api.AcquireLease, wanted, asker)
            except Refused as refusal:
                if asker.has_lost_an_answer or not await sitting_out.pause_after(refusal):
                    if asker.has_lost_an_answer == caller.has_lost_an_answer:
                        raise
                    asker = replace(user, has_lost_an_answer=True)
            else:
                return api.AcquireShortLeaseResponse(lease=granted.lease)

    @allow(agents=True, load=Load.UNLIMITED)
    async def ReleaseShortLease(
        self, request: api.ReleaseShortLeaseRequest, caller: Caller
    ) -> api.ReleaseShortLeaseResponse:
        if not request.lease_id:
            undo = leases.LeaveQueueRequest(undo=_short_lease(request.terms, caller))
            await self._leases.change(self._api.LeaveQueue, undo, Caller(User(name=request.user)))
            return api.ReleaseShortLeaseResponse()
        for lease in (await self._read(caller, [request.terms.key], request.lease_id)).leases:
            # Every other lease on a device comes from a run.
            if lease.lease_id == request.lease_id and not lease.run_id:
                with suppress(NotFound):
                    release = leases.ReleaseLeaseRequest(lease_id=lease.lease_id)
                    await self._leases.change(self._api.ReleaseLease, release, Caller(User(name=lease.holder)))
        return api.ReleaseShortLeaseResponse()

    @allow(agents=True, load=Load.UNLIMITED, empty_if_denied=True, is_routine=True)
    async def ListFitnessWork(self, _: api.ListFitnessWorkRequest, caller: Caller) -> api.ListFitnessWorkResponse:
        work = await self._leases.read(self._api.ListUnitWork, leases.ListUnitWorkRequest(lab_host=_agent(caller)))
        return api.ListFitnessWorkResponse(units=work.units)

    @allow(agents=True, load=Load.UNLIMITED, is_routine=True)
    async def ClaimDevices(self, request: api.ClaimDevicesRequest, caller: Caller) -> api.ClaimDevicesResponse:
        claim = leases.ClaimKeysRequest(
            lab_host=_agent(caller), unit=request.unit, claim_id=request.claim_id, duration=request.duration
        )
        answer = await self._leases.change(self._api.ClaimKeys, claim, None)
        return api.ClaimDevicesResponse(claim=answer.claim if answer.HasField("claim") else None)

    @allow(agents=True, load=Load.UNLIMITED, is_routine=True)
    async def ReportClaim(self, request: api.ReportClaimRequest, caller: Caller) -> api.ReportClaimResponse:
        agent, reported = _agent(caller), {key for each in request.devices for key in each.result.keys}
        if max(len(reported), len(request.devices)) > MAX_KEYS:
            raise InvalidArgument(f"Report at most {MAX_KEYS:,} keys.")
        await self._assignments.own_keys(caller, reported)
        observed, results = observations_in(request, self._assignments.last_seen(caller)[0])
        if observed.builds or observed.addresses:
            news = await self._inventory.read(self._beds.SelectNewFindings, SelectNewFindingsRequest(findings=observed))
            if news.HasField("findings"):
                # After the inventory has given its version, so that a reading from an ended claim overwrites nothing.
                work = await self._leases.read(self._api.ListUnitWork, leases.ListUnitWorkRequest(lab_host=agent))
                claims = (claim for unit in work.units for claim in unit.claims)
                if not any(claim.claim_id == request.claim_id.lower() for claim in claims):
                    return api.ReportClaimResponse()
                await self._inventory.change(self._beds.RecordFindings, news.findings, None)
        end = leases.EndClaimRequest(lab_host=agent, claim_id=request.claim_id, results=results)
        ended = await self._leases.change(self._api.EndClaim, end, None)
        return api.ReportClaimResponse(was_standing=ended.was_standing)

    async def _read(self, caller: Caller, keys: Collection[str], lease_id: str = "") -> api.ReadLeasesResponse:
        if len(keys) > MAX_KEYS:
            raise InvalidArgument(f"Name at most {MAX_KEYS:,} keys, or none for all of them.")
        own_keys = await self._assignments.own_keys(caller, keys)
        request = leases.ReadKeysRequest(keys=keys or own_keys, lease_id=lease_id)
        return view_of(await self._leases.read(self._api.ReadKeys, request), caller.agent, own_keys)

    async def _require_own(self, caller: Caller, keys: Collection[str]) -> None:
        if not keys:
            raise InvalidArgument("Name at least one key.")
        if foreign := set(keys) - await self._assignments.own_keys(caller, keys):
            raise NotFound(f"The manifest does not give {min(foreign)[:200]!r} to {caller.agent}.")


def _agent(caller: Caller) -> str:
    if caller.is_lone_broker:
        raise not_available()
    return caller.agent


def _short_lease(terms: api.ShortLeaseTerms, caller: Caller) -> leases.AcquireLeaseRequest:
    return leases.AcquireLeaseRequest(
        keys=KeySet(keys=[terms.key]),
        duration=terms.duration,
        station=terms.station,
        note="for one operation",
        # With the name in it, a host can neither spend nor undo any request but its own.
        request_id=f"lab-host:{caller.agent}:{terms.request_id}",
    )
