"""How the commands put leases, builds and availability into words."""

from collections.abc import Iterable, Sequence

from bedkeeper.api.inventory.v1 import bed_pb2 as beds
from bedkeeper.api.leases.v1 import lease_pb2 as leases
from bedkeeper.cli.output import ago, clock, details, say, some, table, when
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.health_words import shared_device_faults, way_back
from bedkeeper.contract.lease_words import ending_words, labels_in_words
from bedkeeper.contract.shares import colleagues_of

FREE_IN_RECORDS = "Free means free in the records (local use not excluded)."


def qualifiers(rows: Iterable[beds.BedMatch]) -> None:
    """Printed once under a table."""
    rows = list(rows)
    notes = []
    if any(row.availability == beds.AVAILABILITY_FREE_IN_RECORDS for row in rows):
        notes.append(FREE_IN_RECORDS)
    if any(row.build.source == beds.BUILD_SOURCE_DECLARED for row in rows):
        observed = any(row.build.source == beds.BUILD_SOURCE_OBSERVED for row in rows)
        notes.append(f"{'Other builds' if observed else 'Builds'} are declared, not verified.")
    if notes:
        say(" ".join(notes))


def health(found: beds.BedHealth) -> str:
    """Such as "healthy, checked 20 s ago". It never gives a finding without its age."""
    state = word_for(beds.HealthState, found.state).replace("_", " ")
    if not found.HasField("checked_at"):
        return state
    return f"{state}, {'last ' * (found.state == beds.HEALTH_STATE_UNKNOWN)}checked {ago(found.checked_at)}"


def health_column(rows: Sequence[beds.BedMatch]) -> list[str]:
    """Empty cells, and so no column, if none of the beds has been checked."""
    is_shown = any(row.health.state > beds.HEALTH_STATE_NOT_CHECKED for row in rows)
    return [health(row.health) if is_shown else "" for row in rows]


def health_reasons(rows: Iterable[beds.BedMatch]) -> None:
    """Printed once under a table. Beds with the same reason share a line."""
    by_reason: dict[str, list[str]] = {}
    for row in rows:
        for reason in filter(None, (row.health.reason, *shared_device_faults(row))):
            by_reason.setdefault(reason, []).append(row.bed)
    for reason, names in by_reason.items():
        say(f"{some(names)}: {reason}")


def health_details(row: beds.BedMatch) -> None:
    if row.health.reason:
        since = when(row.health.since) if row.health.HasField("since") else ""
        details(("why", row.health.reason), ("since", since), ("so", way_back(row)))


def unhealthy_shared_devices(row: beds.BedMatch) -> None:
    for reason in shared_device_faults(row):
        say(reason)


def availability(row: beds.BedMatch) -> str:
    if row.availability == beds.AVAILABILITY_FREE_IN_RECORDS:
        return "free"
    state = word_for(beds.Availability, row.availability).replace("_", " ")
    if row.HasField("cleaning_since"):
        return f"{state} since {when(row.cleaning_since)}"
    by = f" by {', '.join(row.holders)}" if row.holders and row.availability != beds.AVAILABILITY_FROZEN else ""
    return f"{state}{by}" + (f" until {when(row.free_at)}" if row.HasField("free_at") else "")


def verdict(build: beds.BuildJudgement) -> str:
    return word_for(beds.BuildVerdict, build.verdict).replace("_", " ") if build.verdict else ""


def builds(build: beds.BuildJudgement) -> str:
    known, is_as_declared = some(build.builds), build.builds == build.declared_builds
    if build.source == beds.BUILD_SOURCE_UNKNOWN:
        return f"{known} (partly unknown{'; DRIFT' if build.drift else ''})" if known else "unknown"
    source = "observed" if build.source == beds.BUILD_SOURCE_OBSERVED else "partly observed"
    if not build.drift:
        return known if is_as_declared and build.source != beds.BUILD_SOURCE_OBSERVED else f"{known} ({source})"
    if is_as_declared or not build.declared_builds:
        return f"{known} ({source}; DRIFT from its last upgrade)"
    return f"{known} ({source}; DRIFT from the declared {some(build.declared_builds)})"


def observations_table(devices: Iterable[beds.Device]) -> None:
    rows = [
        (
            device.name,
            item,
            declared,
            ", ".join(observation.values),
            when(observation.observed_at),
            _drift_status(observation, upgrade),
        )
        for device in devices
        for item, declared, observation, upgrade in (
            ("build", device.build or "no record", device.observed_build, device.upgraded_to),
            ("addresses", ", ".join(device.addresses) or "none", device.observed_addresses, ""),
        )
        if observation.HasField("observed_at")
    ]
    table(("device", "item", "declared", "observed", "at", "finding"), rows)


def _drift_status(observation: beds.Observation, upgraded_to: str) -> str:
    if observation.stale:
        return "stale: an upgrade or a new manifest came after it"
    return (f"upgraded to {upgraded_to}; " if upgraded_to else "") + ("DRIFT" if observation.drift else "no drift")


def subject(lease: leases.Lease) -> str:
    return labels_in_words(lease) or some(lease.keys)


def lease_status(lease: leases.Lease) -> str:
    """How a lease stands now, such as "until 14:20:00 (in 2 h)"."""
    if lease.HasField("ending"):
        stopping = ", and its process may still be running" if lease.HasField("stop_by") else ""
        return f"{ending_words(lease)} at {clock(lease.ending.ended_at)}{stopping}"
    term = "by heartbeat" if lease.term == leases.TERM_HEARTBEAT else f"until {when(lease.expires_at)}"
    words = [f"for maintenance {term}" if lease.purpose == leases.PURPOSE_MAINTENANCE else term]
    if lease.state != leases.LEASE_STATE_ACTIVE:
        words.append("yielded to maintenance" if lease.state == leases.LEASE_STATE_SUSPENDED else "provisional")
    if lease.HasField("hand_over"):
        words.append(f"asked to yield to {lease.hand_over.maintainer or 'maintenance'}")
    if lease.HasField("must_end_by") and lease.term == leases.TERM_HEARTBEAT:
        words.append(f"must end by {when(lease.must_end_by)} for a reservation")
    if lease.shares:
        words.append(f"shared with {' and '.join(colleagues_of(lease))}")
    return ", ".join(words)


def queue_table(waiters: Iterable[leases.Waiter], *, if_empty: str = "") -> None:
    def row(waiter: leases.Waiter) -> tuple[str, ...]:
        kind = "resuming" if waiter.resumes_lease_id else word_for(leases.Purpose, waiter.purpose)
        priority = str(waiter.priority or "")
        return str(waiter.position), waiter.user, kind, priority, when(waiter.queued_at), waiter.reason, waiter.note

    table(("place", "waiter", "for", "priority", "since", "because", "note"), map(row, waiters), if_empty=if_empty)


def labels(mapping: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(mapping))


def unknowns(found: Iterable[beds.Unknown]) -> None:
    for unknown in found:
        say(f"Unknown: {unknown.subject}. {unknown.missing_fact} {unknown.next_action}")
