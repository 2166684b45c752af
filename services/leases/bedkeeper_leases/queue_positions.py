"""Where each waiter stands, from one snapshot of the queue."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, Purpose, Waiter
from bedkeeper_leases.policy_refusals import quota_words
from bedkeeper_leases.refusals import obstacle_words, unhealthy_words
from bedkeeper_leases.views import Row, Viewer, moment


@dataclass(frozen=True)
class Position:
    waiter: Row
    number: int
    # Empty while it is over a quota.
    line: Row
    # The leases that its maintenance has asked to yield.
    interrupts: list[Row]

    def concerns(self, keys: set[str]) -> bool:
        return bool(self.line) and (self.line["state"]["key"] in keys or not keys.isdisjoint(self.line["earmarks"]))

    def shown_to(self, viewer: Viewer) -> Waiter:
        row = self.waiter
        shown = Waiter(
            user=viewer.name(row["caller"]),
            position=self.number,
            purpose=row["purpose"],
            priority=row["priority"],
            note=row["note"] if viewer.sees(row["caller"]) else "",
            queued_at=moment(row["queued_at"]),
            deadline=moment(row["deadline"]),
            resumes_lease_id=row["resumes"] or "",
            interrupts=map(viewer.lease, self.interrupts),
        )
        if quota := row["over_quota"]:
            shown.label, shown.reason = quota["label"], quota_words(quota, viewer)
            return shown
        obstacle = viewer.key_state(self.line["state"])
        short_of_addresses = self.line["pool"] and f"{self.line['pool']} has too few free addresses"
        words = (
            "is reserved before this request would be over" if self.line["is_too_long"] else obstacle_words(obstacle)
        )
        shown.obstacle.CopyFrom(obstacle)
        shown.label = self.line["label"] or ""
        shown.reason = (
            short_of_addresses or unhealthy_words(self.line["unhealthy"]) or f"{shown.label or obstacle.key} {words}"
        )
        return shown


def positions_in(queue: Row) -> dict[int, Position]:
    """By ticket, in the order of service. A position counts those ahead in any line that shares a key."""
    lines = {line["list_id"]: line for line in queue["lines"]}
    ranks: dict[int, list[int]] = defaultdict(list)
    over_quota: dict[str, list[int]] = defaultdict(list)
    for waiter in queue["waiters"]:
        (over_quota[waiter["caller"]] if waiter["over_quota"] else ranks[waiter["list_id"]]).append(waiter["rank"])
    wanted = {list_id: {*line["earmarks"], line["state"]["key"]} for list_id, line in lines.items()}
    claimants: dict[str, set[int]] = defaultdict(set)
    for list_id, keys in wanted.items():
        for key in keys:
            claimants[key].add(list_id)
    rivals = {list_id: set().union(*(claimants[key] for key in keys)) for list_id, keys in wanted.items()}

    def position_of(waiter: Row) -> Position:
        if waiter["over_quota"]:
            return Position(waiter, 1 + bisect_left(over_quota[waiter["caller"]], waiter["rank"]), {}, [])
        list_id = waiter["list_id"]
        maintains = Purpose.Value(waiter["purpose"]) == PURPOSE_MAINTENANCE
        asked = (
            [lease for lease in queue["yielding"] if wanted[list_id].intersection(lease["keys"])] if maintains else []
        )
        return Position(
            waiter,
            1 + sum(bisect_left(ranks[rival], waiter["rank"]) for rival in rivals[list_id]),
            lines[list_id],
            [lease | {"keys": []} for lease in asked],
        )

    return {waiter["ticket"]: position_of(waiter) for waiter in queue["waiters"]}
