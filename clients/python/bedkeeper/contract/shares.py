"""Whom a lease is for: its holder, and the colleagues with whom it is shared."""

from bedkeeper.api.leases.v1.lease_pb2 import Lease


def colleagues_of(lease: Lease) -> list[str]:
    return [share.user for share in lease.shares]


def is_for(lease: Lease, user: str) -> bool:
    """A share ends with the lease, and its holder stays its holder. Only a fence check says who may act."""
    return user == lease.holder or (user in colleagues_of(lease) and not lease.HasField("ending"))
