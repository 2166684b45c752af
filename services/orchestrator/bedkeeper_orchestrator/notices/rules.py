"""Who hears of what, in which words, and under which id."""

from collections.abc import Sequence
from datetime import UTC
from uuid import UUID, uuid5

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.dispatch.v1.job_pb2 import JOB_STATE_ENDED
from bedkeeper.api.dispatch.v1.notice_source_service_pb2 import JobOutcome
from bedkeeper.api.identity.v1.agent_service_pb2 import AGENT_STATE_ABSENT, Agent
from bedkeeper.api.identity.v1.identity_service_pb2 import TokenInfo
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.api.leases.v1.reservation_pb2 import RESERVATION_STATE_MISSED, RESERVATION_STATE_STARTED, Reservation
from bedkeeper.api.orchestrator.v1 import notice_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.job_words import job_kind, job_status
from bedkeeper.contract.lease_words import ending_words, labels_of
from bedkeeper.contract.times import format_utc

_IDS = UUID("6f1d3c1e-58a4-4b0e-9d53-0c6a2f6f7b21")
_NAMES_SHOWN = 5
_LONGEST_MESSAGE = 1500


def of_event(event: leases.Event) -> api.Notice | None:
    notice = _of_lease_event(event) if event.HasField("lease") else _of_keys_event(event)
    if notice:
        notice.at.CopyFrom(event.at)
    return notice


def of_ending_booking(lease: leases.Lease) -> api.Notice:
    """An extension or a transfer makes it another notice."""
    return _notice(
        api.NOTICE_KIND_BOOKING_ENDING,
        (lease.lease_id, lease.expires_at.ToMicroseconds(), lease.transferred_at.ToMicroseconds()),
        f"{lease.holder}'s booking of {_subject(lease)} ends at {_time(lease.expires_at)}. "
        f"To keep it, use `bedkeeper extend {lease.lease_id} --for 1h`.",
        _about(lease, due_at=lease.expires_at),
    )


def of_reservation(reservation: Reservation) -> api.Notice:
    """For one that is near, is late, has no slot, has started elsewhere, or never will. Each of those is told once."""
    beds = [part.label for part in reservation.parts] or [reservation.label]
    about = api.Notice(user=reservation.holder, reservation_id=reservation.reservation_id, beds=beds)
    what = f"{reservation.holder}'s reservation of {_some(reservation.moved_from if reservation.lease_id else beds)}"
    identity: tuple[object, ...] = (reservation.reservation_id, reservation.state)
    start, why = _time(reservation.starts_at), reservation.late_reason
    if reservation.state == RESERVATION_STATE_STARTED:
        about.lease_id = reservation.lease_id
        kind, message = api.NOTICE_KIND_RESERVATION_MOVED, f"{what} has moved, and has started on {_some(beds)}."
    elif reservation.state == RESERVATION_STATE_MISSED:
        kind, message = api.NOTICE_KIND_RESERVATION_LATE, f"{what} for {start} has ended without starting. {why}"
    elif reservation.cancelled_by:
        kind = api.NOTICE_KIND_RESERVATION_CANCELLED
        message = f"{what} for {start} was cancelled by {reservation.cancelled_by}."
    elif not reservation.keys:
        identity += ("no slot",)
        kind, message = api.NOTICE_KIND_RESERVATION_LATE, f"{what} for {start} has lost its slot. {why}"
    elif why:
        kind, message = api.NOTICE_KIND_RESERVATION_LATE, f"{what} for {start} is late. {why}"
    else:
        about.due_at.CopyFrom(reservation.starts_at)
        kind, message = api.NOTICE_KIND_RESERVATION_NEAR, f"{what} starts at {start}."
    if reservation.HasField("closed_at"):
        about.at.CopyFrom(reservation.closed_at)
    return _notice(kind, identity, message, about)


def of_moved_reservation(reservation: Reservation) -> api.Notice:
    """For one that has been given other beds before its start."""
    beds = labels_of(reservation)
    return _notice(
        api.NOTICE_KIND_RESERVATION_MOVED,
        (reservation.reservation_id, *beds),
        f"{reservation.holder}'s reservation of {_some(reservation.moved_from)} for {_time(reservation.starts_at)} "
        f"has moved to {_some(beds)}.",
        api.Notice(user=reservation.holder, reservation_id=reservation.reservation_id, beds=beds),
    )


def of_expiring_token(token: TokenInfo) -> api.Notice:
    is_person = _is_person(token.user)
    remedy = (
        "Ask an admin for a new one."
        if is_person
        else "Restart `bedkeeperd up`, or give the service a new one from `bedkeeperd service-token`."
    )
    return _notice(
        api.NOTICE_KIND_TOKEN_EXPIRING,
        (token.token_id,),
        f"The token of {token.user} expires at {_time(token.expires_at)}. {remedy}",
        api.Notice(user=token.user if is_person else "", token_id=token.token_id, due_at=token.expires_at),
    )


def is_gone(agent: Agent) -> bool:
    """An agent is also absent from its join until it first serves, which is no news."""
    return agent.state == AGENT_STATE_ABSENT and agent.last_seen_at != agent.joined_at


