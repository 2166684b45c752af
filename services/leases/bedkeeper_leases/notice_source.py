"""NoticeSourceService. It only reads, and picks events in SQL, so that ordinary leases cost next to nothing here."""

from datetime import UTC, timedelta

from bedkeeper.api.leases.v1 import notice_source_service_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import LeasePart
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper_common.callers import Caller, Service, allow
from bedkeeper_leases.store import Store
from bedkeeper_leases.views import Viewer

_EVENTS_SCANNED, _EVENTS_GIVEN = 5000, 50
_LONGEST_WARNING = timedelta(minutes=15)
# A process that is granted a bed sees that by itself, so only a wait that someone may have walked away from counts.
_NOTABLE_WAIT_OF_A_PROCESS = timedelta(minutes=5)
_LAST_BEFORE = """
    SELECT coalesce((SELECT e.sequence FROM leases.events e WHERE e.at < $1 ORDER BY e.sequence DESC LIMIT 1), 0)
"""
# One statement, so that no event lies between the last one given and the newest one reported.
_NOTABLE_EVENTS = """
    SELECT jsonb_build_object('newest', coalesce((SELECT max(e.sequence) FROM leases.events e), 0), 'events', ARRAY(
        SELECT leases.whole_event(e) FROM leases.events e
        WHERE e.sequence > $1 AND e.sequence <= $2 AND CASE e.kind
            WHEN 'EVENT_KIND_CONFIRMED' THEN (
                SELECT l.label <> '' AND l.queued_at IS NOT NULL
                    AND (l.term = 'TERM_BOOKING' OR l.granted_at - l.queued_at >= $4)
                FROM leases.leases l WHERE l.lease_id = e.lease_id
            )
            WHEN 'EVENT_KIND_ENDED' THEN e.lease->>'end_cause' IN ('END_CAUSE_FORCED', 'END_CAUSE_PREEMPTED') OR (
                e.lease->>'end_cause' IN ('END_CAUSE_EXPIRED', 'END_CAUSE_RECLAIMED')
                AND (SELECT l.purpose = 'PURPOSE_MAINTENANCE' AND l.is_check IS NOT TRUE FROM leases.leases l
                    WHERE l.lease_id = e.lease_id)
            )
            WHEN 'EVENT_KIND_FROZEN' THEN e.lease_id IS NULL
            ELSE e.kind IN ('EVENT_KIND_HAND_OVER_REQUESTED', 'EVENT_KIND_UNHEALTHY', 'EVENT_KIND_REPORTED')
        END
        ORDER BY e.sequence LIMIT $3
    ))
"""
_ENDING_BOOKINGS = """
    SELECT l.lease_id::text, l.holder, l.label, leases.labels_of(l) AS labels, l.expires_at, l.transferred_at
    FROM leases.leases l
    WHERE l.ended_at IS NULL AND least(l.expires_at, l.confirm_by) <= now() + $1 AND l.expires_at > now()
        AND l.confirm_by IS NULL AND l.term = 'TERM_BOOKING' AND l.label <> '' AND l.is_check IS NOT TRUE
        AND l.expires_at - now() <= (l.expires_at - coalesce(l.kept_at, l.granted_at)) / 4
    ORDER BY l.expires_at LIMIT 10000
"""
_RESERVATION = "to_jsonb(r) - 'start_order' || jsonb_build_object('keys', r.keys[:1], 'note', '')"
_NEAR_OR_LATE = f"""
    SELECT {_RESERVATION} FROM (
        SELECT r.* FROM leases.reservations r WHERE r.closed_at IS NULL AND r.starts_at <= now() + $1
        UNION ALL
        SELECT r.* FROM leases.reservations r WHERE r.needs_plan AND r.keys = '{{}}' AND r.starts_at > now() + $1
    ) r
    ORDER BY r.starts_at LIMIT 5000
"""
_MOVED_AHEAD = f"""
    SELECT {_RESERVATION} FROM leases.reservations r WHERE r.closed_at IS NULL AND r.moved_from IS NOT NULL
    ORDER BY r.starts_at LIMIT 5000
"""
_CLOSED_UNASKED = f"""
    SELECT {_RESERVATION} FROM leases.reservations r
    WHERE r.closed_at > now() - $1::interval AND (
        r.state = 'RESERVATION_STATE_MISSED' OR (r.state = 'RESERVATION_STATE_STARTED' AND r.moved_from IS NOT NULL)
        OR (r.state = 'RESERVATION_STATE_CANCELLED' AND r.cancelled_by <> r.holder)
    )
    ORDER BY r.closed_at DESC LIMIT 5000
"""


class NoticeSource:
    def __init__(self, store: Store) -> None:
        self._store = store

    @allow(services=(Service.ORCHESTRATOR,), is_routine=True)
    async def ReadNotableEvents(
        self, request: api.ReadNotableEventsRequest, caller: Caller
    ) -> api.ReadNotableEventsResponse:
        after = request.after
        if request.HasField("since"):
            [[after]] = await self._store.fetch(_LAST_BEFORE, request.since.ToDatetime(UTC))
        through = after + _EVENTS_SCANNED
        [[found]] = await self._store.fetch(_NOTABLE_EVENTS, after, through, _EVENTS_GIVEN, _NOTABLE_WAIT_OF_A_PROCESS)
        events = list(map(Viewer(caller, hide_holders=False).event, found["events"]))
        cursor = events[-1].sequence if len(events) == _EVENTS_GIVEN else min(through, found["newest"])
        return api.ReadNotableEventsResponse(events=events, cursor=cursor, has_more=cursor < found["newest"])

    @allow(services=(Service.ORCHESTRATOR,), is_routine=True)
    async def ReadEndingBookings(
        self, _request: api.ReadEndingBookingsRequest, _: Caller
    ) -> api.ReadEndingBookingsResponse:
        response = api.ReadEndingBookingsResponse()
        for row in await self._store.fetch(_ENDING_BOOKINGS, _LONGEST_WARNING):
            response.leases.add(
                lease_id=row["lease_id"],
                holder=row["holder"],
                label=row["label"],
                parts=[LeasePart(label=label) for label in row["labels"]],
                expires_at=to_timestamp(row["expires_at"]),
                transferred_at=to_timestamp(row["transferred_at"]),
            )
        return response

    @allow(services=(Service.ORCHESTRATOR,), is_routine=True)
    async def ReadNotableReservations(
        self, request: api.ReadNotableReservationsRequest, caller: Caller
    ) -> api.ReadNotableReservationsResponse:
        view = Viewer(caller, hide_holders=False).reservation
        pending = await self._store.fetch(_NEAR_OR_LATE, _LONGEST_WARNING)
        closed = await self._store.fetch(_CLOSED_UNASKED, request.closed_within.ToTimedelta())
        return api.ReadNotableReservationsResponse(
            pending=[view(row) for (row,) in pending],
            closed=[view(row) for (row,) in closed],
            moved=[view(row) for (row,) in await self._store.fetch(_MOVED_AHEAD)],
        )
