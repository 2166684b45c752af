"""`search`, `facts` and `bed list`."""

from collections.abc import Iterable
from typing import Annotated, Optional

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.cli import bed_connect, bed_health, bed_status, reservation_output, wording
from bedkeeper.cli.options import BedName, Build, Json, Labels, Limit, Needs, Where, connected, group, need_options
from bedkeeper.cli.output import print_json, say, some, table
from bedkeeper.contract.bed_filters import HEALTHS, STATES
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.keys import fold

top = group()
app = group("See, check, freeze and thaw beds.")
app.add_typer(bed_status.app)
app.add_typer(bed_health.app)
app.add_typer(bed_connect.app)


@top.command()
def search(
    need: Needs = None,
    build: Build = None,
    label: Labels = None,
    where: Where = None,
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """Rank the beds that could meet a need, best first."""
    wanted = need_options(need, build, label, where)
    with connected() as lab:
        found = lab.search(limit=limit + 1, **wanted)
        reserved = lab.reservations.soon()
    rows, more = found[:limit], len(found) > limit
    if as_json:
        print_json({"beds": _with_reservations(rows, reserved), "more": more})
        return
    table(
        ("bed", "verdict", "build", "state", "health", "devices"),
        [
            (
                row.bed,
                wording.verdict(row.build),
                wording.builds(row.build),
                wording.availability(row) + reservation_output.reserved_words(row.bed, reserved),
                health,
                some(row.devices),
            )
            for row, health in zip(rows, wording.health_column(rows))
        ],
    )
    wording.health_reasons(rows)
    wording.qualifiers(rows)
    if more:
        say("More beds follow. Raise --limit to see them.")


@top.command()
def facts(
    bed: BedName,
    resolve: Annotated[Optional[list[str]], typer.Option(metavar="ADDRESS", help="Say what this address is.")] = None,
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
                "none: management" if each.is_management else each.first_free,
                some([member.device for member in each.members]),
            )
            for each in found.subnets
        ],
        if_empty=f"{found.bed} has no addresses.",
    )
    if roles := _address_roles(found) + [_resolved(each) for each in result.resolutions]:
        say()
        table(("address", "device", "role"), roles)
    if found.links:
        say()
        table(("link", "ends"), [(link.name, ", ".join(map(_link_end, link.ends))) for link in found.links])
    if found.network:
        say(f"Its network is {found.network}. Beds on other networks may have the same addresses.")
    if found.subnets:
        say(wording.FREE_IN_RECORDS)
    wording.unknowns(list(found.unknowns))


def _any_of(words: Iterable[str]) -> str:
    return f"Only beds that are {', '.join(words).replace('_', '-')}. Repeat it for any of several."


@app.command("list")
def list_beds(
    name: Annotated[str, typer.Option(metavar="TEXT", help="Only beds with this in their name.")] = "",
    holder: Annotated[str, typer.Option(metavar="USER", help="Only beds that this user holds.")] = "",
    state: Annotated[Optional[list[str]], typer.Option(metavar="WORD", help=_any_of(STATES))] = None,
    health: Annotated[Optional[list[str]], typer.Option(metavar="WORD", help=_any_of(HEALTHS))] = None,
    as_json: Json = False,
) -> None:
    """List beds with their present states."""
    with connected() as lab:
        listing = lab.beds(name=name, holder=holder, state=state or (), health=health or ())
        reserved = lab.reservations.soon()
    if as_json:
        print_json(
            {
                "beds": _with_reservations(listing.beds, reserved),
                "unknowns": list(listing.unknowns),
                "manifest_digest": listing.manifest_digest,
            }
        )
        return
    table(
        ("bed", "state", "health", "build", "labels"),
        [
            (
                r.bed,
                wording.availability(r) + reservation_output.reserved_words(r.bed, reserved),
                health,
                wording.builds(r.build),
                wording.labels(r.labels.items()),
            )
            for r, health in zip(listing.beds, wording.health_column(listing.beds))
        ],
        if_empty="No bed passes these filters."
        if listing.beds_in_lab
        else "No beds are listed for you. An admin publishes them with `bedkeeper doc put beds FILE`.",
    )
    wording.health_reasons(listing.beds)
    wording.qualifiers(listing.beds)
    wording.unknowns(list(listing.unknowns))


def _with_reservations(rows: Iterable[api.BedMatch], starts: dict[str, Timestamp]) -> list[object]:
    return [json_form(row) | {"reserved_from": starts.get(fold(row.bed))} for row in rows]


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
    in_use = [
        (each.address, each.device, "seen in use, and not handed out until it is seen gone")
        for subnet in found.subnets
        for each in subnet.in_use
    ]
    floating = [(address, "", "floating") for address in found.floating]
    management = [(each.management, each.name, "management") for each in found.devices if each.management]
    return listeners + blind + backends + floating + management + in_use


def _link_end(end: api.LinkEnd) -> str:
    return f"{end.device} {end.interface}" + (f" (VLAN {end.vlan})" if end.vlan else "")


def _resolved(found: api.AddressResolution) -> tuple[str, str, str]:
    lease = f" of lease {found.lease_id}" if found.kind == api.ADDRESS_KIND_ALLOCATION else ""
    kind = word_for(api.AddressKind, found.kind).replace("_", " ")
    return found.address, found.device, f"resolves to: {kind}{lease}"
