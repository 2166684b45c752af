"""How the commands fetch a job's files and print its whole output."""

import codecs
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from bedkeeper.api.dispatch.v1.dispatch_service_pb2 import JobFile
from bedkeeper.api.dispatch.v1.job_pb2 import Job
from bedkeeper.cli.exit_codes import INCOMPLETE
from bedkeeper.cli.job_output import TailFollower
from bedkeeper.cli.options import JobId, Json, connected, group
from bedkeeper.cli.output import print_json, printable, say, warn
from bedkeeper.errors import BedkeeperError, Incomplete, NotFound

if TYPE_CHECKING:
    from bedkeeper.client import Client

app = group()


@app.command()
def files(
    job: JobId,
    into: Annotated[Optional[Path], typer.Option(metavar="DIR", help="Save them in this folder.")] = None,
    as_json: Json = False,
) -> None:
    """List or save what a job wrote under BEDKEEPER_OUT. It waits until the hub has the files."""
    with connected() as lab:
        if not (found := lab.jobs.get(job)).HasField("ended_at") and not found.frozen:
            warn("Waiting for the job to end.")
        listed = _download(lab, found, into) if into else lab.jobs.files(found)
    if as_json:
        print_json({"files": listed})
    elif into:
        say(_saved_words(listed, into))
    else:
        # Not a table, which takes minutes over a job's 50,000 files.
        for file in (each for each in listed if not each.problem):
            say(f"{file.size:>14,}  {file.sha256[:12]}  {file.path}")
        if not listed:
            say("No files.")
    raise typer.Exit(_warn_of_missing(listed))


def save_after_job(lab: "Client", job: Job, into: Path) -> int:
    """The exit code for the files alone. It raises no error of the lab's, which would hide the job's own exit code."""
    try:
        listed = _download(lab, job, into)
    except BedkeeperError as error:
        warn(f"The files of job {job.job_id} were not all saved. {error.message}")
        return INCOMPLETE
    warn(_saved_words(listed, into))
    return _warn_of_missing(listed)


def follow_output(lab: "Client", job_id: str) -> None:
    """The bytes as they are, but on a terminal with no control characters."""
    decoder, has_printed = codecs.getincrementaldecoder("utf-8")("replace"), False
    job = lab.jobs.get(job_id)
    try:
        for chunk in lab.jobs.output(job):
            has_printed = True
            if sys.stdout.isatty():
                lines = decoder.decode(chunk).replace("\r", "").expandtabs().split("\n")
                sys.stdout.buffer.write("\n".join(map(printable, lines)).encode(sys.stdout.encoding, "replace"))
            else:
                sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    except (NotFound, Incomplete) as error:
        if has_printed:
            raise
        warn(f"{error.message} Only the end of the output is followed.")
        tail = TailFollower()
        for latest in lab.jobs.follow(job):
            for line in tail.new_lines(latest.log_tail):
                say(line.expandtabs())
        raise typer.Exit(INCOMPLETE) from error


def _download(lab: "Client", job: Job, into: Path) -> Sequence[JobFile]:
    try:
        return lab.jobs.download(job, into)
    except Incomplete as error:
        if not error.files:
            raise
        return error.files


def _saved_words(listed: Sequence[JobFile], into: Path) -> str:
    sizes = [each.size for each in listed if not each.problem]
    return f"Saved {len(sizes):,} file{'s' * (len(sizes) != 1)} ({sum(sizes):,} bytes) in {into}."


def _warn_of_missing(listed: Sequence[JobFile]) -> int:
    missing = [each for each in listed if each.problem]
    for file in missing:
        warn(f"Not copied: {file.path}{f' ({file.size:,} bytes)' if file.size else ''}. {file.problem}")
    return INCOMPLETE if missing else 0
