"""The commands that start a job: `job submit`, `job precheck`, `job retry`, `observe`, `upgrade` and `change`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.api.leases.v1.lease_pb2 import TERM_BOOKING
from bedkeeper.cli import wording
from bedkeeper.cli.booking_options import (
    BookingFlags,
    KeepOnFailure,
    Parameters,
    Progress,
    Wait,
    exit_on_termination,
    parameters_of,
    with_booking_flags,
)
from bedkeeper.cli.job_files import save_after_job
from bedkeeper.cli.job_output import finish, follow_to_end, show_result
from bedkeeper.cli.options import BedName, CommandWithDashes, JobId, Json, RequestId, connected, group
from bedkeeper.cli.output import print_json, say
from bedkeeper.contract.json_form import json_form
from bedkeeper.contract.keys import bed_prefix
from bedkeeper.errors import InvalidArgument
from bedkeeper.resources.junit import write_junit

if TYPE_CHECKING:
    from bedkeeper.client import Client

top = group()
app = group()

Run = Annotated[Optional[str], typer.Option("--run", metavar="RUN", help="Use this booking: its run's id, or its bed.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id, and leave it to wait and run alone.")]
Files = Annotated[Optional[Path], typer.Option(metavar="DIR", help="Save what it writes under BEDKEEPER_OUT here.")]
Image = Annotated[
    Optional[Path], typer.Option(metavar="FILE", help="Copy this file to the devices, as the change's $image.")
]
ChangeParameters = Annotated[
    Optional[list[str]], typer.Option("--param", metavar="K=V", help="A parameter of the change.")
]
Junit = Annotated[Optional[Path], typer.Option(metavar="FILE", help="Write the verdicts as JUnit XML.")]


@app.command(cls=CommandWithDashes)
@with_booking_flags
def submit(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A folder of tests, one test file, or an archive.")],
    flags: BookingFlags,
    run: Run = None,
    time_limit: Annotated[Optional[str], typer.Option(metavar="DURATION", help="[default: 1h]")] = None,
    param: Parameters = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Run bytes that this booking has run before.")] = False,
    keep_on_failure: KeepOnFailure = None,
    image: Annotated[Optional[Path], typer.Option(metavar="FILE", help="What --allow-upgrade installs.")] = None,
    detach: Detach = False,
    junit: Junit = None,
    files: Files = None,
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Run tests on a bed through its gateway, at most once. Words after -- go to the runner."""
    _check_junit(junit, detach=detach)
    _check_files(files, detach=detach)
    exit_on_termination()
    with connected() as lab:
        job = lab.jobs.submit(
            path,
            flags.bed,
            run=run,
            arguments=context.meta["after_dashes"],
            parameters=parameters_of(param),
            time_limit=time_limit,
            rerun=rerun,
            keep_on_failure=keep_on_failure,
            image=image,
            detach=detach,
            request_id=request_id,
            **flags.options,
        )
        raise follow_or_detach(lab, job, detach=detach, junit=junit, files=files, as_json=as_json)


@app.command()
@with_booking_flags
def precheck(flags: BookingFlags, run: Run = None, as_json: Json = False) -> None:
    """Probe a bed as a job would, and submit nothing."""
    exit_on_termination()
    with connected() as lab:
        raise follow_or_detach(lab, lab.jobs.precheck(flags.bed, run=run, **flags.options), as_json=as_json)


@app.command()
def retry(
    job: JobId, detach: Detach = False, junit: Junit = None, request_id: RequestId = "", as_json: Json = False
) -> None:
    """Make a further attempt at a job that cannot have run."""
    _check_junit(junit, detach=detach)
    exit_on_termination()
    with connected() as lab:
        raise follow_or_detach(
            lab, lab.jobs.retry(job, request_id=request_id), detach=detach, junit=junit, as_json=as_json
        )


