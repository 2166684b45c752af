"""How the commands follow a job and show it."""

import signal
from typing import TYPE_CHECKING

import typer

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.cli.output import clock, details, print_json, say, table, warn, when
from bedkeeper.contract.acting_words import person_words
from bedkeeper.contract.enums import word_for
from bedkeeper.contract.job_retries import NEVER_RAN
from bedkeeper.contract.job_words import bed_and_disposal_words, case_note, caveats, job_status, verdict_word

if TYPE_CHECKING:
    from bedkeeper.client import Client

_NOTHING_RAN, _UNKNOWN, _DID_NOT_SUCCEED = 1, 5, 7
_EXIT_CODES = {**dict.fromkeys(NEVER_RAN, _NOTHING_RAN), api.OUTCOME_UNKNOWN: _UNKNOWN}


class TailFollower:
    """Finds the new whole lines in each reading of the end of a runner's output."""

    def __init__(self) -> None:
        self._seen = ""

    def new_lines(self, tail: str) -> list[str]:
        whole = tail[: tail.rfind("\n") + 1]
        # Once the output is longer than its tail, the end of what was printed shows where to go on.
        printed, position = self._seen[-200:], whole.rfind(self._seen[-200:])
        start = len(self._seen) if whole.startswith(self._seen) else position + len(printed) if position >= 0 else 0
        self._seen = whole
        return whole[start:].splitlines()


class JobProgress:
    """Prints each step and each new line of the runner's output on standard error."""

    def __init__(self, job: api.Job, *, steps_printed: int = 0) -> None:
        self._job_id, self._steps, self._output = job.job_id, steps_printed, TailFollower()

    def print_changes(self, job: api.Job) -> None:
        if job.job_id != self._job_id:
            warn(
                f"Job {job.job_id} goes on in its place{' with an upgrade' * (job.order.kind == api.JOB_KIND_UPGRADE)}."
            )
            self._job_id, self._steps, self._output = job.job_id, 0, TailFollower()
        output = [f"  | {line}" for line in self._output.new_lines(job.log_tail)]
        steps = [f"{clock(step.at)}  {step.summary}" for step in job.steps[self._steps :]]
        for line in steps + output if job.state == api.JOB_STATE_RUNNING else output + steps:
            warn(line)
        self._steps = len(job.steps)


def follow_to_end(lab: "Client", job: api.Job, *, steps_printed: int = 0) -> tuple[api.Job, int]:
    """The job at its end, and the exit code. SIGINT or SIGTERM cancels it; a second one leaves it to end alone."""
    progress = JobProgress(job, steps_printed=steps_printed)
    warn(f"Job {job.job_id} on {job.bed}." if job.bed else f"Job {job.job_id} waits for a bed.")

    def wait_for_end() -> api.Job:
        for latest in lab.jobs.follow(job):
            progress.print_changes(latest)
            job.CopyFrom(latest)
        return job

    try:
        return job, exit_code(wait_for_end())
    except (KeyboardInterrupt, SystemExit) as interruption:
        lab.jobs.cancel(job)
        warn("Cancelled. Waiting for it to stop; interrupt again to leave it to stop alone.")
        code = interruption.code if isinstance(interruption, SystemExit) else 128 + signal.SIGINT
        return wait_for_end(), code if isinstance(code, int) else _DID_NOT_SUCCEED


def exit_code(job: api.Job) -> int:
    return 0 if job.succeeded else _EXIT_CODES.get(job.outcome, _DID_NOT_SUCCEED)


def finish(job: api.Job, code: int, *, as_json: bool) -> typer.Exit:
    if as_json:
        print_json(job)
    else:
        show_result(job)
    return typer.Exit(code)


def show_status(job: api.Job) -> None:
    details(
        ("job", f"{job.job_id}, {word_for(api.JobKind, job.order.kind)} by {person_words(job.owner, job.acted_by)}"),
        ("started", when(job.created_at)),
        ("executor", f"doc:{job.executor}@{job.definition_digest[:12]}" if job.definition_digest else job.executor),
        ("run", job.run_id),
        ("lease", job.lease_id),
        ("trace", job.trace_id),
    )
    say()
    table(("time", "step", "evidence"), [(clock(step.at), step.summary, step.evidence[:12]) for step in job.steps])
    say()
    show_result(job)


def show_result(job: api.Job) -> None:
    table(("verdict", "case", "note"), ((verdict_word(case), case.case_id, case_note(case)) for case in job.cases))
    status = f"{job.bed or 'The job'}: {job_status(job)}. {job.reason}".strip()
    for line in (*caveats(job), status, *bed_and_disposal_words(job, when)):
        say(line)
    if step := _next_step(job):
        say(f"Next: {step}")


def _next_step(job: api.Job) -> str:
    if job.next_job_id:
        return f"`bedkeeper job status {job.next_job_id}`, which has taken its place."
    if job.state == api.JOB_STATE_ENDED and job.outcome in NEVER_RAN:
        return f"nothing ran. Put the cause right, then `bedkeeper job retry {job.job_id}`."
    return job.doubt.next_action
