"""`search`, `facts` and `bed ...`."""

import shlex
from typing import Annotated

import typer

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.api.orchestrator.v1.orchestrator_service_pb2 import GetBedResponse
from bedkeeper.cli import wording
from bedkeeper.cli.options import BedName, Build, Json, Labels, Limit, Needs, connected, group, need_options
from bedkeeper.cli.output import details, print_json, say, some, table, when
from bedkeeper.json_form import json_form
from bedkeeper.vocabulary import word_for

top = group()
app = group("See the beds.")


@top.command()
def search(
    need: Needs = None, build: Build = None, label: Labels = None, limit: Limit = 100, as_json: Json = False
) -> None:
    """Rank the beds that could meet a need, best first."""
    wanted = need_options(need, build, label)
    with connected() as lab:
        found = lab.search(limit=limit + 1, **wanted)
    rows, more = found[:limit], len(found) > limit
    if as_json:
        print_json({"beds": rows, "more": more})
        return
    table(
        ("bed", "verdict", "build", "state", "devices"),
        [
            (row.bed, wording.verdict(row.build), some(row.build.builds), wording.availability(row), some(row.devices))
            for row in rows
        ],
    )
    wording.qualifiers(rows)
    if more:
        say("More beds follow. Raise --limit to see them.")


@top.command()
def facts(
    bed: BedName,
    resolve: Annotated[list[str] | None, typer.Option(metavar="ADDRESS", help="Say what this address is.")] = None,
    as_json: Json = False,
) -> None:
    """Show a bed's subnets, listeners, blind addresses and back ends."""
    with connected() as lab:
        result = lab.facts(bed, resolve=resolve or ())
    found = result.facts
    if as_json:
        print_json(json_form(found) | {"status": result.status, "resolutions": list(result.resolutions)})
        return
    table(
        ("subnet", "free", "first free", "members"),
        [
            (
                each.subnet,
                f"{int(each.free_count):,}",
                each.first_free,
                some([member.device for member in each.members]),
            )
            for each in found.subnets
        ],
        if_empty=f"{found.bed} has no addresses.",
    )
    if roles := _address_roles(found) + [_resolved(each) for each in result.resolutions]:
        say()
        table(("address", "device", "role"), roles)
    if found.subnets:
        say("Free means free in the records (local use not excluded).")
    _unknowns(list(found.unknowns))


@app.command("list")
def list_beds(as_json: Json = False) -> None:
    """List every bed with its present state."""
    with connected() as lab:
        listing = lab.beds()
    if as_json:
        print_json(
            {"beds": list(listing.beds), "unknowns": list(listing.unknowns), "manifest_digest": listing.manifest_digest}
        )
        return
    table(
        ("bed", "state", "build", "labels"),
        [
            (r.bed, wording.availability(r), some(r.build.builds), wording.labels(r.labels.items()))
            for r in listing.beds
        ],
        if_empty="No beds are listed for you. An admin publishes them with `bedkeeper doc put beds FILE`.",
    )
    wording.qualifiers(listing.beds)
    _unknowns(list(listing.unknowns))


@app.command()
def show(bed: BedName, as_json: Json = False) -> None:
    """Show who has a bed, why, and what to do next."""
    with connected() as lab:
        found = lab.bed(bed)
        me = "" if as_json or not found.leases else lab.users.me().user.name
    if as_json:
        print_json({"bed": found.status.bed} | json_form(found))
        return
    say(f"{found.status.bed}: {wording.availability(found.status)}")
    details(("labels", wording.labels(found.status.labels.items())), ("executor", found.facts.executor))
    say()
    table(
        ("device", "type", "build", "addresses", "access", "state"),
        [_device(each, found) for each in found.facts.devices],
    )
    wording.qualifiers([found.status])
    for lease in found.leases:
        say()
        say(f"Lease {lease.lease_id}: {lease.holder or 'another user'}, {wording.standing(lease)}")
        details(
            ("since", when(lease.granted_at)),
            ("note", lease.note),
            ("station", lease.station),
            ("run", lease.run_id),
            ("trace", found.trace_ids.get(lease.run_id, "")),
        )
    _unknowns(list(found.facts.unknowns))
    say()
    say(f"Next: {_next_step(found, me)}")


def _device(device: api.Device, found: GetBedResponse) -> tuple[str, ...]:
    states = [state for state in found.facts.key_states if state.key in device.keys]
    holders = dict.fromkeys(state.holder or "another user" for state in states if state.lease_id)
    name = f"{device.name}/{','.join(device.channels)}" if device.channels else device.name
    access = "" if device.access == api.ACCESS_EXCLUSIVE else word_for(api.Access, device.access).replace("_", "-")
    state = f"held by {', '.join(holders)}" if holders else ""
    return name, device.type, device.build, some(device.addresses), access, state


def _next_step(found: GetBedResponse, me: str) -> str:
    name = shlex.quote(found.status.bed)
    if mine := [lease for lease in found.leases if lease.holder == me]:
        lease = name if len(mine) == 1 and mine[0].label == found.status.bed else mine[0].lease_id
        return f"`bedkeeper extend {lease} --for 1h` or `bedkeeper release {lease}`"
    if found.status.availability == api.AVAILABILITY_FREE_IN_RECORDS:
        return f"`bedkeeper book {name} --for 2h`"
    return "ask its holder, or find another bed with `bedkeeper search`"


def _address_roles(found: api.BedFacts) -> list[tuple[str, str, str]]:
    listeners = [
        (each.address, each.device, f"listener, triggered by {some([trigger.device for trigger in each.triggers])}")
        for each in found.listeners
    ]
    blind = [(each.address, each.device, "blind: no client or router is on its subnet") for each in found.blind]
    backends = [
        (
            each.address,
            each.device,
            f"back end, {word_for(api.Protocol, each.protocol)} port {each.port}" if each.port else "back end",
        )
        for each in found.backends
    ]
    return listeners + blind + backends


def _resolved(found: api.AddressResolution) -> tuple[str, str, str]:
    lease = f" of lease {found.lease_id}" if found.kind == api.ADDRESS_KIND_ALLOCATION else ""
    return found.address, found.device, f"resolves to: {word_for(api.AddressKind, found.kind)}{lease}"


def _unknowns(unknowns: list[api.Unknown]) -> None:
    for unknown in unknowns:
        say(f"Unknown: {unknown.subject}. {unknown.missing_fact} {unknown.next_action}")
