"""The commands that read and cancel what `book --detach` has left in the queue."""

from itertools import islice
from typing import Annotated

import typer

from bedkeeper.api.orchestrator.v1.wait_pb2 import WAIT_STATE_GRANTED, DetachedWait
from bedkeeper.cli import wording
from bedkeeper.cli.booking import Shell, print_booking, require_one_format
from bedkeeper.cli.booking_options import Progress
from bedkeeper.cli.leases import OfUser
from bedkeeper.cli.options import Json, Limit, connected, group
from bedkeeper.cli.output import clock, details, print_json, say, table, when
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.wait_words import wait_status, wanted
from bedkeeper.errors import LeaseStateConflict

app = group("Follow or cancel a booking that waits with no client: `book --wait 8h --detach`.")

WaitId = Annotated[str, typer.Argument(metavar="WAIT", help="The id that `book --detach` printed.")]


@app.command("list")
def list_waits(user: OfUser = "", limit: Limit = 50, as_json: Json = False) -> None:
    """List your waits, newest first, until a week after their end. An admin sees everyone's."""
    with connected() as lab:
        waits = list(islice(lab.waits.all(owner=user), limit))
    if as_json:
        print_json({"waits": waits})
        return
    rows = [
        (each.wait_id, clock(each.created_at), person_words(each.owner, each.acted_by), wanted(each), wait_status(each))
        for each in waits
    ]
    table(("id", "time", "owner", "wants", "state"), rows, if_empty="No waits.")


@app.command()
def show(wait: WaitId, as_json: Json = False) -> None:
    """Show its place in the queue, or how it ended and what has become of its booking."""
    with connected() as lab:
        found = lab.waits.get(wait)
        lease = lab.leases.get(found.lease_id) if found.lease_id else None
    if as_json:
        print_json(json_form(found) | {"lease": lease})
        return
    _print_status(found)
    details(
        ("owner", person_words(found.owner, found.acted_by)),
        ("wants", wanted(found)),
        ("asked", when(found.created_at)),
        ("ended", when(found.ended_at) if found.HasField("ended_at") else ""),
        ("until", when(found.deadline) if found.HasField("waiter") else ""),
        ("because", found.waiter.reason),
        ("lease", f"{lease.lease_id}, {wording.lease_status(lease)}" if lease else ""),
    )


@app.command()
def follow(wait: WaitId, shell: Shell = False, as_json: Json = False) -> None:
    """Wait for its end, and then print and exit as `book` would. Ctrl-C leaves it in the queue."""
    require_one_format(shell=shell, as_json=as_json)
    with connected() as lab:
        print_booking(lab.waits.booking(wait, on_wait=Progress()), shell=shell, as_json=as_json)


@app.command()
def cancel(wait: WaitId, as_json: Json = False) -> None:
    """Take it out of the queue."""
    with connected() as lab:
        found = lab.waits.cancel(wait)
    if found.state == WAIT_STATE_GRANTED:
        raise LeaseStateConflict(
            f"It has been granted {found.bed} already. To give that back: `bedkeeper release {found.lease_id}`.",
            lease_id=found.lease_id,
        )
    if as_json:
        print_json(found)
    else:
        _print_status(found)


def _print_status(wait: DetachedWait) -> None:
    say(f"Wait {wait.wait_id}: {wait_status(wait)}. {wait.message}".strip())
