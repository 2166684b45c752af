"""Judges from the lab's answers that a lease is lost, and says so as an error."""

from __future__ import annotations

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract.lease_words import ENDED_BY_OTHERS, ending_words, labels_in_words
from bedkeeper.errors import FencingStale, KeyFrozen, LeaseExpired, LeaseLost, Refused


def loss_in(lease: api.Lease, holder: str) -> LeaseLost | None:
    """Why `holder` no longer has this lease, if so."""
    name = f"The lease on {labels_in_words(lease) or ', '.join(lease.keys)}"
    if lease.HasField("ending"):
        kind = FencingStale if lease.ending.cause in ENDED_BY_OTHERS else LeaseExpired
        return kind(f"{name} is lost: {ending_words(lease)}. Stop using its devices.", lease_id=lease.lease_id)
    if lease.holder != holder:
        return FencingStale(f"{name} has been transferred. Stop using its devices.", lease_id=lease.lease_id)
    return None


def loss_from(refusal: Refused, lease_id: str) -> LeaseLost:
    """Treat a refused call as the loss of the lease, as after a revocation or a failover that lost it."""
    if isinstance(refusal, LeaseLost):
        return refusal
    loss = LeaseExpired(
        f"Lease {lease_id} is lost. Stop using its devices. The lab answered {refusal.reason}: {refusal.message}",
        lease_id=lease_id,
    )
    loss.__cause__ = refusal
    return loss


def freeze_of(lease: api.Lease) -> KeyFrozen:
    freeze = lease.last_freeze
    return KeyFrozen(
        f"{labels_in_words(lease) or ', '.join(lease.keys)} was frozen by {freeze.actor or 'another user'} "
        f"while it was in use: {freeze.reason}. Do not trust what ran on it since, "
        "and do not touch it while it is frozen.",
        lease_id=lease.lease_id,
    )
