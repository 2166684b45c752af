"""Puts the refusals that concern reservations into words."""

from datetime import UTC, datetime, timedelta

from bedkeeper import errors
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.times import format_utc
from bedkeeper_leases.views import Row, Viewer

_MINUTE, _SECOND = timedelta(minutes=1), timedelta(seconds=1)
_STATES = {
    "RESERVATION_STATE_PENDING": "is not due, or is being started",
    "RESERVATION_STATE_STARTED": "has started, and is now the booking {lease_id}. Release that to end it",
    "RESERVATION_STATE_CANCELLED": "was cancelled",
    "RESERVATION_STATE_MISSED": "has passed",
}


def no_such_reservation() -> errors.NotFound:
    return errors.NotFound("There is no reservation with this id. List the reservations to find it.")


def reservation_error(refusal: Row, viewer: Viewer) -> errors.BedkeeperError | None:
    """None if the refusal is about something else. The facts that it has tell which it is."""
    if "reserved_key" in refusal:
        return _too_long(refusal, viewer)
    if "reservation" in refusal:
        return _wrong_state(refusal["reservation"]) if refusal["reservation"] else no_such_reservation()
    if "earliest_start" in refusal:
        return _slot_taken(refusal)
    if "must_end_by" in refusal:
        message = f"Lease {refusal['lease_id']} must end by {_clock(refusal['must_end_by'])} for a reservation."
        return errors.LeaseExpired(f"{message} Stop using its devices.", lease_id=refusal["lease_id"], cause="reserved")
    if "starts_at" in refusal:
        return errors.InvalidArgument(
            f"{_clock(refusal['starts_at'])} has passed: it is {_clock(refusal['now'])} in the lab. Give a later start."
        )
    if "horizon" in refusal:
        return errors.LimitExceeded(
            f"A reservation starts at most {format_duration(timedelta(seconds=refusal['horizon']))} ahead. "
            "Give an earlier start, or ask an admin to raise BEDKEEPER_RESERVATION_HORIZON."
        )
    return None


def _utc(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def _clock(text: str) -> str:
    return format_utc(_utc(text))


def _what(label: str, key: str) -> str:
    return f"{label} ({key})" if label else key


def _wrong_state(row: Row) -> errors.BedkeeperError:
    message = f"Reservation {row['reservation_id']} {_STATES[row['state']].format_map(row)}."
    return errors.LeaseStateConflict(message, lease_id=row["lease_id"] or "")


def _span_of(row: Row) -> dict[str, str]:
    return {"reserved_from": _utc(row["starts_at"]).isoformat(), "reserved_until": _utc(row["ends_at"]).isoformat()}


def _gap_in(facts: Row) -> timedelta:
    """Rounded down, so that it still fits when it is asked for."""
    gap = timedelta(seconds=max(facts.get("could_have") or 0, 0))
    return gap - gap % (_MINUTE if gap > _MINUTE else _SECOND)


def outlook_before_reservation(refusal: Row) -> tuple[str, dict[str, str]]:
    """For keys that come free at a known time, but not for as long as was asked. With its metadata."""
    row, gap = refusal["then_reserved"]["reservation"], _gap_in(refusal["then_reserved"])
    return (
        f"It is booked until {_clock(refusal['free_at'])}, which leaves {format_duration(gap) if gap else 'no time'} "
        f"before a reservation from {_clock(row['starts_at'])} to {_clock(row['ends_at'])}."
    ), _span_of(row)


def _too_long(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    row, key, label = refusal["reservation"], refusal["reserved_key"], refusal["label"]
    holder = viewer.name(row["holder"])
    metadata = {"key": key, "label": label, "holder": holder, "cause": "reserved"}
    metadata |= _span_of(row)
    if gap := _gap_in(refusal):
        metadata["could_have"] = f"{gap.total_seconds():.0f}s"
        outlook = (
            f"{'The booking could gain' if 'is_extension' in refusal else 'You could have'} {format_duration(gap)}."
        )
    else:
        outlook = "The booking cannot be extended." if "is_extension" in refusal else "Wait for it, or take another."
    error = errors.LeaseUnavailable(
        f"{_what(label, key)} is reserved by {holder or 'another user'} from {_clock(row['starts_at'])} "
        f"to {_clock(row['ends_at'])}. {outlook}"
    )
    error.metadata = metadata
    return error


def _slot_taken(refusal: Row) -> errors.BedkeeperError:
    if refusal["pool"]:
        message, metadata = f"{refusal['pool']} has too few free addresses then.", {"subnet": refusal["pool"]}
    else:
        what = _what(refusal["label"], refusal["key"])
        message = f"{what} is booked or reserved in that span, and is not ready until {_clock(refusal['free_at'])}."
        metadata = {"key": refusal["key"], "label": refusal["label"], "cause": "reserved"}
    # A reservation that is planned again keeps its start, so no other is looked for.
    outlook = "No later start was found that would do." if refusal["earliest_label"] is not None else ""
    if earliest := refusal["earliest_start"]:
        metadata["earliest_start"] = _utc(earliest).isoformat()
        where = f", on {refusal['earliest_label']}" if refusal["earliest_label"] != refusal["label"] else ""
        outlook = f"The earliest start that would do is {_clock(earliest)}{where}."
    error = errors.error_for(refusal["refused"], f"{message} {outlook}".strip())
    error.metadata = metadata
    return error
