"""Turns the JSON that the SQL functions give into messages, as one caller may see them."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeAlias

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.leases.v1.lease_pb2 import Ending, Event, HandOver, KeyState, Lease, Process
from bedkeeper.times import to_duration, to_timestamp
from bedkeeper_common.callers import Caller

Row: TypeAlias = dict[str, Any]

_OVERRIDE_WARNING = "This lease overrides freezes and pins. An operation may still be running on its devices."


def moment(text: str | None) -> Timestamp | None:
    return to_timestamp(datetime.fromisoformat(text)) if text else None


@dataclass(frozen=True)
class Viewer:
    caller: Caller
    hide_holders: bool

    def sees(self, name: str) -> bool:
        return not self.hide_holders or self.caller.is_admin or name == self.caller.name

    def name(self, name: str | None) -> str:
        return name if name and self.sees(name) else ""

    def lease(self, row: Row) -> Lease:
        # A note or a station would give a hidden holder away.
        open_to_caller = self.sees(row["holder"])
        return Lease(
            lease_id=row["lease_id"],
            holder=self.name(row["holder"]),
            run_id=row["run_id"] or "",
            keys=row.get("keys"),
            label=row["label"],
            state=row["state"],
            term=row["term"],
            purpose=row["purpose"],
            note=row["note"] if open_to_caller else "",
            station=row["station"] if open_to_caller else "",
            granted_at=moment(row["granted_at"]),
            expires_at=moment(row["expires_at"]),
            confirm_by=None if row["ended_at"] else moment(row["confirm_by"]),
            ending=self._ending(row) if row["ended_at"] else None,
            version=row["version"],
            ttl=to_duration(timedelta(seconds=row["ttl_seconds"])) if row["ttl_seconds"] else None,
            process=Process(**row["process"]) if row["process"] and open_to_caller else None,
            policy=row["policy"],
            hand_over=self._hand_over(row) if row["yield_by"] else None,
            queued_at=moment(row["queued_at"]),
            warning=_OVERRIDE_WARNING if row["overrides"] else "",
        )

    def key_state(self, row: Row) -> KeyState:
        state = KeyState(key=row["key"] or "", free_at=moment(row["free_at"]), earmarked=row["earmarked"])
        for freeze_id, freeze in (row["freezes"] or {}).items():
            actor, frozen_at = self.name(freeze["actor"]), moment(freeze["frozen_at"])
            state.freezes.add(freeze_id=freeze_id, actor=actor, reason=freeze["reason"], frozen_at=frozen_at)
        for service, pin in (row["pins"] or {}).items():
            state.pins.add(service=service, **pin | {"pinned_at": moment(pin["pinned_at"])})
        if row["lease"]:
            lease = self.lease(row["lease"])
            state.lease_id, state.holder, state.note = lease.lease_id, lease.holder, lease.note
            state.term, state.purpose = lease.term, lease.purpose
            state.held_since.CopyFrom(lease.granted_at)
        return state

    def event(self, row: Row) -> Event:
        return Event(
            sequence=row["sequence"],
            at=moment(row["at"]),
            kind=row["kind"],
            actor=self.name(row["actor"]),
            reason=row["reason"],
            keys=row["keys"],
            lease=self.lease(row["lease"]) if row["lease"] else None,
        )

    def _hand_over(self, row: Row) -> HandOver:
        # A holder may always learn who is asking.
        maintainer = row["maintainer"] if self.sees(row["holder"]) else self.name(row["maintainer"])
        return HandOver(yield_by=moment(row["yield_by"]), maintainer=maintainer)

    def _ending(self, row: Row) -> Ending:
        # A holder may always learn who ended their lease.
        actor = row["end_actor"] if self.sees(row["holder"]) else self.name(row["end_actor"])
        return Ending(
            cause=row["end_cause"], ended_at=moment(row["ended_at"]), actor=actor or "", reason=row["end_reason"] or ""
        )
