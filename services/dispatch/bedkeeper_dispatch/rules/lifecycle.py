"""What may happen to a job next."""

from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid5

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.job_leases import DEFAULT_TIME_LIMIT
from bedkeeper.errors import JobConflict, LeaseTermExceeded
from bedkeeper_definitions.model import Status
from bedkeeper_dispatch.rules.disturbances import lease_ended
from bedkeeper_dispatch.rules.replies import Reply

# The kinds of job that apply an approved change.
CHANGES = (api.JOB_KIND_UPGRADE, api.JOB_KIND_CHANGE)
# Time left at the end of a booking, in which a runner that has reached its limit can stop.
_MAX_STOP_MARGIN = timedelta(minutes=1)
_MAX_BEDS = 3


def needs_worker(job: api.Job) -> bool:
    return job.state != api.JOB_STATE_ENDED and not (job.state == api.JOB_STATE_STUCK and job.frozen)


def pin_id_of(record: Record) -> str:
    """Also the request id of the job's own lease."""
    return f"job {record.job.job_id}" + (f", retry {record.round}" if record.round else "")


def note_position(record: Record, waiter: leases.Waiter) -> None:
    """The first deadline stands, since a request that joins again after its timeout is given a new one."""
    job = record.job
    if job.HasField("waiter"):
        waiter.deadline.CopyFrom(job.waiter.deadline)
    else:
        job.steps.add(at=waiter.queued_at, summary=f"Joined the queue: {waiter.reason}.")
    job.waiter.CopyFrom(waiter)
    if record.placement.need.bed:
        job.bed = job.bed or waiter.label


def has_failed(job: api.Job) -> bool:
    """Whether it is known to have run on its bed, and to have ended badly by itself."""
    return job.outcome in (api.OUTCOME_ACCEPTED, api.OUTCOME_TIMED_OUT) and not job.succeeded


def time_limit(order: api.Order, lease: leases.Lease, now: datetime) -> timedelta:
    asked = order.time_limit.ToTimedelta()
    if lease.term != leases.TERM_BOOKING:
        return asked or DEFAULT_TIME_LIMIT
    left = max(lease.expires_at.ToDatetime(UTC) - now, timedelta(milliseconds=1))
    if asked >= left:
        raise LeaseTermExceeded(
            f"The booking has {format_duration(left, parts=2)} left, and must outlast the job's time limit of "
            f"{format_duration(asked)}. Extend it, or give a shorter limit."
        )
    return asked or min(DEFAULT_TIME_LIMIT, left - min(left / 5, _MAX_STOP_MARGIN))


def run_state(reply: Reply, fields: Status) -> str | None:
    """One of the definition's five meanings, or None if the answer is none of them."""
    state = fields.states.get(reply.text(fields.state) or "") if reply.is_ok else None
    code = reply.number(fields.exit_code)
    if state == "done" and code in fields.timeout_codes:
        return "timed_out"
    if state == "done" and fields.settled_codes is not None and code not in fields.settled_codes:
        return "lost"
    return state


def lease_loss(lease: leases.Lease, record: Record, *, may_have_run_past_expiry: bool) -> str:
    """Why the lease's end makes the job unknown, or empty. Someone may have thought the bed free, and used it."""
    cause = lease.ending.cause
    is_forced = cause in (leases.END_CAUSE_FORCED, leases.END_CAUSE_PREEMPTED)
    # Nobody was ever told when a heartbeat lease would end, and the pin has kept the bed.
    matters = lease.term == leases.TERM_BOOKING or (
        record.job.order.kind in CHANGES and not record.placement.owns_lease
    )
    if is_forced or (cause == leases.END_CAUSE_EXPIRED and matters and may_have_run_past_expiry):
        return lease_ended(lease)
    return ""


def requested_at(record: Record) -> datetime:
    return (record.requested_at if record.HasField("requested_at") else record.job.created_at).ToDatetime(UTC)


def reopen(record: Record, now: datetime) -> None:
    job = record.job
    record.requested_at.FromDatetime(now)
    for name in ("outcome", "reason", "ended_at", "cancelled_by", "not_kept_reason", "readings", "unread"):
        job.ClearField(name)
    for field in ("pinned_keys", "gateway_lease", "only_build_differs"):
        record.ClearField(field)
    record.round += 1
    job.state = api.JOB_STATE_WAITING if record.placement.owns_lease else api.JOB_STATE_PREPARING
    if record.placement.owns_lease:
        # A job that has had a bed stays with it, as it is bound to its executor.
        job.lease_id, record.placement.need.bed = "", job.bed


def require_disposable(record: Record, *, force: bool) -> None:
    job = record.job
    if job.state not in (api.JOB_STATE_RECONCILING, api.JOB_STATE_RUNNING, api.JOB_STATE_STUCK):
        raise JobConflict("This job has no unknown to dispose of. Cancel it if it has not ended.", job_id=job.job_id)
    if record.runner_lives and not force:
        raise JobConflict("Its runner is still running. Cancel the job, wait, or add --force.", job_id=job.job_id)
    if not job.HasField("doubt") and not force:
        raise JobConflict("The job is not unknown, and may yet settle. Wait, or add --force.", job_id=job.job_id)


def successor(record: Record) -> Record | None:
    """The job that goes on in this one's place. It is in the state WAITING if it needs another bed."""
    job, need = record.job, record.placement.need
    if job.cancelled_by:
        return None
    if record.HasField("then"):
        # It has had its upgrade, so a build that still differs is not installed again.
        return _next_job(record, record.then, allow_upgrade=False) if job.succeeded else None
    if job.outcome != api.OUTCOME_NOT_SENT or job.order.kind != api.JOB_KIND_RUN or not job.bed:
        return None
    if record.only_build_differs and need.allow_upgrade:
        upgrade = _next_job(record, api.Order(kind=api.JOB_KIND_UPGRADE, build=job.order.build), allow_upgrade=False)
        upgrade.then.CopyFrom(job.order)
        if job.order.HasField("image"):
            upgrade.job.order.image.CopyFrom(job.order.image)
            upgrade.then.ClearField("image")
        if job.order.HasField("keep_on_failure"):
            upgrade.job.order.keep_on_failure.CopyFrom(job.order.keep_on_failure)
        return upgrade
    if not record.placement.owns_lease or need.bed or len(need.avoid_beds) + 1 >= _MAX_BEDS:
        return None
    moved = _next_job(record, job.order, allow_upgrade=need.allow_upgrade)
    moved.placement.need.avoid_beds.append(job.bed)
    moved.job.state, moved.job.lease_id, moved.job.bed = api.JOB_STATE_WAITING, "", ""
    return moved


def _next_job(record: Record, order: api.Order, *, allow_upgrade: bool) -> Record:
    before = record.job
    job = api.Job(
        job_id=str(uuid5(UUID(before.job_id), "next")),
        order=order,
        state=api.JOB_STATE_PREPARING,
        **{name: getattr(before, name) for name in ("owner", "acted_by", "run_id", "lease_id", "bed", "trace_id")},
    )
    next_job = Record(job=job, user=record.user, placement=record.placement, traceparent=record.traceparent)
    next_job.placement.need.allow_upgrade = allow_upgrade
    # After a restore, this job may have been made once already, and have run.
    next_job.requested_at.FromDatetime(requested_at(record))
    return next_job
