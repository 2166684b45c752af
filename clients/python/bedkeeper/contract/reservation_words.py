"""How a reservation stands, in words."""

from collections.abc import Iterable

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.leases.v1 import reservation_pb2 as api
from bedkeeper.contract.keys import BED, bed_of, fold
from bedkeeper.contract.lease_words import labels_of


def reservation_status(reservation: api.Reservation) -> str:
    """Such as "late (bed-a is held by ann)"."""
    why = f" ({reservation.late_reason.rstrip('.')})" if reservation.late_reason else ""
    if reservation.state == api.RESERVATION_STATE_CANCELLED:
        return f"cancelled by {reservation.cancelled_by}" if reservation.cancelled_by else "cancelled"
    if reservation.state == api.RESERVATION_STATE_MISSED:
        return f"missed{why}"
    moved = f", moved from {', '.join(reservation.moved_from)}" if reservation.moved_from else ""
    if reservation.state == api.RESERVATION_STATE_STARTED:
        return f"started{why and f' late{why}'}{moved}"
    if not reservation.keys:
        return f"no slot{why}"
    return f"late{why}" if why else f"reserved{moved}"


def first_starts(reservations: Iterable[api.Reservation]) -> dict[str, Timestamp]:
    """By each bed's folded name. The reservations are in the order of their starts."""
    starts: dict[str, Timestamp] = {}
    for reservation in reservations:
        if not reservation.keys:  # It has lost its slot.
            continue
        # A bed that was renamed is among its keys only.
        for bed in (*labels_of(reservation), *(bed_of(key) for key in reservation.keys if key.startswith(BED))):
            starts.setdefault(fold(bed), reservation.starts_at)
    return starts
