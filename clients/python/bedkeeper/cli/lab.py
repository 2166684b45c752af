"""`lab status` and `lab reopen`."""

from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.leases.v1.lease_pb2 import Lease
from bedkeeper.cli import wording
from bedkeeper.cli.options import Json, Reason, connected, group
from bedkeeper.cli.output import print_json, say, some, table, when
from bedkeeper.contract import keys
from bedkeeper.contract.acting_words import person_words

if TYPE_CHECKING:
    from bedkeeper.client import Client

app = group("See whether a restore or a failover has closed the lab, and reopen it.")


@app.command()
def status(as_json: Json = False) -> None:
    """Show whether the lab grants leases, and which leases a reopening would bring back."""
    with connected() as lab:
        _show(lab, [], as_json=as_json)


@app.command()
def reopen(
    reason: Reason,
    beds: Annotated[Optional[list[str]], typer.Argument(metavar="[BED]...", help="The whole lab if none.")] = None,
    as_json: Json = False,
) -> None:
    """Let beds be granted again, once you know that nobody is on them. For admins."""
    with connected() as lab:
        for bed in beds or ():  # So that a misspelt name reopens none.
            lab.bed(bed)
        closed_leases = _closed_leases(lab)
        were_closed = [lab.reopen(bed, reason=reason) for bed in beds] if beds else [lab.reopen(reason=reason)]
        if not (as_json or any(were_closed)):
            say("Nothing changed.")
        _show(lab, closed_leases, as_json=as_json)


def _closed_leases(lab: "Client") -> list[Lease]:
    """The live leases that have a key which has not been reopened."""
    if (closure := lab.leases.closure()) is None:
        return []
    reopened = set(closure.reopened_keys)
    return [lease for lease in lab.leases.live() if not reopened.issuperset(lease.keys)]


def _list_leases(heading: str, leases: list[Lease]) -> None:
    if leases:
        say(heading)
        rows = [
            (each.lease_id, wording.subject(each), person_words(each.holder, each.acted_by), wording.lease_status(each))
            for each in leases
        ]
        table(("lease", "on", "holder", "term"), rows)
        say("If one had ended before the restore: `bedkeeper lease release LEASE --force --reason TEXT`")


def _show(lab: "Client", closed_before: list[Lease], *, as_json: bool) -> None:
    closure, closed = lab.leases.closure(), _closed_leases(lab)
    still_closed = {lease.lease_id for lease in closed}
    revived = [lease for lease in closed_before if lease.lease_id not in still_closed]
    reopened_keys = closure.reopened_keys if closure else ()
    reopened = sorted({keys.bed_of(key) for key in reopened_keys if key.startswith(keys.BED)})
    if as_json:
        reason, closed_at = (closure.freeze.reason, closure.freeze.frozen_at) if closure else (None, None)
        why = {"reason": reason, "closed_at": closed_at}
        leases = {"closed_leases": closed, "reopened_leases": revived}
        print_json({"open": closure is None, "reopened_beds": reopened, **leases, **why})
        return
    _list_leases("These leases can be used again:", revived)
    if closure is None:
        say("The lab is open.")
    else:
        say(f"The lab has been closed since {when(closure.freeze.frozen_at)}: {closure.freeze.reason}.")
        if reopened:
            say(f"Reopened: {some(reopened)}. Addresses and locks reopen only with the whole lab.")
        _list_leases("These leases can be used again once their keys are reopened:", closed)
        say("Next: an admin freezes each bed that may be in use, then runs `bedkeeper lab reopen --reason TEXT`")
