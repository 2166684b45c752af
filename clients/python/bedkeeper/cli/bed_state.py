"""`bed show`, `bed freeze` and `bed thaw`."""

import shlex
from typing import Annotated

import typer

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_MAINTENANCE, ROLE_ADMIN, User
from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.leases.v1.lease_pb2 import PURPOSE_MAINTENANCE, TERM_HEARTBEAT
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetBedResponse
from bedkeeper.cli import wording
from bedkeeper.cli.options import BedName, Json, Reason, connected, group
from bedkeeper.cli.output import details, print_json, say, some, table, when
from bedkeeper.job_words import standing
from bedkeeper.json_form import json_form
from bedkeeper.vocabulary import word_for

app = group()


@app.command()
def show(bed: BedName, as_json: Json = False) -> None:
    """Show who has a bed, why, and what to do next."""
    with connected() as lab:
        found = lab.bed(bed)
        me = User() if as_json else lab.users.me().user
    if as_json:
        print_json({"bed": found.status.bed} | json_form(found))
        return
    say(f"{found.status.bed}: {wording.availability(found.status)}")
    details(("labels", wording.labels(found.status.labels.items())), ("executor", found.facts.executor))
    say()
    table(
        ("device", "type", "declared build", "addresses", "access", "state"),
        [_device(each, found) for each in found.facts.devices],
    )
    wording.qualifiers([found.status])
    if any(each.HasField("observed_build") or each.HasField("observed_addresses") for each in found.facts.devices):
        say()
        wording.observations_table(found.facts.devices)
    for lease in found.leases:
        say()
        say(f"Lease {lease.lease_id}: {lease.holder or 'another user'}, {wording.standing(lease)}")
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
        say(f"Job {job.job_id}: {job.owner}, {standing(job)}. {job.reason}".strip())
        details(("run", job.run_id), ("trace", job.trace_id))
    if marks := _marks(found):
        say()
        for mark in marks:
            say(mark)
    if found.waiters:
        say()
        wording.queue_table(found.waiters)
    wording.unknowns(list(found.facts.unknowns))
    say()
    say(f"Next: {_next_step(found, me)}")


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
        say(f"{lease.holder} still has lease {lease.lease_id}. Its fence checks fail, but it may not be making any.")


@app.command()
def thaw(
    bed: BedName,
    reason: Reason,
    force: Annotated[bool, typer.Option("--force", help="Also clear the pins of a service that is gone.")] = False,
    as_json: Json = False,
) -> None:
    """Put a frozen bed back in use. For admins, and for the maintainer who left it frozen."""
    with connected() as lab:
        thawed, found = lab.thaw(bed, reason, force=force), lab.bed(bed)
    if as_json:
        print_json({"bed": found.status.bed} | json_form(thawed))
        return
    done = "Thawed" if thawed.thawed_keys or thawed.unpinned_keys else "Nothing was lifted from"
    say(f"{done} {found.status.bed}. It is {wording.availability(found.status)}.")
    for mark in _marks(found):
        say(mark)


def _device(device: api.Device, found: GetBedResponse) -> tuple[str, ...]:
    states = [state for state in found.facts.key_states if state.key in device.keys]
    holders = dict.fromkeys(state.holder or "another user" for state in states if state.lease_id)
    name = f"{device.name}/{','.join(device.channels)}" if device.channels else device.name
    access = "" if device.access == api.ACCESS_EXCLUSIVE else word_for(api.Access, device.access).replace("_", "-")
    state = f"held by {', '.join(holders)}" if holders else ""
    return name, device.type, device.build, some(device.addresses), access, state


def _marks(found: GetBedResponse) -> list[str]:
    lines = []
    for state in found.facts.key_states:
        lines += [f"Frozen by {f.actor or 'another user'} at {when(f.frozen_at)}: {f.reason}" for f in state.freezes]
        lines += [f"Pinned by the {p.service} service at {when(p.pinned_at)}: {p.pin_id}" for p in state.pins]
    return list(dict.fromkeys(lines))


def _next_step(found: GetBedResponse, me: User) -> str:
    name, state = shlex.quote(found.status.bed), found.status.availability
    if unknown := [job.doubt.next_action for job in found.jobs if job.HasField("doubt")]:
        return unknown[0]
    if state == api.AVAILABILITY_FROZEN:
        if any(each.pins for each in found.facts.key_states):
            return "ask an admin to settle what has pinned it; `bedkeeper job list --open` shows them its job"
        freezers = {freeze.actor for each in found.facts.key_states for freeze in each.freezes}
        who = "" if me.role == ROLE_ADMIN or freezers == {me.name} else "ask an admin to "
        return f"{who}check the bed, then `bedkeeper bed thaw {name} --reason TEXT`"
    if mine := [lease for lease in found.leases if lease.holder == me.name]:
        lease = name if len(mine) == 1 and mine[0].label == found.status.bed else mine[0].lease_id
        if mine[0].term == TERM_HEARTBEAT:
            return f"stop the process that holds it, or `bedkeeper release {lease}`"
        keep = "lease yield {}" if mine[0].HasField("hand_over") else "extend {} --for 1h"
        return f"`bedkeeper {keep.format(lease)}` or `bedkeeper release {lease}`"
    if state == api.AVAILABILITY_FREE_IN_RECORDS:
        return f"`bedkeeper book {name} --for 2h`"
    if any(lease.purpose == PURPOSE_MAINTENANCE for lease in found.leases):
        return "ask its maintainer, or find another bed with `bedkeeper search`"
    step = f"queue with `bedkeeper book {name} --wait 1h`"
    if state == api.AVAILABILITY_PINNED:
        return f"{step}. If that service is gone for good: `bedkeeper bed thaw {name} --force --reason TEXT`"
    if me.role == ROLE_ADMIN or FEATURE_MAINTENANCE in me.features:
        return f"{step}, or ask its holder to yield with `bedkeeper book {name} --maintenance`"
    return f"{step}, or find another bed with `bedkeeper search`"
