"""Checks for the kinds of argument that many RPCs take."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.errors import InvalidArgument, LimitExceeded

MAX_NOTE = 1000
_LONGEST_DURATION = timedelta(days=36500)


def checked_text(text: str, name: str, limit: int) -> str:
    if len(text) > limit:
        raise LimitExceeded(f"The {name} has {len(text):,} characters, and the limit is {limit:,}. Shorten it.")
    if "\0" in text:
        raise InvalidArgument(f"The {name} holds a NUL character. Remove it.")
    return text


def checked_duration(duration: Duration, name: str) -> timedelta:
    """A duration that is positive and small enough to add to a date."""
    if duration.seconds > _LONGEST_DURATION.total_seconds():
        raise LimitExceeded(f"The {name} is over 100 years. Give a shorter one.")
    if duration.seconds < 0 or duration.nanos < 0 or not duration.ToTimedelta():
        raise InvalidArgument(f"The {name} must be longer than zero.")
    return duration.ToTimedelta()


def checked_time(time: Timestamp) -> datetime:
    try:
        return time.ToDatetime(UTC)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument("A time is outside the years 1 to 9999.") from error


def checked_id(text: str, name: str) -> UUID:
    try:
        return UUID(text.strip())
    except ValueError as error:
        raise InvalidArgument(f"{text[:80]!r} is not a {name}, which is a UUID. Copy it whole.") from error


def required_reason(reason: str) -> str:
    if not reason.strip():
        raise InvalidArgument("Give a reason. It is recorded, and shown to whoever this affects.")
    return checked_text(reason.strip(), "reason", MAX_NOTE)
