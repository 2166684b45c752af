"""How a lease ended, in words."""

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract.enums import word_for

ENDED_BY_OTHERS = {api.END_CAUSE_FORCED: "forced out", api.END_CAUSE_PREEMPTED: "pre-empted"}


def ending_words(lease: api.Lease) -> str:
    end = lease.ending
    how = ENDED_BY_OTHERS.get(end.cause) or word_for(api.EndCause, end.cause)
    return how + (f" by {end.actor}" if end.actor else "") + (f" ({end.reason})" if end.reason else "")
