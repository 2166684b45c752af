"""What holds a bed besides its leases: freezes, pins and its agent's work, each with what lifts it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1.lease_pb2 import Freeze, KeyState, Pin
from bedkeeper.contract import keys
from bedkeeper.contract.freeze_words import freeze_words
from bedkeeper.contract.pins import AGENT, BROKER, DISPATCH, owner_of
from bedkeeper_web.sections.bed.view import BedView

_BY_DISPATCH = f"service:{DISPATCH}"


@dataclass(frozen=True)
class Mark:
    id: str
    # It may quote a user.
    words: str
    # When it is gone at the latest, if the lab can promise that.
    gone_by: Timestamp | None = None
    # The action that lifts it, if this user may take it.
    action: str = ""
    advice: str = ""
    # The bed whose mark it is, if that is another.
    other_bed: str = ""


def marks_of(view: BedView) -> list[Mark]:
    """Without the pins of a lease that goes on, which are only its holder at work."""
    return [*freezes_on(view, view.states), *pins_on(view, view.states), *agent_work_on(view, view.states)]


def unknown_jobs(view: BedView) -> list[Job]:
    return [job for job in view.found.jobs if job.HasField("doubt")]


def freezes_on(view: BedView, states: Sequence[KeyState]) -> list[Mark]:
    first: dict[str, tuple[Freeze, KeyState]] = {}
    for state in states:
        for freeze in state.freezes:
            first.setdefault(freeze.freeze_id, (freeze, state))
    return [_freeze_mark(view, freeze, state) for freeze, state in first.values()]


def pins_on(view: BedView, states: Sequence[KeyState], *, with_live: bool = False) -> list[Mark]:
    """A lease's pins of one kind make one mark, since an agent has a pin for each device."""
    pins: dict[str, Pin] = {}
    pinned: dict[str, set[str]] = defaultdict(set)
    for state in states:
        for pin in state.pins:
            # A broker's pin names a holder only after a transfer, and then stands in the new holder's way.
            is_left_over = pin.lease_id != state.lease_id or bool(pin.holder)
            if is_left_over or (with_live and pin.service == DISPATCH):
                pins.setdefault(name := f"{pin.service} {pin.lab_host} {pin.lease_id}", pin)
                pinned[name].add(state.key)
    return [_pin_mark(view, name, pin, ", ".join(view.names_of(pinned[name]))) for name, pin in pins.items()]


def agent_work_on(view: BedView, states: Sequence[KeyState]) -> Iterator[Mark]:
    claimed: dict[str, set[str]] = defaultdict(set)
    for state in states:
        if agent := state.condition.former_lab_host or (state.condition.is_claimed and state.condition.lab_host):
            claimed[agent].add(state.key)
    for agent, its_keys in claimed.items():
        yield Mark(
            f"claim {agent}", f"The agent {agent} is resetting or checking {', '.join(view.names_of(its_keys))}."
        )


def command_to_give_up(view: BedView) -> str:
    """For an admin, when the bed waits for an agent or a broker. Only a person can know that it is gone for good."""
    waits_for_host = any(
        state.condition.former_lab_host
        or (state.condition.HasField("cleaning_since") and not state.lease_id)
        or any(pin.lab_host and pin.lease_id != state.lease_id for pin in state.pins)
        for state in view.states
    )
    return f"bedkeeper bed thaw {shlex.quote(view.name)} --force" if waits_for_host and view.is_admin else ""


def _freeze_mark(view: BedView, freeze: Freeze, state: KeyState) -> Mark:
    name, words = freeze.freeze_id, freeze_words(freeze, state.key, view.clock(freeze.frozen_at))
    if name == keys.LAB:
        if view.is_admin:
            return Mark(
                name, words, action="reopen-bed", advice="Check that nobody is on the bed before you reopen it."
            )
        return Mark(name, words, advice="An admin reopens it, after checking that nobody is on it.")
    if other := _other_bed(view, freeze.bed_key):
        return Mark(name, words, other_bed=other)
    has_job = any(pin.service == DISPATCH for pin in state.pins) or any(job.frozen for job in view.found.jobs)
    if has_job and freeze.actor == _BY_DISPATCH:
        words = f"Frozen at {view.clock(freeze.frozen_at)}, because the outcome of a job is unknown."
        return Mark(name, words, advice="A thaw does not free the bed. Its job must settle, or an admin dispose of it.")
    if view.is_admin or freeze.actor == view.me.name:
        return Mark(name, words, action="thaw")
    # Where the lab hides holders it hides this actor too, so the freeze may be a job's.
    return Mark(name, words, advice="An admin can thaw it." if freeze.actor else "Ask an admin to see to it.")


def _pin_mark(view: BedView, name: str, pin: Pin, devices: str) -> Mark:
    other = _other_bed(view, pin.bed_key)
    if pin.HasField("stop_by"):
        process = f"The process of {pin.holder or 'another user'} may still be using {devices}"
        return Mark(name, f"{process}, until {view.clock(pin.stop_by)} at the latest.", pin.stop_by, other_bed=other)
    words = {
        AGENT: f"A session or a power command may still be open on {devices}, until {owner_of(pin)} has ended it.",
        BROKER: f"Commands may still reach {devices}, until {owner_of(pin)} has made it safe.",
        DISPATCH: f"A job may be running on {devices}.",
    }
    return Mark(name, words.get(pin.service, f"Pinned by {owner_of(pin)}: {devices}."), other_bed=other)


def _other_bed(view: BedView, bed_key: str) -> str:
    return keys.bed_of(bed_key) if bed_key and not bed_key.startswith(keys.bed_prefix(view.name)) else ""
