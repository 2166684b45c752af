"""Whether a user, with the rights that they have now, may have a job go on."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.dispatch.v1.record_pb2 import Record
from bedkeeper.api.identity.v1 import identity_service_pb2 as identity
from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.shares import colleagues_of
from bedkeeper_common.callers import Caller
from bedkeeper_dispatch.rules.lifecycle import CHANGES


def missing_right(record: Record, user: identity.User | None) -> str:
    """Why the job may not be sent, or empty. `user` is None for one who has no valid token."""
    owner, kind = record.job.owner, record.job.order.kind
    if user is None and record.job.acted_by:
        return f"{record.job.acted_by} may no longer act for {owner}, so nothing is sent in their name."
    if user is None:
        return f"{owner} no longer has a valid token, so nothing is sent in their name."
    caller = Caller(user)
    if kind == api.JOB_KIND_CONFORMANCE and not caller.is_admin:
        return f"{owner} is no longer an admin, and only an admin may test a gateway."
    needed = [identity.FEATURE_BEDS]
    if kind in CHANGES:
        needed.append(identity.FEATURE_UPGRADES)
    # An upgrade that is made only for the sake of a run needs the right to that run too.
    if kind not in CHANGES or record.HasField("then"):
        needed.append(identity.FEATURE_JOBS)
    lost = [word_for(identity.Feature, feature) for feature in needed if not caller.has(feature)]
    return f"{owner} no longer has the {lost[0]} feature, which this job needs." if lost else ""


def may_retry(record: Record, user: identity.User | None) -> bool:
    """Whether its owner could submit it anew."""
    if user is None or missing_right(record, user):
        return False
    return not record.placement.need.allow_upgrade or Caller(user).has(identity.FEATURE_UPGRADES)


def is_shared_job(job: api.Job, lease: Lease | None) -> bool:
    """Whether the lease's holder and colleagues may read it. The jobs from before a transfer are not theirs."""
    return lease is not None and job.created_at.ToMicroseconds() > lease.transferred_at.ToMicroseconds()


def has_lost_share(job: api.Job, lease: Lease) -> bool:
    return is_shared_job(job, lease) and job.owner not in (lease.holder, *colleagues_of(lease))
