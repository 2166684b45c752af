"""What the parameters of a job's workflow ask of the lease service and of dispatch."""

from datetime import timedelta

from bedkeeper.api.dispatch.v1 import job_pb2 as jobs
from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_JOBS, FEATURE_UPGRADES
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, BedJob, Parameters
from bedkeeper.contract.job_leases import DEFAULT_TIME_LIMIT, job_tenure
from bedkeeper.errors import InvalidArgument
from bedkeeper_common.callers import Caller, not_available
from bedkeeper_common.digests import without

# By the name of the field in Parameters. The first is the kind of an order that names none.
_KINDS = {
    "bed_job": (jobs.JOB_KIND_RUN, jobs.JOB_KIND_PRECHECK, jobs.JOB_KIND_CONFORMANCE),
    "bed_observe": (jobs.JOB_KIND_OBSERVE,),
    "bed_upgrade": (jobs.JOB_KIND_UPGRADE, jobs.JOB_KIND_CHANGE),
}


def job_in(parameters: Parameters) -> BedJob | None:
    name = parameters.WhichOneof("workflow") or ""
    return getattr(parameters, name) if name in _KINDS else None


def starts_a_job(parameters: Parameters) -> bool:
    return job_in(parameters) is not None and not is_lease_for_job(parameters)


def is_lease_for_job(parameters: Parameters) -> bool:
    """Whether the run only gets a new lease for a job that dispatch has already."""
    job = job_in(parameters)
    return job is not None and bool(job.lease_for_job_id)


def is_check(parameters: Parameters) -> bool:
    """Whether the run's job only probes its bed, or certifies its gateway."""
    return parameters.HasField("bed_observe") or parameters.bed_job.order.kind in (
        jobs.JOB_KIND_PRECHECK,
        jobs.JOB_KIND_CONFORMANCE,
    )


def time_needed_by(parameters: Parameters) -> timedelta | None:
    """How long the run's job may keep its bed. A check takes moments unless it says otherwise."""
    if (job := job_in(parameters)) is None:
        return None
    return job.order.time_limit.ToTimedelta() or (None if is_check(parameters) else DEFAULT_TIME_LIMIT)


def is_detached_job(parameters: Parameters) -> bool:
    """Whether the run leaves it to dispatch to wait for the job's bed."""
    job = job_in(parameters)
    return job is not None and job.detach and job.acquire.HasField("wait") and not job.lease_for_job_id


def acquire_of(parameters: Parameters) -> Acquire:
    if (job := job_in(parameters)) is None:
        acquire = without(parameters.bed_booking.acquire)
        acquire.booking.for_maintenance = acquire.tenure.purpose == PURPOSE_MAINTENANCE
        return acquire
    acquire = without(job.acquire, "tenure")
    acquire.tenure.CopyFrom(job_tenure(job.acquire.tenure.priority, job.order))
    acquire.booking.for_job, acquire.booking.for_maintenance = True, False
    acquire.booking.allow_upgrade |= parameters.HasField("bed_upgrade")
    return acquire


def order_of(parameters: Parameters, caller: Caller) -> jobs.Order:
    job, kinds = job_in(parameters), _KINDS[parameters.WhichOneof("workflow") or ""]
    assert job is not None
    is_upgrade = parameters.HasField("bed_upgrade")
    if not caller.has(FEATURE_UPGRADES if is_upgrade else FEATURE_JOBS) or (
        job.acquire.booking.allow_upgrade and not caller.has(FEATURE_UPGRADES)
    ):
        raise not_available()
    if job.acquire.HasField("duration") or without(job.acquire.tenure, "priority").ByteSize():
        raise InvalidArgument(
            "A job's own lease lasts as long as the job. For any other kind, book first and name that run."
        )
    if job.acquire.booking.other_beds or job.acquire.booking.bed_count > 1:
        raise InvalidArgument("A job runs on one bed. To test with several, use `bedkeeper exec`.")
    if job.order.kind not in (jobs.JOB_KIND_UNSPECIFIED, *kinds):
        raise InvalidArgument("This workflow does not run that kind of job.")
    if job.order.HasField("image") and not (is_upgrade or job.acquire.booking.allow_upgrade):
        raise InvalidArgument("An image is installed only by an upgrade. Allow one, or leave the image out.")
    order = without(job.order)
    order.kind, order.build = order.kind or kinds[0], job.acquire.booking.need.build.strip()
    return order


def require_no_other_bed(job: BedJob) -> None:
    """For a job under its predecessor's lease."""
    booking = job.acquire.booking
    if booking.bed or booking.addresses or booking.need.devices or booking.need.labels or booking.need.where:
        raise InvalidArgument("The run has its bed and addresses already. Give a run, or say which bed, but not both.")
    if job.order.HasField("keep_on_failure"):
        raise InvalidArgument("A booking stays whether its job fails or not. Leave out --keep-on-failure, or --run.")
