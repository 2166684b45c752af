"""Puts the SQL functions' refusals into words that say what to do next."""

import shlex
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from bedkeeper import errors
from bedkeeper.api.errors.v1 import errors_pb2 as reasons
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.keys import ADDRESS, LAB
from bedkeeper.contract.pins import AGENT, owner_of
from bedkeeper.contract.times import format_utc
from bedkeeper_common.callers import not_available
from bedkeeper_common.request_ids import reused
from bedkeeper_leases.policy_refusals import kept_for_others, over_quota
from bedkeeper_leases.reservation_refusals import outlook_before_reservation, reservation_error
from bedkeeper_leases.views import Row, Viewer

_ENDINGS = {
    api.END_CAUSE_RELEASED: "was released",
    api.END_CAUSE_EXPIRED: "expired",
    api.END_CAUSE_FORCED: "was forced out",
    api.END_CAUSE_LAPSED: "lapsed unconfirmed",
    api.END_CAUSE_ABANDONED: "was given back unconfirmed",
    api.END_CAUSE_REPLACED: "was replaced by a retry of its run",
    api.END_CAUSE_PREEMPTED: "was pre-empted",
    api.END_CAUSE_RECLAIMED: "was reclaimed from a process that had gone",
}
_CONFLICTS = {
    "provisional": "is not confirmed yet. Repeat the request with its request id to complete it",
    "confirmed": "has been confirmed, so only its holder can release it",
    "not a booking": "is held by heartbeat, so it lasts as long as its process and stays with it",
    "a booking": "is a booking, which takes no heartbeats. Extend it instead",
    "booked already": "is a booking already. Extend it instead",
    "wanted for maintenance": "has been asked to yield to maintenance, so it cannot become a booking",
    "suspended": "has yielded to maintenance. Try again when it has resumed",
    "maintenance": "is for maintenance. It goes only to a user with that feature, and never with an override",
    "pinned": "is pinned: a service is still acting on its devices. Try again when that has finished",
    "in session": "has a session that the agent {agent} has not cut, so it was not transferred. Try again. If that "
    "agent is gone for good, an admin clears its pins with `bedkeeper bed thaw BED --force`",
    "closed": "is on devices that have not been reopened since a restore or a failover. Ask an admin to reopen them",
    "out of sight": "has no process that the caller can see. It ends one TTL after its last heartbeat",
}


def no_such_lease() -> errors.NotFound:
    return errors.NotFound("There is no lease with this id. List the leases to find it.")


