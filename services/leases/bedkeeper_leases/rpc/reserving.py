"""The RPCs of reservations."""

from base64 import b64decode, b64encode
from datetime import datetime, timedelta

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_BEDS
from bedkeeper.api.leases.v1 import lease_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT
from bedkeeper.api.leases.v1.schedule_pb2 import Schedule
from bedkeeper.contract.limits import MAX_PAGE_SIZE
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper.errors import InvalidArgument, Refused
from bedkeeper_common.arguments import MAX_NOTE, checked_id, checked_text, checked_time
from bedkeeper_common.callers import Caller, Load, Service, allow
from bedkeeper_common.paging import page_of
from bedkeeper_leases import commands
from bedkeeper_leases.acquire_requests import acquire_command
from bedkeeper_leases.alternatives import checked_keys
from bedkeeper_leases.reservation_refusals import no_such_reservation
from bedkeeper_leases.reservations import cursor_of
from bedkeeper_leases.rpc.base import ACQUIRING_SERVICES, HOLDING_SERVICES, Servicer, page_for
from bedkeeper_leases.schedules import Span, gaps_between, over_quota, span_in
from bedkeeper_leases.service import sender_of
from bedkeeper_leases.views import Row, moment

_LONGEST_REASON = 1000
_LONGEST_PERIOD = timedelta(days=400)


