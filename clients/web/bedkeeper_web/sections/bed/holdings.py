"""The leases on a bed, and what one user may do with each."""

from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.contract import keys
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.lease_words import labels_of
from bedkeeper.contract.pins import AGENT, BROKER
from bedkeeper_web.sections.bed.view import BedView


@dataclass(frozen=True)
class Holding:
    lease: api.Lease
    title: str
    # What it has of this bed. Empty if that is every device.
    part: list[str]
    # With their prefix lengths.
    addresses: list[str]
    other_beds: list[str]
    # What its users must know before they touch it.
    warnings: list[str]
    # The names of the actions that would work.
    offers: set[str]


def holdings_of(view: BedView) -> list[Holding]:
    every_key = {key for device in view.devices for key in device.keys}
    return [
        Holding(
            lease,
            _title(view, lease),
            [] if every_key.issubset(lease.keys) else view.names_of(lease.keys),
            _addresses(view, lease),
            [label for label in labels_of(lease) if keys.fold(label) != keys.fold(view.name)] if lease.parts else [],
            list(_warnings(view, lease)),
            _offers(view, lease),
        )
        for lease in view.leases
    ]


def holder_of(lease: api.Lease) -> str:
    return person_words(lease.holder, lease.acted_by) or "another user"


def is_frozen_out(view: BedView, lease: api.Lease) -> bool:
    """Whether a freeze on this bed, or the lab's closing, fails its fence checks."""
    return any(
        not lease.warning
        or (freeze.freeze_id == keys.LAB and freeze.frozen_at.ToMicroseconds() >= lease.granted_at.ToMicroseconds())
        for state in view.states_of(lease.keys)
        for freeze in state.freezes
    )


def _title(view: BedView, lease: api.Lease) -> str:
    kind = "maintenance" if lease.purpose == api.PURPOSE_MAINTENANCE else "lease"
    if lease.holder == view.me.name:
        return f"Your {kind}"
    return f"{lease.holder or 'Another user'}\u2019s {kind}" + (", shared with you" if view.is_for_me(lease) else "")


def _addresses(view: BedView, lease: api.Lease) -> list[str]:
    own = next((each.keys for each in lease.parts if keys.fold(each.label) == keys.fold(view.name)), lease.keys)
    subnets = [ip_network(each.subnet) for each in view.found.facts.subnets]
    found = []
    # An address has a key in each network that its bed has been in.
    for address in dict.fromkeys(ip_address(key.rpartition("/")[2]) for key in own if key.startswith(keys.ADDRESS)):
        lengths = [subnet.prefixlen for subnet in subnets if address in subnet]
        found.append(f"{address}/{max(lengths)}" if lengths else str(address))
    return found


def _warnings(view: BedView, lease: api.Lease) -> Iterator[str]:
    stop = " Do not touch it." if view.is_for_me(lease) else ""
    if lease.state == api.LEASE_STATE_PROVISIONAL:
        yield f"It is not confirmed yet, and lapses at {view.clock(lease.confirm_by)} unless it is.{stop}"
    elif lease.state == api.LEASE_STATE_SUSPENDED:
        yield f"It has yielded to maintenance, and is first in line to resume. Its time runs on.{stop}"
    elif is_frozen_out(view, lease):
        yield f"A freeze is on its devices, so its logins, jobs and instrument commands are refused.{stop}"
    if lease.HasField("hand_over"):
        forced = f" It is forced out at {view.clock(lease.hand_over.yield_by)} unless it yields."
        yield f"{lease.hand_over.maintainer or 'Someone'} is waiting to do maintenance." + (
            forced if lease.policy == api.HAND_OVER_POLICY_PREEMPT else ""
        )
    if lease.HasField("must_end_by") and lease.term == api.TERM_HEARTBEAT:
        yield f"It must end by {view.clock(lease.must_end_by)}, for a reservation."
    if lease.warning:
        yield lease.warning


def _offers(view: BedView, lease: api.Lease) -> set[str]:
    if lease.state == api.LEASE_STATE_PROVISIONAL:
        return set()
    if lease.holder != view.me.name:
        return {"force-release"} if view.is_admin else set()
    states, is_booking = view.states_of(lease.keys), lease.term == api.TERM_BOOKING
    is_tied = any(pin.service not in (AGENT, BROKER) for state in states for pin in state.pins) or any(
        freeze.freeze_id == keys.LAB for state in states for freeze in state.freezes
    )
    works = {
        "yield": lease.HasField("hand_over"),
        "extend": is_booking and (lease.purpose != api.PURPOSE_MAINTENANCE or view.may_maintain),
        # An override is its holder's alone.
        "share": not lease.warning,
        "transfer": is_booking and lease.state == api.LEASE_STATE_ACTIVE and not (lease.warning or is_tied),
    }
    return {"release", "unshare", *(name for name, does in works.items() if does)}
