"""What it means for a job that others may have touched its bed."""

from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.contract.keys import LAB
from bedkeeper.contract.lease_words import ending_words

NO_HISTORY = "The lab's history no longer covers this job, so nobody knows who else has touched the bed."


def describe(event: leases.Event) -> str:
    """For an event that CheckPin gives."""
    by = (f" by {event.actor}" if event.actor else "") + (f" ({event.reason})" if event.reason else "")
    if event.kind == leases.EVENT_KIND_ENDED:
        return lease_ended(event.lease)
    if LAB in event.keys:
        what = f"The lab was closed during the job ({event.reason}), and its records may have a gap"
    elif event.kind == leases.EVENT_KIND_FROZEN:
        what = f"The bed was frozen during the job{by}"
    elif event.kind == leases.EVENT_KIND_GRANTED:
        what = f"The bed was taken with an override during the job{by}"
    else:
        what = f"The job's pin was cleared{by}"
    return f"{what}, so nobody knows who else has touched the bed."


def lease_ended(lease: leases.Lease) -> str:
    return f"The lease ended in mid-run ({ending_words(lease)}), so nobody knows who else has touched the bed."
