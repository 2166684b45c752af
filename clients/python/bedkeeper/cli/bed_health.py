"""`bed check` and `bed report`."""

from typing import Annotated

import typer

from bedkeeper.api.inventory.v1.bed_pb2 import HEALTH_STATE_UNHEALTHY, HEALTH_STATE_UNKNOWN, HEALTH_STATE_UNREACHABLE
from bedkeeper.api.orchestrator.v1 import orchestrator_service_pb2 as api
from bedkeeper.cli import wording
from bedkeeper.cli.exit_codes import BUSY
from bedkeeper.cli.options import BedName, Json, Reason, RequestId, connected, group
from bedkeeper.cli.output import print_json, say
from bedkeeper.contract.enums import word_for

app = group()

_UNFIT = (HEALTH_STATE_UNHEALTHY, HEALTH_STATE_UNREACHABLE, HEALTH_STATE_UNKNOWN)
_NOT_CHECKED_NOW = {
    api.CHECK_PROGRESS_NO_AGENT: "{bed} has no agent or gateway, so nothing can check it.",
    api.CHECK_PROGRESS_IN_USE: "{bed} is {state}, so it was not checked now.",
    api.CHECK_PROGRESS_PENDING: "The check of {bed} has not finished.",
}


@app.command()
def check(
    bed: BedName,
    wait: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for its agent.")] = "2m",
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Check a bed now. From a maintainer, this also ends a report and repeats a failed reset."""
    with connected() as lab:
        found = lab.check(bed, wait=wait, request_id=request_id)
    status = found.status
    is_put_off = found.progress in (api.CHECK_PROGRESS_IN_USE, api.CHECK_PROGRESS_PENDING)
    if as_json:
        progress = word_for(api.CheckProgress, found.progress)
        fields = {"bed": status.bed, "progress": progress, "problem": found.problem}
        print_json(fields | {"health": status.health, "status": status})
    else:
        if words := _NOT_CHECKED_NOW.get(found.progress):
            later = "Its agent will check it when it can." if is_put_off and status.health.agent else found.problem
            say(f"{words.format(bed=status.bed, state=wording.availability(status))} {later}".strip())
        say(f"{status.bed}: {wording.health(status.health)}")
        wording.health_details(status)
        wording.unhealthy_shared_devices(status)
    is_unfit = status.health.state in _UNFIT or bool(status.health.unhealthy_shared_devices)
    raise typer.Exit(BUSY if is_put_off else int(is_unfit))


@app.command()
def report(bed: BedName, reason: Reason, request_id: RequestId = "", as_json: Json = False) -> None:
    """Say that a bed which you hold is broken, so that nobody gets it after you."""
    with connected() as lab:
        lab.report(bed, reason, request_id=request_id)
        status = lab.bed(bed).status
    if as_json:
        print_json({"bed": status.bed, "health": status.health, "status": status})
        return
    say(f"Reported {status.bed}. Leases on it go on, and only maintenance gets a new one.")
    wording.health_details(status)
