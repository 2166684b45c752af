"""What a holder or an admin does to a lease."""

from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_ACTIVE, LEASE_STATE_SUSPENDED, TERM_HEARTBEAT, Lease
from bedkeeper.contract.lease_words import labels_in_words
from bedkeeper.contract.shares import colleagues_of
from bedkeeper_web.forms import REASON, Action, Field, OutOfDate
from bedkeeper_web.sections.bed.stakes import interrupting, jobs_under, live_lease, own_lease, work_under
from bedkeeper_web.user_request import UserRequest


def extend(user_request: UserRequest) -> None:
    duration = user_request["duration"] or None
    user_request.lab.extend(own_lease(user_request), duration, request_id=user_request["request_id"])


def transfer(user_request: UserRequest) -> None:
    user_request.lab.leases.transfer(user_request["lease"], user_request["to"], request_id=user_request["request_id"])


def handed_over(user_request: UserRequest) -> str:
    lease = own_lease(user_request)
    work = work_under(user_request, lease)
    return f"This hands over {labels_in_words(lease)}.{interrupting(work)}" if work or lease.parts else ""


def release(user_request: UserRequest) -> None:
    user_request.lab.release(user_request["lease"], request_id=user_request["request_id"])


def released(user_request: UserRequest) -> str:
    lease = own_lease(user_request)
    work = work_under(user_request, lease)
    return f"This ends your lease on {labels_in_words(lease)}.{interrupting(work)}" if work or lease.parts else ""


def force_release(user_request: UserRequest) -> None:
    user_request.lab.leases.force_release(user_request["lease"], user_request["reason"])


def forced_out(user_request: UserRequest) -> str:
    lease, seen = live_lease(user_request), user_request["holder"]
    moved = f"{seen} no longer holds it: it has been transferred. " if seen not in ("", lease.holder) else ""
    work = interrupting(work_under(user_request, lease))
    return f"{moved}This ends the lease of {lease.holder} on {labels_in_words(lease)}.{work}"


def give_way(user_request: UserRequest) -> None:
    lease = user_request.lab.leases.give_way(_asked_lease(user_request))
    if lease.state == LEASE_STATE_ACTIVE:
        raise _nobody_asks(lease)


def yielded(user_request: UserRequest) -> str:
    lease = _asked_lease(user_request)
    work, beds = work_under(user_request, lease), labels_in_words(lease)
    if lease.term == TERM_HEARTBEAT:
        return f"This ends your lease on {beds}, since its program cannot be paused from here.{interrupting(work)}"
    return f"This gives up {beds} until the maintenance is over.{interrupting(work)}" if work or lease.parts else ""


def share(user_request: UserRequest) -> None:
    user_request.lab.leases.share(own_lease(user_request), user_request["user"], request_id=user_request["request_id"])


def unshare(user_request: UserRequest) -> None:
    user_request.lab.leases.unshare(user_request["lease"], user_request["user"], request_id=user_request["request_id"])


def unshared(user_request: UserRequest) -> str:
    lease, user = own_lease(user_request), user_request["user"]
    if user not in colleagues_of(lease):
        raise OutOfDate(f"Your lease on {labels_in_words(lease)} is no longer shared with {user}.")
    jobs = interrupting(list(jobs_under(user_request, lease, owner=user)))
    return f"This takes {labels_in_words(lease)} from {user}, and cuts any session of theirs.{jobs}"


def _asked_lease(user_request: UserRequest) -> Lease:
    lease = own_lease(user_request)
    if lease.state == LEASE_STATE_SUSPENDED:
        raise OutOfDate(f"You have yielded {labels_in_words(lease)} already.")
    if not lease.HasField("hand_over"):
        raise _nobody_asks(lease)
    return lease


def _nobody_asks(lease: Lease) -> OutOfDate:
    return OutOfDate(f"Nobody is asking for {labels_in_words(lease)} any more, so you have not yielded it.")


ACTIONS = (
    Action("yield", "Yield", give_way, consequence=yielded, tone="main"),
    Action("extend", "Extend", extend, [Field("duration", "Extend by", "2h", flag="--for")]),
    Action("share", "Share", share, [Field("user", "Share with", "user", required=True)]),
    Action("unshare", "Unshare", unshare, consequence=unshared),
    Action("transfer", "Transfer", transfer, [Field("to", "Transfer to", "user", required=True)], handed_over),
    Action("release", "Release", release, consequence=released, tone="main"),
    Action("force-release", "Force release", force_release, [REASON], forced_out, "danger"),
)
