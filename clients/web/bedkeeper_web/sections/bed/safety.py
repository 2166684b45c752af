"""Tells a technician whether to put hands on a bed. It is safe only when the records prove it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_EXCLUSIVE
from bedkeeper.api.leases.v1 import lease_pb2 as api
from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_WAITING
from bedkeeper.contract import keys
from bedkeeper.contract.lease_words import is_on, labels_in_words
from bedkeeper.contract.pins import AGENT, DISPATCH
from bedkeeper.contract.shares import colleagues_of
from bedkeeper_web.sections.bed.holdings import holder_of
from bedkeeper_web.sections.bed.marks import Mark, agent_work_on, freezes_on, pins_on, unknown_jobs
from bedkeeper_web.sections.bed.view import BedView, parts_of

_GO_BY_THE_PAGE = "Go by this page, and not by the clock."


@dataclass(frozen=True)
class Safety:
    is_safe: bool
    headline: str
    # Until when it is so.
    outlook: str
    # Why it is not safe, or what to beware of although it is. They may quote a user.
    reasons: list[str] = field(default_factory=list)


def safety_of(view: BedView, fence: Callable[[api.Lease], str]) -> Safety | None:
    """None unless the user has maintenance here or has asked for it. `fence` says why a lease fails its fence check."""
    if leases := maintenance_leases(view):
        return _with_leases(view, leases, fence)
    if waiter := maintenance_request(view):
        return _while_waiting(view, waiter)
    for each in view.reservations:
        if each.holder == view.me.name and each.purpose == api.PURPOSE_MAINTENANCE and is_on(each, view.name):
            outlook = f"Your reservation from {view.clock(each.starts_at)} has not started. {_GO_BY_THE_PAGE}"
            return Safety(
                False, "Do not touch yet", outlook, [view.sentence(each.late_reason)] if each.late_reason else []
            )
    if any(wait.acquire.tenure.purpose == api.PURPOSE_MAINTENANCE for wait in view.waits):
        return Safety(False, "Do not touch", "Your request for maintenance has ended without the bed.")
    # Only an admin freezes by hand, so anyone else's freeze was left by their maintenance.
    if not view.is_admin and any(each.actor == view.me.name for state in view.states for each in state.freezes):
        return Safety(False, "Do not touch", "Your maintenance ended unreleased, and the bed is no longer yours.")
    return None


def maintenance_leases(view: BedView) -> list[api.Lease]:
    return [each for each in view.leases if each.purpose == api.PURPOSE_MAINTENANCE and view.is_for_me(each)]


def maintenance_request(view: BedView) -> api.Waiter | None:
    """The user's place in the queue, whether the board or a command has asked for it."""
    for waiter in view.found.waiters:
        is_here = keys.fold(waiter.label) == keys.fold(view.name)
        if is_here and waiter.user == view.me.name and waiter.purpose == api.PURPOSE_MAINTENANCE:
            return waiter
    waits = (each for each in view.waits if each.acquire.tenure.purpose == api.PURPOSE_MAINTENANCE)
    return next((each.waiter for each in waits if each.state == WAIT_STATE_WAITING), None)


def keys_for_maintenance(view: BedView) -> set[str]:
    """Those that maintenance of the whole bed takes."""
    return {key for each in view.devices if not each.shared or each.access == ACCESS_EXCLUSIVE for key in each.keys}


def _with_leases(view: BedView, leases: Sequence[api.Lease], fence: Callable[[api.Lease], str]) -> Safety:
    held = {key for lease in leases for key in lease.keys}
    states = view.states_of(held)
    marks = [*pins_on(view, states, with_live=True), *agent_work_on(view, states)]
    for lease in leases:
        if lease.state != api.LEASE_STATE_ACTIVE:
            marks.append(Mark("", "The bed is being granted to you, and that is not confirmed yet."))
        # An override is for a frozen bed. But the records of a closed lab may lack someone who is at work.
        marks += [each for each in freezes_on(view, view.states_of(lease.keys)) if _stops(each, lease)]
    marks += [Mark("", f"The outcome of job {job.job_id[:8]} is unknown.") for job in unknown_jobs(view)]
    if not marks:
        marks = [Mark("", view.sentence(why)) for why in map(fence, leases) if why]
    if marks:
        return Safety(False, "Do not touch yet", _outlook(view, marks), _words(marks))

    ends = [lease.expires_at for lease in leases if lease.term == api.TERM_BOOKING]
    end = f"until {view.clock(min(ends, key=Timestamp.ToMicroseconds))}" if ends else "while its heartbeats go on"
    outlook = (
        f"It is under your maintenance {end}, and is frozen if that runs out unreleased. "
        "No other lease, job or reset is on what you hold. "
        "The lab cannot see whether someone is at the bench."
    )
    lacks_own = any(not held.issuperset(each.keys) for each in view.devices if not each.shared)
    headline = f"Safe now: only {', '.join(view.names_of(held))}" if lacks_own else "Safe now"
    return Safety(True, headline, outlook, list(_cautions(view, leases, held)))