def of_absent_agent(agent: Agent) -> api.Notice:
    return _notice(
        api.NOTICE_KIND_AGENT_GONE,
        (agent.agent_id, agent.last_seen_at.ToMicroseconds()),
        f"The agent {agent.name} is gone. It was last seen at {_time(agent.last_seen_at)}.",
        api.Notice(agent=agent.name),
    )


def of_job(outcome: JobOutcome) -> api.Notice | None:
    job = outcome.job
    about = api.Notice(job_id=job.job_id, beds=[job.bed] if job.bed else [])
    what = f"{job.owner}'s {job_kind(job)} job {job.job_id}"
    what += f" on {job.bed}" if job.bed else ""
    if job.state != JOB_STATE_ENDED:
        message = f"The outcome of {what} is unknown. {job.reason}"
        return _notice(api.NOTICE_KIND_JOB_UNKNOWN, (outcome.outcome_id,), message, about)
    if not _is_person(job.owner):
        return None
    about.MergeFrom(api.Notice(user=job.owner, at=job.ended_at))
    sequel = f" Job {job.next_job_id} follows it." if job.next_job_id else ""
    message = f"{what} has ended: {job_status(job)}.{sequel} {job.reason}"
    return _notice(api.NOTICE_KIND_JOB_ENDED, (outcome.outcome_id,), message, about)


def of_test(admin: str, request_id: str) -> api.Notice:
    message = f"{admin} is testing this destination."
    return _notice(api.NOTICE_KIND_TEST, (admin, request_id), message, api.Notice(user=admin))


def _of_lease_event(event: leases.Event) -> api.Notice | None:
    lease, subject = event.lease, _subject(event.lease)
    about = _about(lease)
    if not _is_person(lease.holder):
        return None
    if event.kind == leases.EVENT_KIND_CONFIRMED:
        until = f" It is booked until {_time(lease.expires_at)}." if lease.term == leases.TERM_BOOKING else ""
        kind, message = api.NOTICE_KIND_WAIT_GRANTED, f"{lease.holder}'s wait has been granted {subject}.{until}"
    elif event.kind == leases.EVENT_KIND_HAND_OVER_REQUESTED:
        kind = api.NOTICE_KIND_MAINTENANCE_ASKS
        message = f"{lease.hand_over.maintainer} is waiting to maintain {subject}, which {lease.holder} holds. "
        # The grace is a deadline only for a lease that can be pre-empted.
        if lease.policy == leases.HAND_OVER_POLICY_PREEMPT:
            about.due_at.CopyFrom(lease.hand_over.yield_by)
            message += f"Yield or release it by {_time(about.due_at)}, or the lease is ended."
        else:
            message += "Yield or release it when you can."
    elif lease.ending.cause in (leases.END_CAUSE_EXPIRED, leases.END_CAUSE_RECLAIMED):
        kind = api.NOTICE_KIND_MAINTENANCE_EXPIRED
        message = f"{lease.holder}'s maintenance of {subject} ended unreleased, which froze it. It needs a thaw."
    elif lease.ending.actor != lease.holder:
        kind = api.NOTICE_KIND_LEASE_FORCED_OUT
        message = f"{lease.holder}'s lease on {subject} was {ending_words(lease)}."
    else:
        return None
    return _notice(kind, _identity_of(event), message, about)


def _of_keys_event(event: leases.Event) -> api.Notice:
    beds = sorted({keys.bed_of(key) for key in event.keys if key.startswith(keys.BED)})
    subject = _some(beds or event.keys)
    if list(event.keys) == [keys.LAB]:
        kind, message = api.NOTICE_KIND_BED_FROZEN, f"The whole lab is closed: {event.reason}"
    elif event.kind == leases.EVENT_KIND_FROZEN:
        kind, message = api.NOTICE_KIND_BED_FROZEN, f"{subject} was frozen by {event.actor}: {event.reason}"
    else:
        reporter = f", as {event.actor} reports" if event.kind == leases.EVENT_KIND_REPORTED else ""
        kind, message = api.NOTICE_KIND_BED_UNHEALTHY, f"{subject} is unhealthy{reporter}: {event.reason}"
    return _notice(kind, _identity_of(event), message, api.Notice(beds=beds))


def _identity_of(event: leases.Event) -> tuple[int, int]:
    """After a restore, other events take the same numbers."""
    return event.sequence, event.at.ToMicroseconds()


def _notice(kind: api.NoticeKind.ValueType, identity: Sequence[object], message: str, about: api.Notice) -> api.Notice:
    about.kind, about.notice_id = kind, str(uuid5(_IDS, " ".join(map(str, (kind, *identity)))))
    # What users typed must not start a line of its own, or control a terminal.
    text = "".join(letter if letter.isprintable() else " " for letter in message).strip()
    about.message = text if len(text) <= _LONGEST_MESSAGE else f"{text[: _LONGEST_MESSAGE - 3]}..."
    return about


def _about(lease: leases.Lease, due_at: Timestamp | None = None) -> api.Notice:
    return api.Notice(user=lease.holder, lease_id=lease.lease_id, beds=labels_of(lease), due_at=due_at)


def _subject(lease: leases.Lease) -> str:
    return _some(labels_of(lease) or lease.keys)


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _is_person(name: str) -> bool:
    return ":" not in name


def _time(time: Timestamp) -> str:
    return format_utc(time.ToDatetime(UTC))
