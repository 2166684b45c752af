"""Puts the SQL functions' refusals into words that say what to do next."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from bedkeeper import errors
from bedkeeper.api.errors.v1 import errors_pb2 as reasons
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.durations import format_duration
from bedkeeper_common.callers import not_available
from bedkeeper_common.request_ids import reused
from bedkeeper_leases.views import Row, Viewer

_ENDINGS = {
    api.END_CAUSE_RELEASED: "was released",
    api.END_CAUSE_EXPIRED: "expired",
    api.END_CAUSE_FORCED: "was forced out",
    api.END_CAUSE_LAPSED: "lapsed unconfirmed",
    api.END_CAUSE_ABANDONED: "was given back unconfirmed",
    api.END_CAUSE_REPLACED: "was replaced by a retry of its run",
}


def no_such_lease() -> errors.NotFound:
    return errors.NotFound("There is no lease with this id. List the leases to find it.")


def error_of(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    return _EXPLAIN[reasons.Reason.Value(refusal["refused"])](refusal, viewer)


def _clock(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _until(refusal: Row) -> tuple[str, dict[str, str]]:
    free_at, now = datetime.fromisoformat(refusal["free_at"]), datetime.fromisoformat(refusal["now"])
    words = f"{_clock(free_at)} (in {format_duration(free_at - now, parts=2)})"
    return words, {"free_at": free_at.astimezone(UTC).isoformat()}


def _unavailable(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    state = viewer.key_state(refusal["state"])
    what = f"{refusal['label']} ({state.key})" if refusal["label"] else state.key
    until, metadata = _until(refusal)
    metadata |= {"key": state.key, "label": refusal["label"], "holder": state.holder}
    if state.holder == viewer.caller.name:
        message = f"You already hold {what}, until {until}. To keep it longer, extend lease {state.lease_id}."
        return errors.LeaseUnavailable(message, (), lease_id=state.lease_id, **metadata)
    message = f"{what} is held by {state.holder or 'another user'}. The earliest free time is {until}."
    return errors.LeaseUnavailable(message, (), **metadata)


def _exhausted(refusal: Row, _: Viewer) -> errors.BedkeeperError:
    message = f"{refusal['pool']} has too few free addresses, and nothing was booked. Ask for fewer"
    if not refusal["free_at"]:
        return errors.AddressesExhausted(f"{message}, or in another subnet.", subnet=refusal["pool"])
    until, metadata = _until(refusal)
    return errors.AddressesExhausted(f"{message}, or again after {until}.", (), subnet=refusal["pool"], **metadata)


def _over_cap(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    cap = timedelta(seconds=refusal["cap"])
    if refusal["cap_name"] == "per_grant":
        advice = f"One grant or extension lasts at most {format_duration(cap)}. Ask for less, and extend it later."
    else:
        lease = viewer.lease(refusal["lease"])
        left = max(cap - (lease.expires_at.ToDatetime() - lease.granted_at.ToDatetime()), timedelta())
        advice = f"A booking lasts at most {format_duration(cap)} in all, so this one can gain {format_duration(left)}."
    return errors.LeaseTermExceeded(advice, cap=f"{cap.total_seconds():.0f}s")


def _how_it_ended(lease: api.Lease) -> str:
    ending = lease.ending
    by = f" by {ending.actor}" if ending.actor and ending.actor != lease.holder else ""
    why = f" ({ending.reason})" if ending.reason else ""
    return f"Lease {lease.lease_id} {_ENDINGS[ending.cause]}{by} at {_clock(ending.ended_at.ToDatetime(UTC))}{why}"


def _expired(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    lease = viewer.lease(refusal["lease"])
    message = f"{_how_it_ended(lease)}, and cannot be revived. Book again, with a new request id if you gave one."
    return errors.LeaseExpired(message, lease_id=lease.lease_id)


def _stale(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    lease = viewer.lease(refusal["lease"])
    cause = (
        _how_it_ended(lease) if lease.HasField("ending") else f"You do not hold these keys by lease {lease.lease_id}"
    )
    return errors.FencingStale(f"{cause}. Stop using them: they may be someone else's.", lease_id=lease.lease_id)


def _conflict(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    lease = viewer.lease(refusal["lease"])
    if lease.state == api.LEASE_STATE_PROVISIONAL:
        cause = "is not confirmed yet. Repeat the booking with its request id to complete it"
    else:
        cause = "has been confirmed, so only its holder can release it"
    return errors.LeaseStateConflict(f"Lease {lease.lease_id} {cause}.", lease_id=lease.lease_id)


_EXPLAIN: dict[int, Callable[[Row, Viewer], errors.BedkeeperError]] = {
    reasons.REASON_NOT_FOUND: lambda *_: no_such_lease(),
    reasons.REASON_NOT_AVAILABLE_TO_YOU: lambda *_: not_available(),
    reasons.REASON_REQUEST_ID_REUSED: lambda *_: reused(),
    reasons.REASON_ALTERNATIVES_UNKNOWN: lambda *_: errors.AlternativesUnknown(
        "No list has this digest. Put it again."
    ),
    reasons.REASON_LEASE_UNAVAILABLE: _unavailable,
    reasons.REASON_ADDRESSES_EXHAUSTED: _exhausted,
    reasons.REASON_LEASE_TERM_EXCEEDED: _over_cap,
    reasons.REASON_LEASE_EXPIRED: _expired,
    reasons.REASON_FENCING_STALE: _stale,
    reasons.REASON_LEASE_STATE_CONFLICT: _conflict,
}
