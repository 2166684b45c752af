"""How long beds were held, and how long people waited for them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

from bedkeeper.api.leases.v1 import usage_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import GetUsageResponse
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.keys import fold

# Stands for the holders whom the lab hides.
HIDDEN = "(hidden)"
FIGURES = ("utilisation", "held", "maintenance", "leases", "waits", "waited", "longest wait", "timeouts", "via")


@dataclass(frozen=True)
class UsageRow:
    """The usage of one bed, user or team."""

    name: str
    # For a user or a team, added up over beds.
    held: timedelta
    # The part of that which was maintenance.
    maintenance: timedelta
    # `held` as a share of the period. A user who held two beds throughout has 2.
    utilisation: float
    leases: int
    # Of the leases that were granted in the period after a wait.
    waits: int
    waited: timedelta
    longest_wait: timedelta
    # The waits that timed out.
    timeouts: int
    # The users who took some of these leases while acting for their holders.
    acted_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Usage:
    since: datetime
    until: datetime
    # The busiest first.
    beds: list[UsageRow]
    users: list[UsageRow]
    # The period is shorter than was asked, because history before `since` has been pruned.
    is_pruned: bool
    # By who is in each team now.
    teams: list[UsageRow] = field(default_factory=list)


def usage_of(report: GetUsageResponse, beds: Iterable[str]) -> Usage:
    """The lease service knows neither the beds that were idle, nor how the manifest spells their names."""
    spellings = {fold(name): name for name in beds}
    rows = {name: api.UsageRow() for name in spellings} | {row.name: row for row in report.beds}
    by_bed = (_usage_row(spellings.get(name, name), row) for name, row in rows.items())
    return Usage(
        since=report.since.ToDatetime(timezone.utc),
        until=report.until.ToDatetime(timezone.utc),
        beds=sorted(by_bed, key=lambda use: (-use.held, use.name)),
        users=[_usage_row(row.name, row) for row in report.users],
        is_pruned=report.is_pruned,
        teams=[_usage_row(row.name, row) for row in report.teams],
    )


def figures_of(use: UsageRow) -> dict[str, str]:
    """As people read them, by the names in FIGURES."""

    def formatted(time: timedelta) -> str:
        return format_duration(time, parts=2) if time else ""

    figures = (
        f"{use.utilisation:.1%}",
        formatted(use.held),
        formatted(use.maintenance),
        str(use.leases),
        str(use.waits),
        formatted(use.waited),
        formatted(use.longest_wait),
        str(use.timeouts),
        ", ".join(use.acted_by),
    )
    return dict(zip(FIGURES, figures))


def _usage_row(name: str, row: api.UsageRow) -> UsageRow:
    return UsageRow(
        name=name,
        held=row.held.ToTimedelta(),
        maintenance=row.maintenance.ToTimedelta(),
        utilisation=row.utilisation,
        leases=row.leases,
        waits=row.waits,
        waited=row.waited.ToTimedelta(),
        longest_wait=row.longest_wait.ToTimedelta(),
        timeouts=row.timeouts,
        acted_by=tuple(row.acted_by),
    )
