"""Plans reservations, and starts each as a booking when its time has come. The lease service stores them."""

import asyncio
import contextvars
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from uuid import uuid4

from cachetools import TTLCache

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS, User
from bedkeeper.api.leases.v1 import lease_service_pb2 as leases
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ReserveRequest
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedBooking, Context, Parameters, Run
from bedkeeper.errors import AlternativesUnknown, BedkeeperError, InvalidArgument, LeaseStateConflict, NotFound, Refused
from bedkeeper_common import logs, telemetry
from bedkeeper_common.auth import Authenticator
from bedkeeper_common.callers import Caller
from bedkeeper_common.tasks import cancel_and_wait
from bedkeeper_orchestrator.dependencies import Dependencies
from bedkeeper_orchestrator.run_ids import run_id_for
from bedkeeper_orchestrator.runs import Runs
from bedkeeper_orchestrator.shortlists import MAY_DIFFER_FURTHER_ON
from bedkeeper_orchestrator.workflows import workflow_of

_POLL_PERIOD = timedelta(seconds=1)
# For one that has lost its slot.
_REPLAN_PERIOD = timedelta(seconds=30)
_STARTS_AT_ONCE = 32
_SHORTLIST = 48
# As in "(in 25m)". A reason is stored, and would soon be wrong with it.
_TIME_LEFT = re.compile(r" \(in [^()]*\)")


