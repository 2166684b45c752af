"""The commands that read a job, stop it and settle it."""

import sys
import time
from datetime import timedelta
from itertools import chain, islice
from typing import Annotated

import typer

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.cli import gateways, job_files, job_start
from bedkeeper.cli.job_output import JobProgress, exit_code, finish, show_status
from bedkeeper.cli.job_start import Junit
from bedkeeper.cli.leases import OfUser
from bedkeeper.cli.options import JobId, Json, Limit, Reason, connected, group
from bedkeeper.cli.output import clock, print_json, say, table
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.job_words import job_status
from bedkeeper.errors import InvalidArgument
from bedkeeper.resources.junit import write_junit

app = group("Run tests on a bed through its gateway, and settle what is unknown.")
app.add_typer(job_start.app)
app.add_typer(job_files.app)
app.add_typer(gateways.job_commands)

_READ_WITHIN, _POLL_INTERVAL = timedelta(seconds=30), timedelta(milliseconds=200)


@app.command("list")
def list_jobs(
    bed: Annotated[str, typer.Argument(metavar="BED", help="Only this bed's.", show_default=False)] = "",
    user: OfUser = "",
    only_open: Annotated[bool, typer.Option("--open", help="Only those that have not ended.")] = False,
    lease: Annotated[
        str,
        typer.Option(
            "--lease", metavar="LEASE", help="Those under this lease, your colleagues' too.", show_default=False
        ),
    ] = "",
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List your jobs, newest first. An admin sees everyone's."""
    with connected() as lab:
        lease_id = lease and lab.leases.id_of(lease)
        jobs = list(islice(lab.jobs.all(owner=user, bed=bed, only_open=only_open, lease_id=lease_id), limit))
    if as_json:
        print_json({"jobs": jobs})
        return
    rows = [
        (
            j.job_id,
            clock(j.created_at),
            person_words(j.owner, j.acted_by),
            j.bed,
            word_for(api.JobKind, j.order.kind),
            job_status(j),
        )
        for j in jobs
    ]
    table(("id", "time", "owner", "bed", "kind", "outcome"), rows, if_empty="No jobs.")


@app.command()
def status(
    job: JobId,
    follow: Annotated[bool, typer.Option("--follow", help="Wait for its end, and exit as `submit` would.")] = False,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Show a job's steps, its verdicts, and the evidence behind them."""
    with connected() as lab:
        found = lab.jobs.get(job)
        if follow:
            progress = JobProgress(found)
            for latest in lab.jobs.follow(job):
                progress.print_changes(found := latest)
        if junit:
            write_junit(junit, found, lab.jobs.report(found))
    if follow:
        raise finish(found, exit_code(found), as_json=as_json)
    if as_json:
        print_json(found)
    else:
        show_status(found)


@app.command()
def logs(
    job: JobId,
    case: Annotated[str, typer.Option(metavar="TEXT", help="Only cases whose id holds this.", show_default=False)] = "",
    follow: Annotated[
        bool, typer.Option("--follow", help="Print the runner's whole output instead, as it comes, until it ends.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print each case's log, and the end of the runner's output."""
    if follow and (case or as_json):
        raise InvalidArgument("--follow prints the runner's output as it is, so it takes no --case and no --json.")
    with connected() as lab:
        if follow:
            job_files.follow_output(lab, job)
            return
        found = lab.jobs.logs(job)
    cases = [each for each in found.cases if case in each.case_id]
    if as_json:
        print_json({"log_tail": found.log_tail, "cases": cases})
        return
    texts = (
        (f"{each.case_id} {name}", text) for each in cases for name, text in {"": each.log, **each.sessions}.items()
    )
    for title, text in chain(texts, [] if case else [("the runner's output", found.log_tail)]):
        for line in (f"== {title.strip()}", *text.expandtabs().splitlines()):
            say(line)


@app.command()
def evidence(job: JobId, digest: Annotated[str, typer.Argument(metavar="DIGEST")]) -> None:
    """Print a gateway's reply exactly as it came."""
    with connected() as lab:
        content = lab.jobs.evidence(job, digest)
    if sys.stdout.isatty():
        say(content.decode(errors="replace"))
    else:
        sys.stdout.buffer.write(content)


@app.command()
def cancel(job: JobId, as_json: Json = False) -> None:
    """Withdraw a job or stop its runner, and wait until that is confirmed."""
    with connected() as lab:
        raise finish(
            found := lab.jobs.wait(lab.jobs.cancel(job)), exit_code(found) if found.frozen else 0, as_json=as_json
        )


@app.command()
def resume(job: JobId, as_json: Json = False) -> None:
    """Read an unknown job's gateway again now, and follow the job if that settles it. It never submits."""
    with connected() as lab:
        found, deadline = lab.jobs.resume(job), time.monotonic() + _READ_WITHIN.total_seconds()
        asked = found.version
        while found.frozen and not found.doubt.needs_admin and found.version == asked and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL.total_seconds())
            found = lab.jobs.get(found)
        raise finish(found := lab.jobs.wait(found), exit_code(found), as_json=as_json)


@app.command()
def dispose(
    job: JobId,
    reason: Reason,
    force: Annotated[bool, typer.Option("--force", help="Although its runner is known to live.")] = False,
    as_json: Json = False,
) -> None:
    """Settle an unknown by hand, after checking the bed. It unpins and thaws the bed. For admins."""
    with connected() as lab:
        raise finish(lab.jobs.wait(lab.jobs.dispose(job, reason, force=force)), 0, as_json=as_json)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="At least 7d.")], as_json: Json = False
) -> None:
    """Delete old evidence, files and bundles. The jobs stay, with their steps and verdicts. For admins."""
    with connected() as lab:
        deleted = lab.jobs.prune(older_than)
    if as_json:
        print_json(deleted)
    else:
        say(f"Replies deleted: {deleted.replies_deleted:,}. Bundles deleted: {deleted.bundles_deleted:,}.")
        say(f"Jobs whose files were deleted: {deleted.job_folders_deleted:,}.")
