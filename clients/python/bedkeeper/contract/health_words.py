"""How the command and the board put a bed's health into words."""

import shlex

from bedkeeper.api.inventory.v1.bed_pb2 import (
    AVAILABILITY_CLEANING,
    HEALTH_STATE_UNHEALTHY,
    HEALTH_STATE_UNREACHABLE,
    BedMatch,
)


def way_back(row: BedMatch, check: str = "") -> str:
    """How a bed that is unhealthy or in doubt returns to use, in whole sentences. Empty for any other.

    `check` names what checks it, if that is not the command.
    """
    health, check = row.health, check or f"`bedkeeper bed check {shlex.quote(row.bed)}`"
    if health.needs_maintainer:
        return f"It stays out of use until an admin, or someone who may do maintenance, runs {check}."
    if health.state == HEALTH_STATE_UNHEALTHY:
        return f"It returns by itself once it passes its checks. {check} tries now."
    if row.availability == AVAILABILITY_CLEANING:
        return "Only maintenance can book it until it has been cleaned."
    passed_over = "Requests by need pass it over, but it can be booked by name. " if health.in_doubt else ""
    return (passed_over + (f"{check} probes it again." if health.state == HEALTH_STATE_UNREACHABLE else "")).strip()


def shared_device_faults(row: BedMatch) -> list[str]:
    """Of those that the booking would not take, so that they are no part of the bed's health."""
    return [
        f"The shared device {name} is unhealthy: {reason}"
        for name, reason in sorted(row.health.unhealthy_shared_devices.items())
        if not reason or reason.rstrip(".") not in row.health.reason
    ]
