"""The lease that a job takes for itself."""

from datetime import timedelta

from bedkeeper.api.dispatch.v1.job_pb2 import Order
from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT, Tenure
from bedkeeper.contract.timestamps import to_duration

JOB_TTL = timedelta(seconds=60)
DEFAULT_TIME_LIMIT = timedelta(hours=1)


def job_tenure(priority: int, order: Order) -> Tenure:
    keep_for = order.keep_on_failure if order.HasField("keep_on_failure") else None
    return Tenure(term=TERM_HEARTBEAT, ttl=to_duration(JOB_TTL), priority=priority, keep_for=keep_for)