class Reserving(Servicer):
    @allow(services=ACQUIRING_SERVICES)
    async def CreateReservation(
        self, request: api.CreateReservationRequest, caller: Caller
    ) -> api.CreateReservationResponse:
        tenure, reservations = request.acquire.tenure, self._leases.reservations
        if tenure.term == TERM_HEARTBEAT or tenure.priority or tenure.override_reason:
            raise InvalidArgument("A reservation becomes a plain booking, with no heartbeat, priority or override.")
        if not request.HasField("starts_at"):
            raise InvalidArgument("Say when the reservation is to start.")
        command = (commands.ReserveAgain if request.version else commands.Reserve)(
            version=request.version or None,
            reservation_id=checked_id(request.reservation_id, "reservation id"),
            request=acquire_command(request.acquire, caller, self._leases.confirm_within),
            starts_at=checked_time(request.starts_at),
            start_order=b64encode(request.order).decode(),
            most=reservations.most,
            horizon=reservations.horizon,
            cleanup=reservations.cleanup,
        )
        await self._leases.members.catch_up(caller.user)
        answer = self._leases.accepted(await reservations.make(command, sender_of(caller)), caller)
        return api.CreateReservationResponse(reservation=self._leases.viewer(caller).reservation(answer["reservation"]))

    @allow(FEATURE_BEDS, services=HOLDING_SERVICES)
    async def GetReservation(self, request: api.GetReservationRequest, caller: Caller) -> api.GetReservationResponse:
        row = await self._leases.reservations.find(checked_id(request.reservation_id, "reservation id"))
        if row is None:
            raise no_such_reservation()
        return api.GetReservationResponse(reservation=self._leases.viewer(caller).reservation(row))

    @allow(FEATURE_BEDS, services=(*HOLDING_SERVICES, Service.INVENTORY), empty_if_denied=True, load=Load.EXPENSIVE)
    async def ListReservations(
        self, request: api.ListReservationsRequest, caller: Caller
    ) -> api.ListReservationsResponse:
        viewer, page = self._leases.viewer(caller), page_for(request)
        holder = checked_text(request.holder, "holder", MAX_NOTE).strip().lower()
        if holder and not viewer.sees(holder):
            return api.ListReservationsResponse()
        found = await self._leases.reservations.listed(
            holder=holder,
            prefixes=checked_keys(request.key_prefixes),
            ends_after=checked_time(request.ends_after) if request.HasField("ends_after") else None,
            starts_before=checked_time(request.starts_before) if request.HasField("starts_before") else None,
            include_closed=request.include_closed,
            cursor=page.cursor,
            limit=page.size + 1,
        )
        rows, token = page.cut(found, cursor_of)
        return api.ListReservationsResponse(reservations=map(viewer.reservation, rows), next_page_token=token)

    @allow(services=ACQUIRING_SERVICES)
    async def ReadSchedules(self, request: api.ReadSchedulesRequest, caller: Caller) -> api.ReadSchedulesResponse:
        period = Span(checked_time(request.period.starts_at), checked_time(request.period.ends_at))
        if not timedelta() < period.end - period.start <= _LONGEST_PERIOD:
            raise InvalidArgument(f"A period ends after its start, and at most {_LONGEST_PERIOD.days} days after it.")
        await self._leases.members.catch_up(caller.user)
        subjects = [{"prefix": each.prefix, "keys": list(each.keys)} for each in request.subjects]
        facts = await self._leases.reservations.schedules(subjects, period, caller.name, is_admin=caller.is_admin)
        return api.ReadSchedulesResponse(
            schedules=[
                self._schedule(subject, found, facts, period, caller)
                for subject, found in zip(request.subjects, facts["subjects"], strict=True)
            ]
        )

    def _schedule(self, subject: api.ScheduleSubject, found: Row, facts: Row, period: Span, caller: Caller) -> Schedule:
        viewer, now = self._leases.viewer(caller), datetime.fromisoformat(facts["now"])
        freezes = {each.freeze_id: each for state in found["frozen"] for each in viewer.key_state(state).freezes}
        schedule = Schedule(
            label=subject.label,
            keys=subject.keys,
            refusal=subject.refusal,
            leases=map(viewer.lease, found["leases"]),
            reservations=map(viewer.reservation, found["reservations"]),
            freezes=freezes.values(),
            latest_start=to_timestamp(now + self._leases.reservations.horizon),
        )
        schedule.usual.FromTimedelta(timedelta(seconds=found["usual"]))
        schedule.longest.FromTimedelta(timedelta(seconds=found["longest"]))
        try:
            self._leases.accepted(found["refusal"] or facts["refusal"] or {}, caller)
        except Refused as refusal:
            schedule.refusal = refusal.message
        if not schedule.refusal and now < period.end:
            ahead = Span(max(now, period.start), period.end)
            full = over_quota(subject.label, facts["quotas"], ahead)
            free = gaps_between([*full, *(span_in(row, ahead) for row in found["taken"])], ahead)
            for spans, field in ((full, schedule.over_quota), (free, schedule.free)):
                for start, end in spans:
                    field.add(starts_at=to_timestamp(start), ends_at=to_timestamp(end))
        return schedule

    @allow(FEATURE_BEDS, load=Load.UNLIMITED)
    async def CancelReservation(
        self, request: api.CancelReservationRequest, caller: Caller
    ) -> api.CancelReservationResponse:
        reservation_id = checked_id(request.reservation_id, "reservation id")
        command = commands.CancelReservation(reservation_id=reservation_id, is_admin=caller.is_admin)
        answer = await self._leases.change(command, request, caller)
        return api.CancelReservationResponse(reservation=self._leases.viewer(caller).reservation(answer["reservation"]))

    @allow(services=ACQUIRING_SERVICES, empty_if_denied=True, is_routine=True)
    async def ListDueReservations(
        self, request: api.ListDueReservationsRequest, _: Caller
    ) -> api.ListDueReservationsResponse:
        page = page_of(MAX_PAGE_SIZE, request.page_token, "due reservations")
        found, next_in = await self._leases.reservations.due(page.cursor, page.size + 1)
        rows, token = page.cut(found, cursor_of)
        response = api.ListDueReservationsResponse(next_page_token=token)
        for row in rows:
            texts = {name: row[name] for name in ("reservation_id", "holder", "acted_by", "late_reason")}
            plan = {name: row[name] for name in ("version", "needs_plan", "has_keys", "is_early")}
            starts_at = moment(row["starts_at"])
            response.due.add(order=b64decode(row["start_order"]), starts_at=starts_at, **texts, **plan)
        if next_in:
            response.next_in.FromTimedelta(next_in)
        return response

    @allow(services=ACQUIRING_SERVICES)
    async def MarkReservationLate(
        self, request: api.MarkReservationLateRequest, caller: Caller
    ) -> api.MarkReservationLateResponse:
        command = commands.MarkLate(
            reservation_id=checked_id(request.reservation_id, "reservation id"),
            reason=request.reason[:_LONGEST_REASON],
            gives_up_version=request.gives_up_version or None,
        )
        await self._leases.change(command, request, caller)
        return api.MarkReservationLateResponse()
