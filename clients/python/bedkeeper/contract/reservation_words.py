"""How a reservation stands, in words."""

from bedkeeper.api.leases.v1 import reservation_pb2 as api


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
