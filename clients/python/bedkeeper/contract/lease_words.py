"""What a lease is on, how it ended and what happened to it, in words."""

from typing import Union

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.keys import fold

ENDED_BY_OTHERS = {api.END_CAUSE_FORCED: "forced out", api.END_CAUSE_PREEMPTED: "pre-empted"}


def labels_of(lease: Union[api.Lease, Reservation]) -> list[str]:
    """For a lease of beds, their names."""
    return [part.label for part in lease.parts] or ([lease.label] if lease.label else [])


def labels_in_words(lease: Union[api.Lease, Reservation]) -> str:
    return ", ".join(labels_of(lease))


def is_on(lease: Union[api.Lease, Reservation], bed: str) -> bool:
    return fold(bed) in map(fold, labels_of(lease))


def label_on(lease: api.Lease, bed: str) -> str:
    """The manifest's spelling of one of its beds."""
    return next(label for label in labels_of(lease) if fold(label) == fold(bed))


def ending_words(lease: api.Lease) -> str:
    end = lease.ending
    how = ENDED_BY_OTHERS.get(end.cause) or word_for(api.EndCause, end.cause)
    return how + (f" by {end.actor}" if end.actor else "") + (f" ({end.reason})" if end.reason else "")


def event_words(event: api.Event) -> str:
    what = word_for(api.EventKind, event.kind).replace("_", " ")
    if event.kind == api.EVENT_KIND_ENDED:
        what = ending_words(event.lease)
    elif event.kind == api.EVENT_KIND_UNHEALTHY:
        what = f"became unhealthy ({event.reason})"
    elif event.kind in (api.EVENT_KIND_SHARED, api.EVENT_KIND_UNSHARED):
        what += f" with {event.reason or 'another user'}"
    elif event.kind == api.EVENT_KIND_RETURNED:
        what = "returned to use"
    elif event.kind == api.EVENT_KIND_REPORTED:
        what = f"reported by {event.actor or 'another user'} ({event.reason})"
    elif event.actor not in ("", event.lease.holder):
        what += f" by {event.actor}" + (f" ({event.reason})" if event.reason else "")
    return what + (f", via {event.acted_by}" if event.acted_by else "")
