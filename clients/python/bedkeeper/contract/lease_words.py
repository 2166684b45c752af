"""What a lease is on and how it ended, in words."""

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


def is_on(lease: api.Lease, bed: str) -> bool:
    return fold(bed) in map(fold, labels_of(lease))


def label_on(lease: api.Lease, bed: str) -> str:
    """The manifest's spelling of one of its beds."""
    return next(label for label in labels_of(lease) if fold(label) == fold(bed))


def ending_words(lease: api.Lease) -> str:
    end = lease.ending
    how = ENDED_BY_OTHERS.get(end.cause) or word_for(api.EndCause, end.cause)
    return how + (f" by {end.actor}" if end.actor else "") + (f" ({end.reason})" if end.reason else "")
