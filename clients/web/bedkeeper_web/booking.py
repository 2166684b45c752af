"""Booking a bed, queueing for one, and leaving the queue. The hub keeps each wait, so it outlasts a restart."""

from datetime import UTC
from typing import Unpack

from bedkeeper import BookingOptions
from bedkeeper.api.errors.v1.errors_pb2 import Reason
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_GRANTED, WAIT_STATE_WAITING, DetachedWait
from bedkeeper.contract.lease_words import ending_words, labels_in_words
from bedkeeper.contract.typed_values import whole_number
from bedkeeper.errors import error_for
from bedkeeper_web.forms import Action, Field, OutOfDate
from bedkeeper_web.needs import need_in
from bedkeeper_web.rendering import link
from bedkeeper_web.sentences import clock
from bedkeeper_web.user_request import UserRequest


def queue_once(user_request: UserRequest, bed: str | None, **options: Unpack[BookingOptions]) -> DetachedWait:
    """For the form's `duration`. Refused if the user has the same bed or need already, or waits for it."""
    wait = user_request.lab.waits.book(
        bed, duration=user_request["duration"] or None, request_id=user_request["request_id"], only_once=True, **options
    )
    if wait.message:  # The form was sent again after its wait had ended.
        raise error_for(Reason.Name(wait.reason), wait.message)
    return wait


def book(user_request: UserRequest) -> str | None:
    addresses, bed = user_request["addresses"], user_request["bed"] or None
    options: BookingOptions = {
        "note": user_request["note"],
        "addresses": whole_number(addresses, "the addresses") if addresses.strip("0") else None,
        "allow_upgrade": bool(user_request["allow_upgrade"]),
        "allow_no_record": bool(user_request["allow_no_record"]),
    }
    options.update(need_in(user_request))  # type: ignore[typeddict-item]
    if user_request["wait"]:
        options["wait"] = user_request["wait"]
        bed = queue_once(user_request, bed, **options).bed
    else:
        duration, request_id = user_request["duration"] or None, user_request["request_id"]
        bed = user_request.lab.book(bed, duration=duration, request_id=request_id, **options).bed
    # While it waits, the form's own page shows the wait.
    return link("/bed", name=bed) if bed else None


def withdraw(user_request: UserRequest) -> None:
    """It never ends a booking, and dismisses a failure only if the user has seen that."""
    waits = user_request.lab.waits
    wait = waits.get(user_request["wait_id"])
    if wait.state == WAIT_STATE_WAITING or user_request["has_failed"]:
        wait = waits.cancel(wait)
    if wait.state == WAIT_STATE_GRANTED:
        raise OutOfDate(_became_of(wait, user_request))
    if wait.cancelled_by != user_request.me.name and not user_request["has_failed"]:
        raise OutOfDate(f"This wait had already ended, with no bed. {wait.message}")


def _became_of(wait: DetachedWait, user_request: UserRequest) -> str:
    lease, zone = user_request.lab.leases.get(wait.lease_id), user_request.zone
    granted = f"This wait was granted {labels_in_words(lease)} at {clock(lease.granted_at.ToDatetime(UTC), zone)}"
    if lease.HasField("ending"):
        return f"{granted}, and that booking has ended since: {ending_words(lease)}."
    if lease.holder != user_request.me.name:
        return f"{granted}, and {lease.holder or 'another user'} has that booking now."
    until = clock(lease.expires_at.ToDatetime(UTC), zone)
    return f"{granted}, so the booking is yours until {until}. To give it back, release it on the bed's page."


BOOK = Action(
    "book",
    "Book",
    book,
    (
        Field("duration", "For", "2h", size=5, flag="--for"),
        Field("addresses", "Addresses", "0", size=4, flag="--addresses"),
        Field("wait", "Wait up to", "no wait", size=7, flag="--wait"),
        Field("note", "Note", size=20),
        Field("allow_upgrade", "Take another build", kind="checkbox", flag="--allow-upgrade", only_with="build"),
        Field(
            "allow_no_record", "Take an unrecorded build", kind="checkbox", flag="--allow-no-record", only_with="build"
        ),
    ),
    tone="main",
)
WITHDRAW = Action("withdraw", "Withdraw", withdraw)
