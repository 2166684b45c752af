"""What a form was about, as it stands now: whether it is still what the user saw, and whose work is on it."""

from collections.abc import Iterator

from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT, KeyState, Lease
from bedkeeper.contract import keys
from bedkeeper.contract.lease_words import ending_words, labels_in_words
from bedkeeper.contract.pins import AGENT, DISPATCH
from bedkeeper.contract.shares import colleagues_of
from bedkeeper.errors import BedkeeperError
from bedkeeper_web.forms import OutOfDate
from bedkeeper_web.user_request import UserRequest


def live_lease(user_request: UserRequest) -> Lease:
    """The form's lease. A form has its id, so that it never reaches a later lease of the same bed."""
    lease = user_request.lab.leases.get(user_request["lease"])
    if lease.HasField("ending"):
        whose = (
            "Your lease" if lease.holder == user_request.me.name else f"The lease of {lease.holder or 'another user'}"
        )
        raise OutOfDate(f"{whose} on {labels_in_words(lease)} has ended already: {ending_words(lease)}.")
    return lease


def own_lease(user_request: UserRequest) -> Lease:
    lease = live_lease(user_request)
    if lease.holder != user_request.me.name:
        holder = lease.holder or "another user"
        raise OutOfDate(f"The lease on {labels_in_words(lease)} is not yours now: {holder} holds it.")
    return lease


def work_under(user_request: UserRequest, lease: Lease) -> list[str]:
    """Each is a noun phrase, such as "the job 1f0c22ab of ann"."""
    states = _states_under(user_request, lease)
    work = list(jobs_under(user_request, lease, states))
    if lease.term == TERM_HEARTBEAT and lease.process.pid:
        work.append(f"the process {lease.process.pid} on {lease.process.host}")
    elif lease.term == TERM_HEARTBEAT and not work:
        work.append("the program that holds it by heartbeat")
    if in_session := sorted({_device_of(state.key) for state in states if _is_pinned(state, lease, AGENT)}):
        work.append(f"the open sessions on {', '.join(in_session)}")
    if lease.shares:
        work.append(f"whatever {' and '.join(colleagues_of(lease))} may be doing under the share")
    return work


def jobs_under(
    user_request: UserRequest, lease: Lease, states: list[KeyState] | None = None, owner: str = ""
) -> Iterator[str]:
    """A job that cannot be read is still known by its pin."""
    try:
        jobs = list(user_request.lab.jobs.all(lease_id=lease.lease_id, only_open=True))
    except BedkeeperError:
        jobs = []
    yield from (f"the job {job.job_id[:8]} of {job.owner}" for job in jobs if owner in ("", job.owner))
    if not jobs:
        states = _states_under(user_request, lease) if states is None else states
        if any(_is_pinned(state, lease, DISPATCH) for state in states):
            yield f"the running job, if it is {owner}\u2019s" if owner else "a running job"


def interrupting(work: list[str]) -> str:
    """A sentence to append."""
    return f" That interrupts {'; '.join(work)}." if work else ""


def _states_under(user_request: UserRequest, lease: Lease) -> list[KeyState]:
    devices = [key for key in lease.keys if key.startswith(keys.DEVICES)]
    return list(user_request.lab.leases.key_states(*devices)) if devices else []


def _is_pinned(state: KeyState, lease: Lease, service: str) -> bool:
    return any(pin.service == service and pin.lease_id == lease.lease_id for pin in state.pins)


def _device_of(key: str) -> str:
    return key.removeprefix(keys.BED)