class Reservations:
    def __init__(self, deps: Dependencies, runs: Runs, authenticator: Authenticator) -> None:
        self._deps = deps
        self._runs = runs
        self._authenticator = authenticator
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._planned_lately: TTLCache[str, bool] = TTLCache(100_000, _REPLAN_PERIOD.total_seconds())
        # Late ones are tried again and again, and must not hold up those that can be on time.
        self._first_tries, self._later_tries = asyncio.Semaphore(_STARTS_AT_ONCE), asyncio.Semaphore(2)

    async def reserve(self, request: ReserveRequest, caller: Caller) -> Reservation:
        if request.acquire.HasField("wait"):
            raise InvalidArgument("A reservation does not wait in the queue. Leave the wait out.")
        create = leases.CreateReservationRequest(
            reservation_id=str(run_id_for(caller, request.request_id)),
            starts_at=request.starts_at if request.HasField("starts_at") else None,
            order=request.acquire.SerializeToString(deterministic=True),
        )
        # A repeat is not planned again, since the manifest may no longer allow what the first try has reserved.
        if request.request_id and (earlier := await self._find(create.reservation_id, caller)):
            create.acquire.keys.keys.extend(earlier.keys)
            return await self._create(create, caller)
        return await self._plan(create, caller)

    async def _plan(self, create: leases.CreateReservationRequest, caller: Caller) -> Reservation:
        run = Run(
            parameters=_parameters_of(Acquire.FromString(create.order)),
            context=Context(most_alternatives=_SHORTLIST, teams=caller.user.teams),
        )
        try:
            return await self._reserve_among(run, create, caller)
        except MAY_DIFFER_FURTHER_ON:
            if not run.context.most_alternatives:
                raise
        return await self._reserve_among(
            Run(parameters=run.parameters, context=Context(teams=caller.user.teams)), create, caller
        )

    async def start_forever(self) -> None:
        """Every replica tries every reservation. The lease service lets one try through."""
        try:
            while True:
                pause = _POLL_PERIOD
                with suppress(BedkeeperError):
                    pause = await self.start_due()
                await asyncio.sleep(pause.total_seconds())
        finally:
            await cancel_and_wait(*self._starting.values())

    async def start_due(self) -> timedelta:
        """Gives the time until the next look."""
        request = leases.ListDueReservationsRequest()
        while True:
            found = await self._deps.leases.read(self._deps.lease_api.ListDueReservations, request)
            for due in found.due:
                is_resting = due.is_early and not due.has_keys and due.reservation_id in self._planned_lately
                if due.reservation_id not in self._starting and not is_resting:
                    task = asyncio.create_task(self._try_to_start(due), context=contextvars.Context())
                    self._starting[due.reservation_id] = task
            if not found.next_page_token:
                return min(found.next_in.ToTimedelta() or _POLL_PERIOD, _POLL_PERIOD)
            request.page_token = found.next_page_token

    async def _reserve_among(self, run: Run, create: leases.CreateReservationRequest, caller: Caller) -> Reservation:
        deps, workflow = self._deps, workflow_of(run.parameters)
        projection = await workflow.project(deps, run, caller)
        run.context.CopyFrom(projection.context)
        run.MergeFrom(Run(lease_request=projection.lease_request))
        workflow.declaration.check_request(run.lease_request)
        create.acquire.CopyFrom(run.lease_request)
        await self._runs.granting.check_alternatives(run, workflow.declaration, caller)
        with suppress(AlternativesUnknown):
            return await self._create(create, caller)
        await self._runs.granting.put_alternatives(run, workflow.declaration, caller)
        return await self._create(create, caller)

    async def _create(self, create: leases.CreateReservationRequest, caller: Caller) -> Reservation:
        return (await self._deps.leases.change(self._deps.lease_api.CreateReservation, create, caller)).reservation

    async def _find(self, reservation_id: str, caller: Caller) -> Reservation | None:
        request = leases.GetReservationRequest(reservation_id=reservation_id)
        with suppress(NotFound):
            return (await self._deps.leases.read(self._deps.lease_api.GetReservation, request, caller)).reservation
        return None

    async def _try_to_start(self, due: leases.DueReservation) -> None:
        try:
            async with self._later_tries if due.late_reason or due.is_early else self._first_tries:
                with telemetry.untraced():
                    if due.needs_plan and (due.has_keys or due.is_early):
                        await self._plan_again(due)
                    if not due.is_early:
                        reason = await self._why_not(due, partial(self._start, due))
                        if reason and reason != due.late_reason:
                            await self._mark_late(due, reason)
        except BedkeeperError as error:
            logs.warning("reservation_held_up", reservation_id=due.reservation_id, reason=error.reason)
        except Exception as error:  # noqa: BLE001 (the boundary: it is still due at the next look)
            logs.fault("reservation_failed", error, reservation_id=due.reservation_id)
        finally:
            del self._starting[due.reservation_id]

    async def _plan_again(self, due: leases.DueReservation) -> None:
        """It gets keys that it could start on, or gives up those that it has, which would only keep others out."""
        create = leases.CreateReservationRequest(
            reservation_id=due.reservation_id, starts_at=due.starts_at, order=due.order, version=due.version
        )
        reason = await self._why_not(due, partial(self._plan, create))
        if reason and (due.has_keys or reason != due.late_reason):
            await self._mark_late(due, reason, gives_up_version=due.version)
        self._planned_lately[due.reservation_id] = True

    async def _mark_late(self, due: leases.DueReservation, reason: str, gives_up_version: int = 0) -> None:
        late = leases.MarkReservationLateRequest(
            reservation_id=due.reservation_id, reason=reason, gives_up_version=gives_up_version
        )
        await self._deps.leases.change(self._deps.lease_api.MarkReservationLate, late, None)

    async def _start(self, due: leases.DueReservation, owner: Caller) -> None:
        # Each try is a run of its own, so one whose grant has lapsed does not spend the reservation.
        run = Run(
            run_id=str(uuid4()),
            parameters=_parameters_of(Acquire.FromString(due.order)),
            reservation_id=due.reservation_id,
        )
        await self._runs.start_reservation(run, owner)

    async def _why_not(self, due: leases.DueReservation, step: Callable[[Caller], Awaitable[object]]) -> str:
        """Takes the step in its owner's name. Empty if that worked, or if another replica was first."""
        owner = Caller(await self._authenticator.current_user(due.holder, acted_by=due.acted_by) or User())
        if not owner.has(FEATURE_BEDS):
            if due.acted_by:
                return f"{due.acted_by} may no longer book for {due.holder}."
            return f"{due.holder} no longer has a valid token and the beds feature."
        try:
            await step(owner)
        except LeaseStateConflict:
            return ""
        except NotFound as refusal:
            return (
                "Something that it names has been renamed or dropped from the manifest, so cancel it and reserve "
                f"again. {refusal.message}"
            )
        except Refused as refusal:
            return _TIME_LEFT.sub("", refusal.message)
        return ""


def _parameters_of(acquire: Acquire) -> Parameters:
    parameters = Parameters(bed_booking=BedBooking())
    parameters.bed_booking.acquire.CopyFrom(acquire)
    return parameters
