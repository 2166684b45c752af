"""Turns the sums of `leases.usage` into a report."""

from datetime import datetime, timedelta

from bedkeeper.api.leases.v1.lease_service_pb2 import GetUsageResponse
from bedkeeper.api.leases.v1.usage_pb2 import HeldInterval, UsageRow
from bedkeeper.contract.keys import fold
from bedkeeper.contract.timestamps import to_duration, to_timestamp
from bedkeeper_leases.views import Row, Viewer, moment

_TIMES = ("held", "maintenance", "waited", "longest_wait")


def report_of(found: Row, until: datetime, bed: str, viewer: Viewer) -> GetUsageResponse:
    period = until - datetime.fromisoformat(found["since"])
    rows: dict[str, dict[str, UsageRow]] = {"bed": {}, "user": {}, "team": {}}
    for sums in found["rows"]:
        row = UsageRow(name=sums["name"], leases=sums["leases"], waits=sums["waits"])
        for name in _TIMES:
            getattr(row, name).CopyFrom(to_duration(timedelta(seconds=sums[name])))
        row.utilisation = row.held.ToTimedelta() / period
        rows[sums["kind"]][row.name] = row
    for acted in sorted(found["acted"], key=lambda acted: acted["by"]):
        rows[acted["kind"]][acted["name"]].acted_by.append(acted["by"])
    for timeouts in found["timeouts"]:
        if bed in ("", folded := fold(timeouts["label"])):
            teams = (("team", team) for team in timeouts["teams"])
            for kind, name in (("bed", folded), ("user", viewer.name(timeouts["caller"])), *teams):
                rows[kind].setdefault(name, UsageRow(name=name)).timeouts += timeouts["count"]
    beds, users, by_team = (
        sorted(each.values(), key=lambda row: (-row.utilisation, row.name)) for each in rows.values()
    )
    return GetUsageResponse(
        since=moment(found["since"]),
        until=to_timestamp(until),
        is_pruned=found["is_pruned"],
        beds=beds,
        users=users,
        teams=by_team,
        intervals=(
            HeldInterval(**each | {"since": moment(each["since"]), "until": moment(each["until"])})
            for each in found["intervals"]
        ),
    )
