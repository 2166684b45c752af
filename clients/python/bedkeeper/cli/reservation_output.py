"""How the commands print reservations. Each time has its zone."""

from collections.abc import Iterable
from datetime import timezone, tzinfo
from typing import Any, Optional

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.cli.output import details, print_json, say, table, when
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.keys import fold
from bedkeeper.contract.lease_words import labels_in_words, labels_of
from bedkeeper.contract.reservation_words import reservation_status
from bedkeeper.contract.times import format_time


def as_json(reservation: Reservation) -> dict[str, Any]:
    return {**json_form(reservation), "bed": reservation.label, "beds": labels_of(reservation)}


def print_one(reservation: Reservation, *, in_json: bool, zone: Optional[tzinfo] = None) -> None:
    """In `zone`, and in this machine's too if that differs."""
    if in_json:
        print_json(as_json(reservation))
        return
    say(f"{labels_in_words(reservation)}: {_status(reservation)}.")
    details(
        ("from", _time(reservation.starts_at, zone)),
        ("until", _time(reservation.ends_at, zone)),
        ("holder", person_words(reservation.holder, reservation.acted_by)),
        ("note", reservation.note),
        ("reservation", reservation.reservation_id),
        ("lease", reservation.lease_id),
        ("run", reservation.run_id),
    )


def print_table(reservations: Iterable[Reservation], *, if_empty: str = "") -> None:
    rows = [
        (
            each.reservation_id,
            labels_in_words(each),
            _time(each.starts_at),
            _time(each.ends_at),
            person_words(each.holder, each.acted_by),
            _status(each),
            each.note,
        )
        for each in reservations
    ]
    table(("id", "bed", "from", "until", "holder", "state", "note"), rows, if_empty=if_empty)


def reserved_words(bed: str, starts: dict[str, Timestamp]) -> str:
    return f", reserved from {when(starts[fold(bed)])}" if fold(bed) in starts else ""


def _status(reservation: Reservation) -> str:
    return reservation_status(reservation) + ", for maintenance" * (reservation.purpose == PURPOSE_MAINTENANCE)


def _time(time: Timestamp, zone: Optional[tzinfo] = None) -> str:
    moment = time.ToDatetime(timezone.utc)
    if zone is None or moment.astimezone(zone).utcoffset() == moment.astimezone().utcoffset():
        return format_time(moment)
    return f"{format_time(moment, zone)}, which is {format_time(moment)} here"