@top.command()
def observe(bed: BedName, wait: Wait = None, as_json: Json = False) -> None:
    """Read a bed's builds and addresses from its devices, and show them beside the declared ones."""
    exit_on_termination()
    with connected() as lab:
        name, run = bed_or_own_run(lab, bed)
        job, code = follow_to_end(lab, lab.jobs.observe(name, run=run, wait=wait, on_wait=Progress()))
        devices = [each for each in lab.bed(bed).facts.devices if each.name in {r.device for r in job.readings}]
    if as_json:
        drift = any(each.observed_build.drift or each.observed_addresses.drift for each in devices)
        print_json(json_form(job) | {"devices": devices, "drift": drift})
    elif job.succeeded:
        wording.observations_table(devices)
    else:
        show_result(job)
    raise typer.Exit(code)


@top.command()
def upgrade(
    bed: BedName,
    build: Annotated[str, typer.Option(metavar="B", help="The build to install.")],
    change: Annotated[
        str, typer.Option(metavar="CLASS", help="Another approved class of change.", show_default=False)
    ] = "",
    image: Image = None,
    param: ChangeParameters = None,
    wait: Wait = None,
    detach: Detach = False,
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Install a build, at most once, and observe the result."""
    exit_on_termination()
    with connected() as lab:
        name, run = bed_or_own_run(lab, bed)
        job = lab.jobs.upgrade(
            name,
            run=run,
            build=build,
            change=change,
            image=image,
            parameters=parameters_of(param),
            wait=wait,
            on_wait=Progress(),
            detach=detach,
            request_id=request_id,
        )
        raise follow_or_detach(lab, job, detach=detach, as_json=as_json)


@top.command()
def change(
    bed: BedName,
    name: Annotated[str, typer.Argument(metavar="CLASS", help="A class of change that an admin has approved.")],
    param: ChangeParameters = None,
    image: Image = None,
    wait: Wait = None,
    detach: Detach = False,
    request_id: RequestId = "",
    as_json: Json = False,
) -> None:
    """Apply an approved change that installs no build, at most once."""
    exit_on_termination()
    with connected() as lab:
        bed_name, run = bed_or_own_run(lab, bed)
        job = lab.jobs.change(
            bed_name,
            name,
            run=run,
            parameters=parameters_of(param),
            image=image,
            wait=wait,
            on_wait=Progress(),
            detach=detach,
            request_id=request_id,
        )
        raise follow_or_detach(lab, job, detach=detach, as_json=as_json)


def bed_or_own_run(lab: "Client", bed: str) -> tuple[Optional[str], Optional[str]]:
    """The bed, or else the run of the booking of it that the caller holds or has a share of."""
    runs = [
        each.run_id
        for each in lab.leases.live(mine=True, with_shared=True, key_prefix=bed_prefix(bed))
        if each.term == TERM_BOOKING
    ]
    return (None, runs[0]) if len(runs) == 1 else (bed, None)


def follow_or_detach(
    lab: "Client",
    job: Job,
    *,
    detach: bool = False,
    junit: Optional[Path] = None,
    files: Optional[Path] = None,
    as_json: bool,
) -> typer.Exit:
    if detach and as_json:
        print_json(job)
    elif detach:
        say(job.job_id)
    else:
        job, code = follow_to_end(lab, job, steps_printed=max(len(job.steps) - 1, 0) if job.attempts else 0)
        if junit:
            write_junit(junit, job, lab.jobs.report(job))
        finish(job, code, as_json=as_json)
        # After the verdicts, which a large file must not hold up.
        files_code = save_after_job(lab, job, files) if files else 0
        return typer.Exit(code or files_code)
    return typer.Exit()


def _check_junit(junit: Optional[Path], *, detach: bool) -> None:
    """Before the job, and so that an older run's report is never taken for this one's."""
    if junit and detach:
        raise InvalidArgument("A detached job has no verdicts yet. Use `bedkeeper job status --follow --junit`.")
    if junit:
        write_junit(junit, Job(reason="The job was not started, or not followed to its end."), [])


def _check_files(files: Optional[Path], *, detach: bool) -> None:
    if files and detach:
        raise InvalidArgument("A detached job has no files yet. Use `bedkeeper job files JOB --into DIR`.")
    if files:
        from bedkeeper.resources.job_files import make_folder

        make_folder(files)
