"""`gateway connect`, `job conformance` and `job certify`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Optional

import typer

from bedkeeper.api.dispatch.v1.job_pb2 import Premise
from bedkeeper.cli.booking_options import Progress, Wait, exit_on_termination
from bedkeeper.cli.job_output import finish, follow_to_end
from bedkeeper.cli.job_start import bed_or_own_run
from bedkeeper.cli.options import BedName, JobId, Json, connected, group
from bedkeeper.cli.output import print_json, say, warn
from bedkeeper.contract.enums import words_of
from bedkeeper.contract.typed_values import pairs
from bedkeeper.errors import InvalidArgument

app = group("Connect a bed's gateway. For admins.")
job_commands = group()


@app.command()
def connect(
    bed: BedName,
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as https://jump-host:7450/mcp.")],
    template: Annotated[
        str, typer.Option(metavar="NAME", help="bedkeeper, the default, or cexg.", show_default=False)
    ] = "",
    renew: Annotated[bool, typer.Option("--renew", help="Write its definition anew from --template.")] = False,
    secret: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The adapter's secret with the run key. [default: BED-gateway]", show_default=False
        ),
    ] = "",
    ca: Annotated[
        Optional[typer.FileText], typer.Option(metavar="FILE", errors="replace", help="Its issuer, as PEM.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Allow plain HTTP: something else encrypts.")] = False,
    seat: Annotated[Optional[list[str]], typer.Option(metavar="INDEX=DEVICE", help="A device to probe.")] = None,
    approve: Annotated[Optional[list[str]], typer.Option(metavar="CLASS", help="A class of change to approve.")] = None,
    bundle: Annotated[Optional[Path], typer.Option(metavar="PATH", help="A harmless first job of your own.")] = None,
    wait: Wait = None,
    as_json: Json = False,
) -> None:
    """Import a gateway's topology, write its definition, observe the bed and certify the gateway. Safe to repeat."""
    seats = pairs(seat, "--seat", "0=lb0")
    if not all(index.isdecimal() and len(index) < 9 for index in seats):
        raise InvalidArgument("A seat's index is a whole number from 0. Write it like --seat 0=lb0.")
    exit_on_termination()
    with connected() as lab:
        found = lab.gateways.connect(
            bed,
            url,
            template=template,
            secret=secret,
            ca=ca.read() if ca else "",
            insecure=insecure,
            seats={int(index): device for index, device in seats.items()},
            approve=approve or (),
            renew=renew,
            bundle=bundle,
            wait=wait,
            tell=warn,
        )
    if as_json:
        print_json(found)
    else:
        say(f"{bed} is connected. {_premises(found.gateway_version, found.certified)}")


@job_commands.command()
def conformance(bed: BedName, wait: Wait = None, as_json: Json = False) -> None:
    """Test what a gateway's journal promises. It touches no device. For admins."""
    exit_on_termination()
    with connected() as lab:
        name, run = bed_or_own_run(lab, bed)
        job, code = follow_to_end(lab, lab.jobs.conformance(name, run=run, wait=wait, on_wait=Progress()))
    exit_status = finish(job, code, as_json=as_json)
    if job.shows and not as_json:
        say(f"Next: `bedkeeper job certify {job.job_id}`")
    raise exit_status


@job_commands.command()
def certify(job: JobId, as_json: Json = False) -> None:
    """Publish the premises that a conformance test or a first job is evidence for. For admins."""
    with connected() as lab:
        found = lab.jobs.certify(job)
    if as_json:
        print_json(found)
    else:
        say(f"Published doc:{found.executor}. {_premises(found.gateway_version, found.certified)}")


def _premises(version: str, certified: Iterable[Premise.ValueType]) -> str:
    held = [word for word, premise in words_of(Premise).items() if premise in certified]
    uncertified = [word for word in words_of(Premise) if word not in held]
    return (
        f"Certified for version {version}: {', '.join(held) or 'nothing'}."
        + f" Not: {', '.join(uncertified)}." * bool(uncertified)
    )
