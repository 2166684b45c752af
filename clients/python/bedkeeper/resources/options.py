"""Converts the client's keyword arguments to protobuf messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TypedDict, TypeVar, Union

from google.protobuf.duration_pb2 import Duration
from typing_extensions import TypeAlias

from bedkeeper.api.inventory.v1.bed_pb2 import AddressNeed, BedFilter, BookingNeed, DeviceNeed, Need
from bedkeeper.api.leases.v1.lease_pb2 import (
    HAND_OVER_POLICY_UNSPECIFIED,
    HAND_OVER_POLICY_WAIT,
    PURPOSE_MAINTENANCE,
    PURPOSE_UNSPECIFIED,
    TERM_HEARTBEAT,
    Process,
    Tenure,
    Waiter,
)
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import ListBedsRequest
from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, Wait
from bedkeeper.contract.bed_filters import HEALTHS, STATES
from bedkeeper.contract.durations import parse_duration
from bedkeeper.contract.keys import MAX_PARTS
from bedkeeper.contract.limits import HIGHEST_PRIORITY
from bedkeeper.contract.timestamps import to_duration
from bedkeeper.errors import InvalidArgument

# "2h" or a timedelta.
DurationLike: TypeAlias = Union[str, timedelta]
# {"load-balancer": 2}, ["client", "server"] or "load-balancer".
Devices: TypeAlias = Union[Mapping[str, int], Iterable[str], str]
# Called whenever the request's position in the queue changes.
OnWait: TypeAlias = Callable[[Waiter], object]

_Value = TypeVar("_Value")

_LARGEST_COUNT = 1_000_000


class NeedOptions(TypedDict, total=False):
    need: Devices | None
    build: str | None
    labels: Mapping[str, str] | None
    # "rev!=v3", or several such conditions.
    where: str | Sequence[str] | None


class ListOptions(NeedOptions, total=False):
    # Part of the bed's name.
    name: str
    holder: str
    # Such as "free", or several such words, of which any will do.
    state: str | Sequence[str]
    health: str | Sequence[str]


class LockOptions(TypedDict, total=False):
    note: str
    station: str
    # How long to queue for. Maintenance always queues, for 60 s unless this says otherwise.
    wait: DurationLike | None
    on_wait: OnWait | None
    priority: int
    maintenance: bool
    # For admins: the reason for taking keys for maintenance although they are frozen or pinned.
    override: str
    # For admins: the reason for a booking that is longer than the terms allow.
    exceed_term: str


class BookingOptions(NeedOptions, LockOptions, total=False):
    # A count in the bed's first listener subnet, or counts by subnet.
    addresses: int | Mapping[str, int] | None
    allow_no_record: bool
    allow_upgrade: bool
    # For several beds in one lease, all or none: their names, or how many of the best matches.
    beds: int | Sequence[str] | None


def timedelta_of(length: DurationLike) -> timedelta:
    return length if isinstance(length, timedelta) else parse_duration(str(length))


def duration_of(length: DurationLike | None) -> Duration | None:
    return None if length is None else to_duration(timedelta_of(length))


def need_of(options: NeedOptions) -> Need:
    need = options.get("need") or ()
    types = [need] if isinstance(need, str) else need
    counts = types.items() if isinstance(types, Mapping) else ((name, 1) for name in types)
    return Need(
        devices=[DeviceNeed(type=name, count=_count(count, name)) for name, count in counts],
        build=options.get("build") or "",
        labels=options.get("labels"),
        where=where_of(options.get("where")),
    )


def listing_of(options: ListOptions) -> ListBedsRequest:
    require_known(options, ListOptions.__optional_keys__)
    wanted = BedFilter(
        name=options.get("name", ""),
        holder=options.get("holder", ""),
        states=_values_of(options.get("state"), STATES, "state"),
        healths=_values_of(options.get("health"), HEALTHS, "health"),
    )
    need = need_of(options)
    return ListBedsRequest(filter=wanted, need=need if need.ByteSize() else None)


def _values_of(typed: str | Sequence[str] | None, known: Mapping[str, _Value], what: str) -> list[_Value]:
    values = []
    for word in ([typed] if isinstance(typed, str) else typed) if typed else ():
        if (value := known.get(word.strip().lower().replace("-", "_").replace(" ", "_"))) is None:
            choices = ", ".join(known).replace("_", "-")
            raise InvalidArgument(f"A bed has no {what} {word!r}. Choose among {choices}.")
        values.append(value)
    return values


def where_of(where: str | Sequence[str] | None) -> list[str]:
    texts = [where] if isinstance(where, str) else list(where or ())
    # A mapping would give only its keys, and so take any bed that has those labels.
    if isinstance(where, Mapping) or not all(isinstance(each, str) for each in texts):
        raise InvalidArgument(f"`where` is {where!r}. Give a condition as text, such as 'rev=v2', or a list of them.")
    return texts


def acquire_of(bed: str | None, options: BookingOptions) -> Acquire:
    require_known(options, BookingOptions.__optional_keys__)
    addresses = options.get("addresses") or {}
    by_subnet = addresses if isinstance(addresses, Mapping) else {"": addresses}
    names, bed_count = beds_wanted(bed, options.get("beds"))
    if not all(name.strip() for name in names):
        # As from an unset shell variable. Taken for "any bed", it would book one that the caller did not mean.
        raise InvalidArgument("The bed's name is empty. Name a bed, or leave it out to take the best match.")
    booking = BookingNeed(
        bed=names[0] if names else "",
        other_beds=names[1:],
        bed_count=bed_count,
        need=need_of(options),
        addresses=[AddressNeed(subnet=subnet, count=_count(count, "addresses")) for subnet, count in by_subnet.items()],
        allow_no_record=options.get("allow_no_record", False),
        allow_upgrade=options.get("allow_upgrade", False),
    )
    wait = wait_of(options)
    return Acquire(
        booking=booking,
        note=options.get("note", ""),
        station=options.get("station", ""),
        tenure=tenure_of(options),
        wait=Wait(timeout=to_duration(wait)) if wait else None,
    )


def beds_wanted(bed: str | None, beds: int | Sequence[str] | None) -> tuple[list[str], int]:
    """The names, and the count or zero."""
    if beds is None:
        return [] if bed is None else [bed], 0
    if bed is not None:
        raise InvalidArgument("Name the beds or say how many to take, but not both.")
    if isinstance(beds, int):
        return [], _count(beds, "beds", MAX_PARTS)
    if isinstance(beds, str) or not beds:
        raise InvalidArgument(f"`beds` is {beds!r}. Give a list of names, or a count.")
    return list(beds), 0


def wait_of(options: LockOptions) -> timedelta | None:
    return None if (wait := options.get("wait")) is None else timedelta_of(wait)


def tenure_of(options: LockOptions) -> Tenure | None:
    priority = options.get("priority", 0)
    if not 0 <= priority <= HIGHEST_PRIORITY:
        raise InvalidArgument(f"The priority is {priority}. Give one from 0 to {HIGHEST_PRIORITY:,}.")
    purpose = PURPOSE_MAINTENANCE if options.get("maintenance") else PURPOSE_UNSPECIFIED
    tenure = Tenure(
        purpose=purpose,
        priority=priority,
        override_reason=options.get("override", ""),
        exceed_term_reason=options.get("exceed_term", ""),
    )
    return tenure if tenure.ByteSize() else None


def heartbeat_tenure(ttl: DurationLike | None, process: Process | None, *, preempt: bool) -> Tenure:
    policy = HAND_OVER_POLICY_UNSPECIFIED if preempt else HAND_OVER_POLICY_WAIT
    return Tenure(term=TERM_HEARTBEAT, ttl=duration_of(ttl), process=process, policy=policy)


def require_known(options: Mapping[str, object], known: frozenset[str]) -> None:
    """A mistyped `biuld=` must not book a bed with any build."""
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"Unknown argument {unknown[0]!r}. The known ones include {', '.join(sorted(known))}.")


def _count(count: int, of: str, most: int = _LARGEST_COUNT) -> int:
    # The hub refuses a count that is only over `most`, as a limit.
    if not isinstance(count, int) or not 1 <= count <= _LARGEST_COUNT:
        raise InvalidArgument(f"The count of {of} is {count!r}. Give a whole number from 1 to {most:,}.")
    return count