def _stops(freeze: Mark, lease: api.Lease) -> bool:
    return not lease.warning or freeze.id == keys.LAB


def _cautions(view: BedView, leases: Sequence[api.Lease], held: set[str]) -> Iterator[str]:
    if others := view.names_of({key for each in view.devices for key in each.keys} - held):
        yield f"Do not touch {', '.join(others)}, which you do not hold and others may be using."
    for device in view.devices:
        if device.shared and device.channels and (own := [name for key, name in parts_of(device) if key in held]):
            yield f"You hold only {', '.join(own)}. Other beds may be using the rest of {device.name}."
    in_session = {each.key for each in view.states_of(held) if any(pin.service == AGENT for pin in each.pins)}
    if in_session:
        yield f"A session or a power command of this maintenance is open on {', '.join(view.names_of(in_session))}."
    if team := sorted({user for each in leases for user in (each.holder, *colleagues_of(each))} - {view.me.name}):
        yield f"You share it with {', '.join(team)}, who may switch power or run a job at any time."


def _while_waiting(view: BedView, waiter: api.Waiter) -> Safety:
    wanted = keys_for_maintenance(view)
    states = view.states_of(wanted)
    in_the_way = [each for each in view.found.leases if wanted.intersection(each.keys)]
    marks = [
        *(_lease_mark(view, each) for each in in_the_way),
        *pins_on(view, states, with_live=True),
        *freezes_on(view, states),
        *agent_work_on(view, states),
    ]
    if waiter.position > 1:
        marks.append(Mark("", f"You are number {waiter.position} in line."))
    marks = marks or [Mark("", view.sentence(waiter.reason) or "The bed has not been granted to you yet.")]
    outlook = _outlook(view, marks)
    if waiter.HasField("deadline"):
        is_too_soon = any(each.gone_by and each.gone_by.seconds > waiter.deadline.seconds for each in marks)
        sooner = ", which is sooner" if is_too_soon and all(each.gone_by for each in marks) else ""
        outlook += f" Your request gives up at {view.clock(waiter.deadline)}{sooner}."
    return Safety(False, "Do not touch yet", outlook, _words(marks))


def _lease_mark(view: BedView, lease: api.Lease) -> Mark:
    who = "You hold" if lease.holder == view.me.name else f"{holder_of(lease)} holds"
    what = "it"
    if lease in view.leases_elsewhere:
        what = f"{', '.join(view.names_of(lease.keys))} through {labels_in_words(lease)}"
    if lease.purpose == api.PURPOSE_MAINTENANCE:
        return Mark("", f"{who} {what} for maintenance, which is never interrupted.")
    asked = " The holder has been asked to yield." if lease.HasField("hand_over") else ""
    if asked and lease.policy == api.HAND_OVER_POLICY_PREEMPT:
        forced = f"The lease is forced out at {view.clock(lease.hand_over.yield_by)} unless it yields"
        if any(pin.service == DISPATCH for state in view.states_of(lease.keys) for pin in state.pins):
            return Mark("", f"{who} {what}. {forced}, but a job that is running finishes first.")
        stopped = Timestamp(seconds=lease.hand_over.yield_by.seconds + lease.ttl.seconds + 1)
        return Mark("", f"{who} {what}. {forced}, and its process must then stop.", stopped)
    if lease.term == api.TERM_HEARTBEAT:
        return Mark("", f"{who} {what} by heartbeat, until its next checkpoint or its end.{asked}")
    booked = f"{who} {what} until {view.clock(lease.expires_at)}, and a booking is never interrupted.{asked}"
    return Mark("", booked, lease.expires_at)


def _outlook(view: BedView, marks: Sequence[Mark]) -> str:
    times = [each.gone_by for each in marks if each.gone_by]
    if len(times) < len(marks):
        return "No time can be promised. Wait until this page says that it is safe."
    end = view.clock(max(times, key=Timestamp.ToMicroseconds))
    return f"As things stand, the bed is clear by {end}. {_GO_BY_THE_PAGE}"


def _words(marks: Sequence[Mark]) -> list[str]:
    return list(dict.fromkeys(each.words for each in marks))
