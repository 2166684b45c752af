"""What a lease's users must know, and what one user may do with it. `states` are those of its keys."""

from collections.abc import Iterator, Sequence
from datetime import UTC, tzinfo

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE, ROLE_ADMIN, User
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.pins import AGENT, BROKER, DISPATCH
from bedkeeper.contract.shares import is_for
from bedkeeper_web.sentences import clock


def is_frozen_out(lease: api.Lease, states: Sequence[api.KeyState]) -> bool:
    """Whether a freeze on its keys, or the lab's closing, fails its fence checks."""
    return any(
        not lease.warning
        or (freeze.freeze_id == keys.LAB and freeze.frozen_at.ToMicroseconds() >= lease.granted_at.ToMicroseconds())
        for state in states
        for freeze in state.freezes
    )


def warnings_of(lease: api.Lease, states: Sequence[api.KeyState], me: User, zone: tzinfo) -> Iterator[str]:
    def when(time: Timestamp) -> str:
        return clock(time.ToDatetime(UTC), zone)

    stop = " Do not touch it." if is_for(lease, me.name) else ""
    if lease.state == api.LEASE_STATE_PROVISIONAL:
        yield f"It is not confirmed yet, and lapses at {when(lease.confirm_by)} unless it is.{stop}"
    elif lease.state == api.LEASE_STATE_SUSPENDED:
        yield f"It has yielded to maintenance, and is first in line to resume. Its time runs on.{stop}"
    elif is_frozen_out(lease, states):
        yield f"A freeze is on its devices, so its logins, jobs and instrument commands are refused.{stop}"
    if lease.HasField("hand_over"):
        forced = f" It is forced out at {when(lease.hand_over.yield_by)} unless it yields."
        if any(pin.service == DISPATCH for state in states for pin in state.pins):
            forced = f" It is forced out once its job has finished, and not before {when(lease.hand_over.yield_by)}."
        yield f"{lease.hand_over.maintainer or 'Someone'} is waiting to do maintenance." + (
            forced if lease.policy == api.HAND_OVER_POLICY_PREEMPT else ""
        )
    if lease.HasField("must_end_by") and lease.term == api.TERM_HEARTBEAT:
        yield f"It must end by {when(lease.must_end_by)}, for a reservation."
    if lease.warning:
        yield lease.warning


def actions_on(lease: api.Lease, states: Sequence[api.KeyState], me: User) -> set[str]:
    """The names of those that would work."""
    is_admin = me.role == ROLE_ADMIN
    if lease.state == api.LEASE_STATE_PROVISIONAL:
        return set()
    if lease.holder != me.name:
        return {"force-release"} if is_admin else set()
    is_booking = lease.term == api.TERM_BOOKING
    is_tied = any(pin.service not in (AGENT, BROKER) for state in states for pin in state.pins) or any(
        freeze.freeze_id == keys.LAB for state in states for freeze in state.freezes
    )
    works = {
        "yield": lease.HasField("hand_over"),
        "extend": is_booking
        and (lease.purpose != api.PURPOSE_MAINTENANCE or is_admin or FEATURE_MAINTENANCE in me.features),
        # An override is its holder's alone.
        "share": not lease.warning,
        "transfer": is_booking and lease.state == api.LEASE_STATE_ACTIVE and not (lease.warning or is_tied),
    }
    return {"release", "unshare", *(name for name, does in works.items() if does)}