def error_of(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    error = reservation_error(refusal, viewer) or _EXPLAIN[reasons.Reason.Value(refusal["refused"])](refusal, viewer)
    if "waited" not in refusal or not isinstance(error, errors.Busy):
        return error
    waited = timedelta(seconds=refusal["waited"])
    message = f"Gave up after waiting {format_duration(waited)}. {error.message}"
    return type(error)(message, (), **error.metadata, waited=f"{waited.total_seconds():g}s")


def _until(refusal: Row) -> tuple[str, dict[str, str]]:
    free_at, now = datetime.fromisoformat(refusal["free_at"]), datetime.fromisoformat(refusal["now"])
    words = f"{format_utc(free_at)} (in {format_duration(free_at - now, parts=2)})"
    return words, {"free_at": free_at.astimezone(UTC).isoformat()}


def obstacle_words(state: api.KeyState) -> str:
    """Why a key cannot be granted, as the end of a sentence."""
    holder = (state.holder or "another user") + (f" ({state.note})" if state.note else "")
    if _is_closed(state):
        return f"is closed: {state.freezes[0].reason}"
    if state.freezes:
        return f"is frozen by {state.freezes[0].actor or 'another user'}: {state.freezes[0].reason}"
    if state.purpose == api.PURPOSE_MAINTENANCE:
        return f"is under maintenance by {holder}"
    if state.condition.reason:
        return f"is unhealthy: {state.condition.reason.rstrip('.')}"
    if state.lease_id:
        return f"is held by {holder}" + (", who renews it by heartbeat" if state.term == api.TERM_HEARTBEAT else "")
    if state.pins and all(pin.HasField("stop_by") for pin in state.pins):
        whose, stop_by = state.pins[0].holder or "another user", state.pins[0].stop_by.ToDatetime(UTC)
        return f"is pinned until the process of {whose} has stopped, at {format_utc(stop_by)} at the latest"
    if pins := [pin for pin in state.pins if not pin.HasField("stop_by")]:
        return f"is pinned by {owner_of(pins[0])}, which may still be acting on it"
    return _unheld_words(state)


def _cause(state: api.KeyState) -> str:
    """The same as `obstacle_words`, in one word."""
    causes = {
        "closed": _is_closed(state),
        "frozen": state.freezes,
        "maintenance": state.purpose == api.PURPOSE_MAINTENANCE,
        "unhealthy": state.condition.reason,
        "held": state.lease_id,
        "pinned": state.pins,
        "cleaning": state.condition.HasField("cleaning_since"),
        "checking": state.condition.is_claimed,
    }
    return next((cause for cause, applies in causes.items() if applies), "earmarked")


def _unheld_words(state: api.KeyState) -> str:
    then = ", and is earmarked for a request in the queue" if state.earmarked else ""
    if state.condition.former_lab_host:
        return f"is waiting for its former agent {state.condition.former_lab_host} to finish cleaning it{then}"
    if state.condition.HasField("cleaning_since") and not state.condition.lab_host:
        return "is set aside until the devices of its last lease have been read"
    if state.condition.HasField("cleaning_since"):
        return f"is waiting for the agent {state.condition.lab_host} to finish cleaning it{then}"
    if state.condition.is_claimed:
        return f"is being checked by the agent {state.condition.lab_host}{then}"
    return "is earmarked for a request that is ahead in the queue"


def unhealthy_words(unhealthy: Row | None) -> str:
    """Names the first few of several unhealthy alternatives. Empty for only one, which `obstacle_words` covers."""
    if not unhealthy or unhealthy["count"] <= 1:
        return ""
    reasons_by_label = {each["label"]: each["reason"] for each in unhealthy["first"]}
    listed = "; ".join(f"{label} ({reason})" for label, reason in reasons_by_label.items())
    more = unhealthy["count"] - len(reasons_by_label)
    return f"{unhealthy['count']:,} matches are unhealthy: {listed}" + (f"; and {more:,} more" if more else "")


def _is_closed(state: api.KeyState) -> bool:
    return any(freeze.freeze_id == LAB for freeze in state.freezes)


def _address_cannot_move(state: api.KeyState, new_key: str) -> errors.BedkeeperError:
    is_marked = state.freezes or state.lease_id or state.pins or state.HasField("condition")
    words = obstacle_words(state) if is_marked else "is owed to a lease that has yielded"
    return errors.LeaseUnavailable(
        f"{state.key} {words}. This manifest moves a bed that has {new_key.rpartition('/')[2]} to another network, "
        "where two beds could then have it, so nothing was published. Publish when that key is free.",
        key=state.key,
        holder=state.holder,
    )


def _may_be_renamed(state: api.KeyState, new_key: str) -> errors.BedkeeperError:
    is_marked = state.freezes or state.lease_id or state.pins or state.condition.is_claimed
    words = obstacle_words(state) if is_marked else "is owed to a lease that has yielded"
    when = f"{state.key} has been released or thawed, or while you hold it for maintenance and nothing has it pinned"
    if state.condition.is_claimed:
        when = "its reset has finished"
    also = f", and {words}" if state.freezes or state.lease_id else ""
    if session := next((pin for pin in state.pins if pin.service == AGENT), None):
        words = f"has a session open through {owner_of(session)}{also}"
        when = "its sessions have been closed; `bedkeeper sessions` lists them"
    elif state.pins and also:
        words = f"is pinned by {owner_of(state.pins[0])}{also}"
    return errors.LeaseUnavailable(
        f"{state.key} {words}. In this manifest {new_key} may be the same hardware, which could then be booked twice, "
        f"so nothing was published. Publish when {when}.",
        key=state.key,
        holder=state.holder,
    )


def _unavailable(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    if "withdrawn" in refusal:
        withdrawn = "The request was taken out of the queue by another call of yours."
        return errors.LeaseUnavailable("What you asked for did not come free." if "waited" in refusal else withdrawn)
    state = viewer.key_state(refusal["state"])
    if "renamed_to" in refusal:
        explain = _address_cannot_move if state.key.startswith(ADDRESS) else _may_be_renamed
        return explain(state, refusal["renamed_to"])
    what = f"{refusal['label']} ({state.key})" if refusal["label"] else state.key
    metadata = {"key": state.key, "label": refusal["label"], "holder": state.holder, "cause": _cause(state)}
    message, outlook = f"{what} {obstacle_words(state)}.", "No free time can be promised."
    if state.holder == viewer.caller.name:
        metadata["lease_id"] = state.lease_id
    if _is_closed(state):
        outlook = "An admin checks that, and then runs `bedkeeper lab reopen`."
    elif state.freezes:
        outlook += " Ask for a thaw; an admin may also take it for maintenance with an override."
    elif state.purpose == api.PURPOSE_MAINTENANCE:
        outlook = "Try again when that is done, or take another."
    elif refusal["grade"] in ("cleaning", "unhealthy"):
        metadata["condition"], outlook = refusal["grade"], _outlook_while_unfit(state, refusal["label"])
        message = f"{several}." if (several := unhealthy_words(refusal["unhealthy"])) else message
    elif refusal["free_at"]:
        outlook, promise = _outlook_while_booked(refusal)
        metadata |= promise
        if "lease_id" in metadata:
            message, outlook = (
                f"You already hold {what}, until {_until(refusal)[0]}.",
                f"To keep it longer, extend lease {state.lease_id}.",
            )
    error = errors.error_for(refusal["refused"], f"{message} {outlook}")
    error.metadata = metadata
    return error


def _outlook_while_booked(refusal: Row) -> tuple[str, dict[str, str]]:
    if refusal.get("then_reserved"):
        return outlook_before_reservation(refusal)
    until, promise = _until(refusal)
    return f"The earliest free time is {until}.", promise


def _outlook_while_unfit(state: api.KeyState, label: str) -> str:
    if state.condition.needs_maintainer:
        return f"Someone who may do maintenance returns {label} to use with `bedkeeper bed check {shlex.quote(label)}`."
    return "A bed returns to use when it passes a check." if state.condition.reason else "Wait for it, or take another."


def _not_found(refusal: Row, _: Viewer) -> errors.BedkeeperError:
    if "colleague" in refusal:
        return errors.NotFound(
            f"The lease is not shared with {refusal['colleague'][:80]!r}. `bedkeeper lease show` lists its colleagues."
        )
    if "user" not in refusal:
        return no_such_lease()
    return errors.NotFound(
        f"There is no user {refusal['user'][:80]!r} who has a valid token and may hold beds. Check the name."
    )


def _not_yours(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    if "rule" in refusal:
        return kept_for_others(refusal, viewer)
    if "is_shared" in refusal:
        return errors.NotAvailableToYou("This lease is only shared with you. Ask its holder to do that.")
    return not_available()


def _frozen(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    state = viewer.key_state(refusal["state"])
    until = "an admin has run `bedkeeper lab reopen`" if _is_closed(state) else "it is thawed"
    return errors.KeyFrozen(
        f"{state.key} {obstacle_words(state)}. Do not touch it until {until}.", key=state.key, cause=_cause(state)
    )


def _pin_conflict(refusal: Row, _: Viewer) -> errors.BedkeeperError:
    if "key" in refusal:
        return errors.PinConflict(
            f"This service has another pin on {refusal['key']}. Unpin that first.", key=refusal["key"]
        )
    return errors.PinConflict("This pin id has been used, so nothing was pinned. Use a new id.")


def _exhausted(refusal: Row, _: Viewer) -> errors.BedkeeperError:
    message = f"{refusal['pool']} has too few free addresses, and nothing was booked. Ask for fewer"
    if refusal["grade"] == "cleaning":
        advice = "or wait: some are set aside until the devices of an ended lease have been read"
        return errors.AddressesExhausted(f"{message}, {advice}.", subnet=refusal["pool"], condition="cleaning")
    if not refusal["free_at"] or refusal.get("then_reserved"):
        return errors.AddressesExhausted(f"{message}, or in another subnet.", subnet=refusal["pool"])
    until, metadata = _until(refusal)
    return errors.AddressesExhausted(f"{message}, or again after {until}.", (), subnet=refusal["pool"], **metadata)


def _over_cap(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    cap = timedelta(seconds=refusal["cap"])
    if refusal["cap_name"] == "per_grant":
        advice = f"One grant or extension lasts at most {format_duration(cap)}. Ask for less, and extend it later."
    elif refusal["cap_name"] == "grace":
        advice = f"Here a heartbeat lease must yield to maintenance within {format_duration(cap)}. It may not opt out."
    else:
        lease = viewer.lease(refusal["lease"])
        left = max(cap - (lease.expires_at.ToDatetime() - lease.granted_at.ToDatetime()), timedelta())
        advice = f"A booking lasts at most {format_duration(cap)} in all, so this one can gain {format_duration(left)}."
    return errors.LeaseTermExceeded(advice, cap=f"{cap.total_seconds():.0f}s")


def _over_limit(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    who = "You have" if refusal["user"] == viewer.caller.name else f"{refusal['user']} has"
    what, setting = refusal["what"], f"BEDKEEPER_USER_{refusal['what'].upper()}"
    if what == "shares":
        return errors.LimitExceeded(
            f"A lease is shared with at most {refusal['most']} colleagues. Unshare it with one."
        )
    if what == "lock_history_bytes":
        return errors.LimitExceeded(
            f"{who} used up today's share of the history of locks, which is {refusal['most']:,} bytes. "
            f"Try again after midnight UTC, or ask an admin to raise {setting}."
        )
    return errors.LimitExceeded(
        f"{who} too many {what} for this: one user may have {refusal['most']:,} at a time. "
        f"Give some up, or ask an admin to raise {setting}."
    )


def _how_it_ended(lease: api.Lease) -> str:
    ending = lease.ending
    by = f" by {ending.actor}" if ending.actor and ending.actor != lease.holder else ""
    why = f" ({ending.reason})" if ending.reason else ""
    return f"Lease {lease.lease_id} {_ENDINGS[ending.cause]}{by} at {format_utc(ending.ended_at.ToDatetime(UTC))}{why}"


def _expired(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    lease = viewer.lease(refusal["lease"])
    message = f"{_how_it_ended(lease)}, and cannot be revived. Book again, with a new request id if you gave one."
    return errors.LeaseExpired(message, lease_id=lease.lease_id)


def _stale(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    lease = viewer.lease(refusal["lease"])
    if lease.state == api.LEASE_STATE_SUSPENDED:
        message = f"Lease {lease.lease_id} has yielded to maintenance. Do not touch its devices until it has resumed."
        return errors.FencingStale(message, lease_id=lease.lease_id)
    if lease.HasField("ending"):
        cause = f"{_how_it_ended(lease)}. Stop using its devices"
    else:
        cause = f"You do not hold these keys by lease {lease.lease_id}. Stop using them"
    return errors.FencingStale(f"{cause}: they may be someone else's.", lease_id=lease.lease_id)


def _conflict(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    lease = viewer.lease(refusal["lease"])
    why = _CONFLICTS[refusal["why"]].format_map(refusal)
    return errors.LeaseStateConflict(f"Lease {lease.lease_id} {why}.", lease_id=lease.lease_id)


_EXPLAIN: dict[int, Callable[[Row, Viewer], errors.BedkeeperError]] = {
    reasons.REASON_NOT_FOUND: _not_found,
    reasons.REASON_NOT_AVAILABLE_TO_YOU: _not_yours,
    reasons.REASON_QUOTA_EXCEEDED: over_quota,
    reasons.REASON_REQUEST_ID_REUSED: lambda *_: reused(),
    reasons.REASON_ALTERNATIVES_UNKNOWN: lambda *_: errors.AlternativesUnknown(
        "No list has this digest. Put it again."
    ),
    reasons.REASON_LEASE_UNAVAILABLE: _unavailable,
    reasons.REASON_UNDER_MAINTENANCE: _unavailable,
    reasons.REASON_LIMIT_EXCEEDED: _over_limit,
    reasons.REASON_KEY_FROZEN: _frozen,
    reasons.REASON_PIN_CONFLICT: _pin_conflict,
    reasons.REASON_ADDRESSES_EXHAUSTED: _exhausted,
    reasons.REASON_LEASE_TERM_EXCEEDED: _over_cap,
    reasons.REASON_LEASE_EXPIRED: _expired,
    reasons.REASON_FENCING_STALE: _stale,
    reasons.REASON_LEASE_STATE_CONFLICT: _conflict,
}
