"""`bed connect`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from bedkeeper.api.agent.v1.connection_service_pb2 import BedConnection
from bedkeeper.cli.booking_options import Wait, exit_on_termination
from bedkeeper.cli.options import Json, connected, group
from bedkeeper.cli.output import print_json, say, warn
from bedkeeper.errors import InvalidArgument, NotFound

app = group()


@app.command()
def connect(
    bed: Annotated[Optional[str], typer.Argument(metavar="[BED]", show_default=False)] = None,
    every_bed: Annotated[bool, typer.Option("--all", help="Every bed that an agent serves.")] = False,
    accept_host_key: Annotated[
        Optional[list[str]], typer.Option(metavar="DEVICE", help="Pin its host key although that has changed.")
    ] = None,
    bundle: Annotated[Optional[Path], typer.Option(metavar="PATH", help="A harmless first job of your own.")] = None,
    wait: Wait = None,
    as_json: Json = False,
) -> None:
    """Pin host keys, log in, observe, certify and check, and list every problem. Safe to repeat. For admins."""
    if (bed is None) != every_bed:
        raise InvalidArgument("Name a bed, or give --all.")
    if every_bed and accept_host_key:
        raise InvalidArgument("Name the bed whose device has a new host key, in place of --all.")
    exit_on_termination()
    found = []
    with connected() as lab:
        for each in (
            lab.connect_beds(bundle=bundle, wait=wait, tell=warn)
            if bed is None
            else [lab.connect_bed(bed, accept_host_keys=accept_host_key or (), bundle=bundle, wait=wait, tell=warn)]
        ):
            found.append(each)
            if not as_json:
                _show(each)
    if not found:
        raise NotFound("No agent serves any bed. In the manifest, give a bed `agent: NAME`, and its devices `ssh`.")
    if as_json:
        print_json({"beds": found} if every_bed else found[0])
    raise typer.Exit(0 if all(each.connected for each in found) else 1)


def _show(found: BedConnection) -> None:
    for key in found.host_keys:
        pinned = "pinned now" if key.is_new else "as pinned"
        say(f"{found.bed}/{key.device}: host key {key.key.partition(' ')[0]} {key.fingerprint}, {pinned}")
    for reading in found.readings:
        say(f"{found.bed}/{reading.device}: {reading.probe} {', '.join(reading.values)}")
    if count := len(found.problems):
        say(f"{found.bed} has {count} problem{'s' * (count > 1)}:")
        for problem in found.problems:
            say(f"  {problem.device or found.bed}: {problem.message}")
    else:
        say(f"{found.bed} is connected.")
