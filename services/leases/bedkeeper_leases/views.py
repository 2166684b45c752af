"""Turns the JSON that the SQL functions give into messages, as one caller may see them."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_HEALTHY, HEALTH_UNHEALTHY, HEALTH_UNSPECIFIED, Condition
from bedkeeper.api.leases.v1.lease_pb2 import (
    DESCRIPTOR,
    Closure,
    Event,
    Freeze,
    KeyState,
    Lease,
    LeasePart,
    Process,
    Share,
)
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.contract.keys import LAB
from bedkeeper_common.callers import Caller

Row: TypeAlias = dict[str, Any]

_EPOCH, _DAY_S = datetime.fromtimestamp(0, UTC), 86_400
# Of every enum value, by its name.
_NUMBERS: dict[str, Any] = {
    value.name: value.number for enum in DESCRIPTOR.enum_types_by_name.values() for value in enum.values
}
# The owner of the pin that waits for a holder's process to stop.
_STOPPING = "lease"
_OVERRIDE_WARNING = "This lease overrides freezes and pins. An operation may still be running on its devices."


def moment(text: str | None) -> Timestamp | None:
    return _set(Timestamp(), text) if text else None


def _set(timestamp: Timestamp, text: str) -> Timestamp:
    return _set_time(timestamp, datetime.fromisoformat(text))


def _set_time(timestamp: Timestamp, time: datetime) -> Timestamp:
    since = time - _EPOCH
    timestamp.seconds, timestamp.nanos = since.days * _DAY_S + since.seconds, since.microseconds * 1000
    return timestamp


def closure_of(row: Row | None) -> Closure | None:
    return Closure(freeze=_closure_as_freeze(row), reopened_keys=row["reopened_keys"]) if row else None


def _closure_as_freeze(row: Row) -> Freeze:
    reason = f"{row['reason']}, so someone may be at work on a lease that the records lack"
    return Freeze(freeze_id=LAB, actor="service:leases", reason=reason, frozen_at=moment(row["closed_at"]))


class HeldKeys(NamedTuple):
    """Keys of one lease that have no pin, freeze or earmark."""

    keys: list[str]
    lease_id: str
    holder: str
    note: str
    term: str
    purpose: str
    granted_at: datetime
    expires_at: datetime


class Viewer(NamedTuple):
    caller: Caller
    hide_holders: bool

    def sees_everyone(self) -> bool:
        return not self.hide_holders or self.caller.is_admin

    def sees(self, name: str) -> bool:
        return self.sees_everyone() or name == self.caller.name

    def name(self, name: str | None) -> str:
        return name if name and self.sees(name) else ""

    def lease(self, row: Row) -> Lease:
        return self.fill(Lease(), row)

    def fill(self, lease: Lease, row: Row) -> Lease:
        """In place and field by field, which takes half the time of building and copying its parts."""
        lease.lease_id, lease.version = row["lease_id"], row["version"]
        lease.state, lease.term = _NUMBERS[row["state"]], _NUMBERS[row["term"]]
        lease.purpose, lease.policy = _NUMBERS[row["purpose"]], _NUMBERS[row["policy"]]
        lease.keys.extend(row.get("keys", ()))
        lease.parts.extend(LeasePart(**part) for part in row.get("parts") or ())
        # A note or a station would give a hidden holder away.
        is_open = self._sees_lease(row)
        for name in ("label", "run_id", "holder", "note", "station") if is_open else ("label", "run_id"):
            if row[name]:
                setattr(lease, name, row[name])
        for name in ("granted_at", "expires_at", "queued_at", "confirm_by"):
            if row[name] and not (name == "confirm_by" and row["ended_at"]):
                _set(getattr(lease, name), row[name])
        for name in ("kept_at", "transferred_at", "must_end_by"):
            if row.get(name):  # Answers that an older release stored lack these.
                _set(getattr(lease, name), row[name])
        lease.reservation_id = row.get("reservation_id") or ""
        if row["ttl_seconds"]:
            lease.ttl.FromTimedelta(timedelta(seconds=row["ttl_seconds"]))
        if row["process"] and is_open:
            lease.process.CopyFrom(Process(**row["process"]))
        if row["overrides"]:
            lease.warning = _OVERRIDE_WARNING
        self._fill_others_part(lease, row, is_open=is_open)
        return lease

    def reservation(self, row: Row) -> Reservation:
        names = ["reservation_id", "label", "keys", "parts", "purpose", "state", "lease_id", "run_id", "moved_from"]
        if self.sees(row["holder"]):
            names += ["holder", "acted_by", "note", "station", "late_reason", "cancelled_by"]
        reservation = Reservation(version=row["version"], **{name: row[name] for name in names})
        for name in ("starts_at", "ends_at", "created_at", "closed_at"):
            if row[name]:
                _set(getattr(reservation, name), row[name])
        return reservation

    def key_state(self, row: Row) -> KeyState:
        state = KeyState(key=row["key"] or "", free_at=moment(row["free_at"]), earmarked=row["earmarked"])
        # Refusals are stored under their request ids, and older ones lack these two.
        bed_keys = row.get("bed_keys") or {}
        if closure := row.get("closure"):
            state.freezes.append(_closure_as_freeze(closure))
        for freeze_id, freeze in (row["freezes"] or {}).items():
            actor, frozen_at = self.name(freeze["actor"]), moment(freeze["frozen_at"])
            state.freezes.add(
                freeze_id=freeze_id,
                actor=actor,
                reason=freeze["reason"],
                frozen_at=frozen_at,
                bed_key=bed_keys.get(freeze_id),
            )
        for service, pin in (row["pins"] or {}).items():
            shown = {"pinned_at": moment(pin["pinned_at"]), "bed_key": bed_keys.get(pin["pin_id"])}
            if service == _STOPPING and (stopping := row["stopping"]):
                shown |= {"holder": self.name(stopping["holder"]), "stop_by": moment(stopping["stop_by"])}
            elif "holder" in pin:
                shown["holder"] = self.name(pin["holder"])
            state.pins.add(service=service, **pin | shown)
        if condition := row.get("condition"):
            state.condition.CopyFrom(self._condition(condition))
        if row["lease"]:
            lease = self.lease(row["lease"])
            state.lease_id, state.holder, state.note = lease.lease_id, lease.holder, lease.note
            state.term, state.purpose = lease.term, lease.purpose
            state.held_since.CopyFrom(lease.granted_at)
        return state

    def fill_held_keys(self, state: KeyState, held: HeldKeys) -> None:
        """What `key_state` would give for each of them."""
        state.key, state.lease_id = held.keys[0], held.lease_id
        state.same_keys.extend(held.keys[1:])
        state.term, state.purpose = _NUMBERS[held.term], _NUMBERS[held.purpose]
        if self.sees(held.holder):
            state.holder, state.note = held.holder, held.note or ""
        _set_time(state.held_since, held.granted_at)
        if held.term == "TERM_BOOKING" and held.purpose != "PURPOSE_MAINTENANCE":
            _set_time(state.free_at, held.expires_at)

    def event(self, row: Row) -> Event:
        names_colleague = row["kind"] in ("EVENT_KIND_SHARED", "EVENT_KIND_UNSHARED")
        return Event(
            sequence=row["sequence"],
            at=moment(row["at"]),
            kind=row["kind"],
            actor=self.name(row["actor"]),
            acted_by=(row.get("acted_by") or "") if self.sees(row["actor"]) else "",
            reason="" if names_colleague and not self._sees_lease(row["lease"]) else row["reason"],
            keys=row["keys"],
            lease=self.lease(row["lease"]) if row["lease"] else None,
        )

    def _sees_lease(self, row: Row) -> bool:
        return self.sees(row["holder"]) or self.caller.name in (row.get("shares") or ())

    def _condition(self, row: Row) -> Condition:
        """An address has only `cleaning_since`."""
        reason, report = row.get("unhealthy_because") or "", row.get("report")
        health = HEALTH_UNHEALTHY if reason else HEALTH_HEALTHY if row.get("is_checked") else HEALTH_UNSPECIFIED
        # Any other claim runs out by itself.
        resetter = "" if row.get("claim_until") else row.get("claimed_by") or ""
        return Condition(
            health=health,
            checked_at=moment(row.get("checked_at")),
            since=moment(row["since"]) if health else None,
            reason=reason,
            needs_maintainer=bool(row.get("needs_maintainer")),
            cleaning_since=moment(row["cleaning_since"]),
            is_claimed=bool(row.get("claim_id")),
            lab_host=row.get("lab_host") or "",
            former_lab_host=resetter if resetter != row.get("lab_host") else "",
            is_check_due=bool(row.get("asked_at")),
            is_reported=bool(report),
            reported_by=self.name(report["actor"]) if report else "",
        )

    def _fill_others_part(self, lease: Lease, row: Row, *, is_open: bool) -> None:
        """A holder may always learn who is asking for their lease, who froze its keys, and who ended it."""
        # Older events and stored answers lack these four.
        if is_open and (shares := row.get("shares")):
            lease.shares.extend(Share(user=user, shared_at=moment(at)) for user, at in sorted(shares.items()))
        if is_open and (acted_by := row.get("acted_by")):
            lease.acted_by = acted_by
        if stop_by := row.get("stop_by"):
            _set(lease.stop_by, stop_by)
        if freeze := row.get("last_freeze"):
            actor = freeze["actor"] if is_open else self.name(freeze["actor"])
            lease.last_freeze.CopyFrom(Freeze(**freeze | {"actor": actor, "frozen_at": moment(freeze["frozen_at"])}))
        if row["yield_by"]:
            _set(lease.hand_over.yield_by, row["yield_by"])
            lease.hand_over.maintainer = row["maintainer"] if is_open else self.name(row["maintainer"])
        if row["ended_at"]:
            ending = lease.ending
            _set(ending.ended_at, row["ended_at"])
            ending.cause, ending.reason = _NUMBERS[row["end_cause"]], row["end_reason"] or ""
            ending.actor = row["end_actor"] or "" if is_open else self.name(row["end_actor"])
