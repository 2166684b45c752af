"""A bed's health, from the conditions of its keys, its agent's presence and its gateway's last probes."""

from collections.abc import Iterable, Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_HEALTHY, HEALTH_UNHEALTHY, Condition
from bedkeeper.contract.timestamps import to_timestamp
from bedkeeper_inventory.manifest.model import Bed


def health_of(bed: Bed, own: Sequence[Condition], shared: Sequence[Condition]) -> api.BedHealth:
    """`shared` has the conditions of the shared devices that a booking would take."""
    health = _finding(bed, own, shared)
    health.in_doubt, health.agent = bed.is_in_doubt, bed.serving_agent
    if bed.agent_absent_since:
        absence = f"Its agent {bed.serving_agent} is absent"
        if health.state == api.HEALTH_STATE_UNHEALTHY:
            health.reason = f"{health.reason.rstrip('.')}. {absence}."
        else:
            health.state, health.reason = api.HEALTH_STATE_UNKNOWN, f"{absence}, so nothing checks it."
            health.since.FromDatetime(bed.agent_absent_since)
    if former := next((each.former_lab_host for each in (*own, *shared) if each.former_lab_host), ""):
        awaited = f"Its former agent {former} has not finished a reset, and no other may touch it until then."
        health.reason = f"{health.reason.rstrip('.')}. {awaited}" if health.reason else awaited
        if health.state != api.HEALTH_STATE_UNHEALTHY:
            health.state = api.HEALTH_STATE_UNKNOWN
    return health


def _finding(bed: Bed, own: Sequence[Condition], shared: Sequence[Condition]) -> api.BedHealth:
    if unhealthy := [each for each in (*own, *shared) if each.health == HEALTH_UNHEALTHY]:
        return api.BedHealth(
            state=api.HEALTH_STATE_UNHEALTHY,
            checked_at=_earliest(unhealthy, "checked_at"),
            since=_earliest(unhealthy, "since"),
            reason=" ".join(dict.fromkeys(each.reason for each in unhealthy)),
            needs_maintainer=any(each.needs_maintainer for each in unhealthy),
        )
    if (probed := bed.probed) and probed.failure:
        return api.BedHealth(
            state=api.HEALTH_STATE_UNREACHABLE,
            checked_at=to_timestamp(probed.at),
            since=to_timestamp(probed.failing_since or probed.at),
            reason=probed.failure,
        )
    if healthy := [each for each in own if each.health == HEALTH_HEALTHY]:
        checked_at, since = _earliest(healthy, "checked_at"), _earliest(healthy, "since")
        return api.BedHealth(state=api.HEALTH_STATE_HEALTHY, checked_at=checked_at, since=since)
    if probed:
        return api.BedHealth(state=api.HEALTH_STATE_HEALTHY, checked_at=to_timestamp(probed.at))
    return api.BedHealth(state=api.HEALTH_STATE_NOT_CHECKED)


def _earliest(conditions: Iterable[Condition], field: str) -> Timestamp | None:
    times = (getattr(each, field) for each in conditions if each.HasField(field))  # type: ignore[arg-type]
    return min(times, key=Timestamp.ToMicroseconds, default=None)
