"""`bed show`, `bed freeze` and `bed thaw`."""

import shlex
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Union

import typer

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE, ROLE_ADMIN, User
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, TERM_HEARTBEAT, Freeze, Lease, Pin
from bedkeeper.api.leases.v1.reservation_pb2 import Reservation
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetBedResponse
from bedkeeper.cli import reservation_output, wording
from bedkeeper.cli.exit_codes import BUSY
from bedkeeper.cli.options import BedName, Json, Reason, connected, group
from bedkeeper.cli.output import details, print_json, say, some, table, when
from bedkeeper.contract import keys
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.freeze_words import freeze_words, place_words
from bedkeeper.contract.job_words import job_status
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.key_states import is_cleaning
from bedkeeper.contract.lease_words import is_on, labels_of
from bedkeeper.contract.pins import AGENT, owner_of, purpose_of
from bedkeeper.contract.shares import colleagues_of
from bedkeeper.errors import BedkeeperError, NotFound

if TYPE_CHECKING:
    from bedkeeper.client import Client

app = group()

_RESERVATIONS_SHOWN = 5
# By whether the lease is held by heartbeat.
_FROZEN_HOLDERS = {
    True: "Its fence checks and checkpoints fail, and an `exec` stops its command.",
    False: "Its jobs and instrument commands are refused. Tell them, in case they are working on it by hand.",
}


@app.command()
def show(bed: BedName, as_json: Json = False) -> None:
    """Show who has a bed, why, and what to do next."""
    with connected() as lab:
        found = lab.bed(bed)
        me = User() if as_json else lab.users.me().user
        reservations = list(islice(lab.reservations.all(found.facts), _RESERVATIONS_SHOWN + 1))
    reservations, has_more = reservations[:_RESERVATIONS_SHOWN], len(reservations) > _RESERVATIONS_SHOWN
    if as_json:
        reserved = {"reservations": list(map(reservation_output.as_json, reservations)), "more_reservations": has_more}
        print_json({"bed": found.status.bed, "health": found.status.health} | json_form(found) | reserved)
        return
    say(f"{found.status.bed}: {wording.availability(found.status)}")
    details(
        ("build", wording.builds(found.status.build)),
        ("labels", wording.labels(found.status.labels.items())),
        ("executor", found.facts.executor),
        ("agent", found.facts.agent),
        ("health", wording.health(found.status.health)),
    )
    wording.health_details(found.status)
    wording.unhealthy_shared_devices(found.status)
    say()
    table(
        ("device", "type", "declared build", "addresses", "access", "offers", "state"),
        [_device(each, found) for each in found.facts.devices],
    )
    wording.qualifiers([found.status])
    if any(each.HasField("observed_build") or each.HasField("observed_addresses") for each in found.facts.devices):
        say()
        wording.observations_table(found.facts.devices)
    for lease in found.leases:
        say()
        holder = person_words(lease.holder, lease.acted_by) or "another user"
        say(f"Lease {lease.lease_id}: {holder}, {wording.lease_status(lease)}")
        details(
            ("since", when(lease.granted_at)),
            ("note", lease.note),
            ("station", lease.station),
            ("process", f"{lease.process.pid} on {lease.process.host}" if lease.process.pid else ""),
            ("warning", lease.warning),
            ("run", lease.run_id),
            ("trace", found.trace_ids.get(lease.run_id, "")),
        )
    for job in found.jobs:
        say()
        say(f"Job {job.job_id}: {person_words(job.owner, job.acted_by)}, {job_status(job)}. {job.reason}".strip())
        details(("run", job.run_id), ("trace", job.trace_id))
    if marks := _freeze_and_pin_lines(found):
        say()
        for mark in marks:
            say(mark)
    if found.waiters:
        say()
        wording.queue_table(found.waiters)
    _show_reservations(found.status.bed, reservations, has_more=has_more)
    wording.unknowns(list(found.facts.unknowns))
    say()
    say(f"Next: {_next_step(found, me)}")


def _show_reservations(bed: str, reservations: list[Reservation], *, has_more: bool) -> None:
    if not reservations:
        return
    say()
    reservation_output.print_table(reservations)
    if has_more:
        say(f"More reservations follow: `bedkeeper calendar {shlex.quote(bed)}`.")
    say(f"A new booking must end before the reservation at {when(reservations[0].starts_at)}.")


@app.command()
def freeze(bed: BedName, reason: Reason, as_json: Json = False) -> None:
    """Keep a broken bed from everyone until it is thawed. For admins."""
    with connected() as lab:
        freeze_id, found = lab.freeze(bed, reason), lab.bed(bed)
    if as_json:
        print_json({"bed": found.status.bed, "freeze_id": freeze_id})
        return
    say(f"Froze {found.status.bed}.")
    for lease in found.leases:
        say(f"{lease.holder} still has lease {lease.lease_id}. {_FROZEN_HOLDERS[lease.term == TERM_HEARTBEAT]}")


