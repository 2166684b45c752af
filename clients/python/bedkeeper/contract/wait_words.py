"""A detached wait in words."""

from bedkeeper.api.orchestrator.v1 import wait_pb2 as api
from bedkeeper.contract.enums import word_for


def wait_status(wait: api.DetachedWait) -> str:
    if wait.state == api.WAIT_STATE_WAITING:
        return "being cancelled" if wait.cancelled_by else f"waiting, number {wait.waiter.position} in line"
    return f"{word_for(api.WaitState, wait.state).replace('_', ' ')} {', '.join([wait.bed, *wait.other_beds])}".strip()


def wanted(wait: api.DetachedWait) -> str:
    booking = wait.acquire.booking
    count = f"{booking.bed_count} beds" if booking.bed_count > 1 else ""
    need = [f"{each.type}={each.count}" for each in booking.need.devices]
    labels = [f"{name}={value}" for name, value in sorted(booking.need.labels.items())]
    return (
        ", ".join(
            filter(
                None, [count, booking.bed, *booking.other_beds, *need, booking.need.build, *labels, *booking.need.where]
            )
        )
        or "any bed"
    )
