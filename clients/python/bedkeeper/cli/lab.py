"""`lab status` and `lab reopen`."""

from typing import TYPE_CHECKING, Annotated

import typer

from bedkeeper.cli.options import Json, Reason, connected, group
from bedkeeper.cli.output import print_json, say, some, when
from bedkeeper.contract import keys

if TYPE_CHECKING:
    from bedkeeper.client import Client

app = group("See whether a restore or a failover has closed the lab, and reopen it.")


@app.command()
def status(as_json: Json = False) -> None:
    """Show whether the lab grants leases."""
    with connected() as lab:
        _show(lab, as_json=as_json)


@app.command()
def reopen(
    reason: Reason,
    beds: Annotated[list[str] | None, typer.Argument(metavar="[BED]...", help="The whole lab if none.")] = None,
    as_json: Json = False,
) -> None:
    """Let beds be granted again, once you know that nobody is on them. For admins."""
    with connected() as lab:
        for bed in beds or ():  # So that a misspelt name reopens none.
            lab.bed(bed)
        were_closed = [lab.reopen(bed, reason=reason) for bed in beds] if beds else [lab.reopen(reason=reason)]
        if not (as_json or any(were_closed)):
            say("Nothing changed.")
        _show(lab, as_json=as_json)


def _show(lab: "Client", *, as_json: bool) -> None:
    closure = lab.leases.closure()
    reopened_keys = closure.reopened_keys if closure else ()
    reopened = sorted({keys.bed_of(key) for key in reopened_keys if key.startswith(keys.BED)})
    if as_json:
        why = {"reason": closure.freeze.reason, "closed_at": closure.freeze.frozen_at} if closure else {}
        print_json({"open": closure is None, "reopened_beds": reopened} | why)
    elif closure is None:
        say("The lab is open.")
    else:
        say(f"The lab has been closed since {when(closure.freeze.frozen_at)}: {closure.freeze.reason}.")
        if reopened:
            say(f"Reopened: {some(reopened)}. Addresses and locks reopen only with the whole lab.")
        say("Next: an admin freezes each bed that may be in use, then runs `bedkeeper lab reopen --reason TEXT`")