@app.command()
def thaw(
    bed: BedName,
    reason: Reason,
    force: Annotated[
        bool, typer.Option("--force", help="Also clear what a service or agent that is gone holds.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Put a frozen bed back in use. For admins, and for the maintainer who left it frozen."""
    with connected() as lab:
        thawed, me = lab.thaw(bed, reason, force=force), lab.users.me().user
        try:
            found = lab.bed(bed)
        except NotFound:  # It is a shared device, or the manifest has dropped it.
            found = GetBedResponse(status=api.BedMatch(bed=bed), facts=api.BedFacts(key_states=lab.device_states(bed)))
    name, marks = found.status.bed, _freeze_and_pin_lines(found)
    if as_json:
        print_json({"bed": name, "still": marks, "next": _next_step(found, me) if marks else ""} | json_form(thawed))
        raise typer.Exit(BUSY if marks else 0)
    has_lifted = thawed.thawed_keys or thawed.unpinned_keys or thawed.uncleaned_keys
    if thawed.uncleaned_keys:
        say(f"Gave up cleaning {some(thawed.uncleaned_keys)}. What the last holder left may still be there.")
    if not marks:
        state = f" It is {wording.availability(found.status)}." if found.status.availability else ""
        say(f"{'Thawed' if has_lifted else 'Nothing was lifted from'} {name}.{state}")
        return
    say(f"{'Something was lifted, but' if has_lifted else 'Nothing was lifted, and'} this still holds {name}:")
    for mark in marks:
        say(f"  {mark}")
    say(f"Next: {_next_step(found, me)}")
    raise typer.Exit(BUSY)


def show_ending(lab: "Client", lease: Lease, *, as_json: bool) -> None:
    """That a lease has ended does not mean that its devices are free, so this says what still holds them."""
    ended = f"The lease on {wording.subject(lease)} has ended: {wording.lease_status(lease)}."
    try:
        marks, step = _what_is_left(lab, lease)
    except BedkeeperError as error:
        marks, step = [f"Unknown, since its state could not be read. {error.message}"], "`bedkeeper bed list`"
    if as_json:
        print_json(json_form(lease) | {"bed": lease.label, "beds": labels_of(lease), "still": marks, "next": step})
    elif marks:
        say(f"{ended} This still holds it:")
        for mark in marks:
            say(f"  {mark}")
        say(f"Next: {step}")
    else:
        say(ended)


def _what_is_left(lab: "Client", lease: Lease) -> tuple[list[str], str]:
    states = lab.leases.marks_left_by(lease)
    if not (marks := _freeze_and_pin_lines(GetBedResponse(facts=api.BedFacts(key_states=states)))):
        return [], ""
    with suppress(NotFound):
        if lease.label:
            marked = {state.key for state in states}
            found = lab.bed(next((each.label for each in lease.parts if marked & set(each.keys)), lease.label))
            marks += [f"Job {job.job_id}: {job.owner}, {job_status(job)}" for job in found.jobs]
            return marks, _next_step(found, lab.users.me().user)
    if any(state.freezes for state in states):
        return marks, "ask an admin to thaw it"
    return marks, "ask for it with `--wait`, which ends when it is free"


def _device(device: api.Device, found: GetBedResponse) -> tuple[str, ...]:
    states = [state for state in found.facts.key_states if state.key in device.keys]
    holders = dict.fromkeys(state.holder or "another user" for state in states if state.lease_id)
    name = f"{device.name}/{','.join(device.channels)}" if device.channels else device.name
    access = "" if device.access == api.ACCESS_EXCLUSIVE else word_for(api.Access, device.access).replace("_", "-")
    state = f"held by {', '.join(holders)}" if holders else "cleaning" if any(map(is_cleaning, states)) else ""
    ways = {"ssh": device.has_ssh, "console": device.has_console, "power": device.has_power}
    offers = ", ".join(way for way, is_offered in ways.items() if is_offered)
    if offers and device.agent != found.facts.agent:
        offers += f" by {device.agent}"
    return name, device.type, device.build, some(device.addresses), access, offers, state


def _freeze_and_pin_lines(found: GetBedResponse) -> list[str]:
    """A line for each freeze and pin. One that is not on the bed's own devices says what it is on."""
    lines: dict[str, str] = {}
    for state in sorted(found.facts.key_states, key=lambda state: not state.key.startswith(keys.BED)):
        for f in state.freezes:
            lines.setdefault(f.freeze_id, freeze_words(f, state.key, when(f.frozen_at)))
        for p in state.pins:
            by = f"Pinned by {owner_of(p)}{place_words(state.key, p.bed_key)}"
            process = f"Pinned{place_words(state.key, p.bed_key)} until the process of {p.holder or 'another user'}"
            stopping = f"{process} has stopped, {when(p.stop_by)} at the latest: lease {p.lease_id}"
            lines.setdefault(
                p.pin_id, stopping if p.HasField("stop_by") else f"{by} at {when(p.pinned_at)}, {purpose_of(p)}"
            )
    return list(lines.values())


def _how_to_lift(found: GetBedResponse, me: User) -> str:
    """Empty if nothing but a lease, or the pin of one, is in the way."""
    states = [state for state in found.facts.key_states if state.key.startswith(keys.DEVICES)]
    freezes = [freeze for state in states for freeze in state.freezes]
    marks: list[Union[Freeze, Pin]] = [*freezes, *(pin for state in states for pin in state.pins)]
    name = shlex.quote(found.status.bed)
    who = "" if me.role == ROLE_ADMIN or {each.actor for each in freezes} == {me.name} else "ask an admin to "
    if any(each.freeze_id == keys.LAB for each in freezes):
        return f"{who}check that nobody is on the bed, then `bedkeeper lab reopen {name} --reason TEXT`"
    if not freezes:
        return ""
    marked_beds = {keys.bed_of(mark.bed_key) if mark.bed_key else "" for mark in marks}
    if marked_beds.isdisjoint({"", keys.fold(found.status.bed)}):
        other = shlex.quote(min(marked_beds))
        return f"{other} has a device that this bed shares; `bedkeeper bed show {other}` gives the next step"
    if any(isinstance(mark, Pin) and not mark.HasField("stop_by") and mark.service != AGENT for mark in marks):
        return "ask an admin to settle what has pinned it; `bedkeeper job list --open` shows them its job"
    return f"{who}check the bed, then `bedkeeper bed thaw {name} --reason TEXT`"


def _how_to_unpin(found: GetBedResponse) -> str:
    if found.jobs:
        return f", or stop its job with `bedkeeper job cancel {found.jobs[0].job_id}`"
    pins = [pin for each in found.facts.key_states for pin in each.pins]
    what = "process" if all(pin.HasField("stop_by") for pin in pins) else "service"
    if lab_hosts := [f"{pin.service} {pin.lab_host}" for pin in pins if pin.lab_host]:
        what = lab_hosts[0]
    thawing = f"bedkeeper bed thaw {shlex.quote(found.status.bed)} --force --reason TEXT"
    return f". If {'the' if lab_hosts else 'that'} {what} is gone for good: `{thawing}`"


def _how_to_make_fit(found: GetBedResponse, me: User) -> str:
    status = found.status
    name, is_admin = shlex.quote(status.bed), me.role == ROLE_ADMIN
    thawing = f"bedkeeper bed thaw {name} --force --reason TEXT"
    if former := max((each.condition.former_lab_host for each in found.facts.key_states), default=""):
        who = "" if is_admin else "ask an admin to "
        return f"{who}keep its former agent {former} running. If that is gone for good: `{thawing}`"
    if status.availability == api.AVAILABILITY_CLEANING:
        if status.health.state != api.HEALTH_STATE_UNKNOWN:
            return f"`bedkeeper book {name} --wait 10m`, which ends when it is clean"
        return f"{'' if is_admin else 'ask an admin to '}start its agent. If that is gone for good: `{thawing}`"
    if status.availability != api.AVAILABILITY_UNHEALTHY:
        return ""
    if is_admin or FEATURE_MAINTENANCE in me.features:
        return f"repair it under `bedkeeper book {name} --maintenance`, or check it with `bedkeeper bed check {name}`"
    return "find another bed with `bedkeeper search`"


def _next_step(found: GetBedResponse, me: User) -> str:
    name, state = shlex.quote(found.status.bed), found.status.availability
    if unknown := [job.doubt.next_action for job in found.jobs if job.HasField("doubt")]:
        return unknown[0]
    if lifting := _how_to_lift(found, me):
        return lifting
    if not state:
        return f"if the service that pinned it is gone for good, `bedkeeper bed thaw {name} --force --reason TEXT`"
    if mine := [lease for lease in found.leases if lease.holder == me.name]:
        lease = name if len(mine) == 1 and is_on(mine[0], found.status.bed) else mine[0].lease_id
        if mine[0].term == TERM_HEARTBEAT:
            return f"stop the process that holds it, or `bedkeeper release {lease}`"
        keep = "lease yield {}" if mine[0].HasField("hand_over") else "extend {} --for 1h"
        return f"`bedkeeper {keep.format(lease)}` or `bedkeeper release {lease}`"
    if shared := [lease for lease in found.leases if me.name in colleagues_of(lease)]:
        return f"use it, since {shared[0].holder} shares it with you"
    return _how_to_make_fit(found, me) or _how_to_get(found, me)


def _how_to_get(found: GetBedResponse, me: User) -> str:
    name, state = shlex.quote(found.status.bed), found.status.availability
    if state == api.AVAILABILITY_FREE_IN_RECORDS:
        return f"`bedkeeper book {name} --for 2h`"
    if any(lease.purpose == PURPOSE_MAINTENANCE for lease in found.leases):
        return "ask its maintainer, or find another bed with `bedkeeper search`"
    step = f"queue with `bedkeeper book {name} --wait 1h`"
    if state == api.AVAILABILITY_PINNED:
        return step + _how_to_unpin(found)
    if me.role == ROLE_ADMIN or FEATURE_MAINTENANCE in me.features:
        return f"{step}, or ask its holder to yield with `bedkeeper book {name} --maintenance`"
    return f"{step}, or find another bed with `bedkeeper search`"
