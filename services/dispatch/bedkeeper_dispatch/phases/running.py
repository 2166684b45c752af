"""RUNNING: reads a task's status until it ends, stops it if it must, and judges its results."""

from collections import Counter
from datetime import UTC, timedelta

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.enums import word_for
from bedkeeper_dispatch.claimed_job import Course, Streak
from bedkeeper_dispatch.phases import upgrading
from bedkeeper_dispatch.rules import lifecycle, verdicts
from bedkeeper_dispatch.rules.replies import Reply, quote

_LONGEST_TAIL = 32 * 1024
_SLOWEST, _QUICKEST = 2, 0.2


async def follow(course: Course) -> None:
    job, record, definition, attempt = course.job, course.record, course.definition, course.job.attempts[-1]
    # In this order, a lease that has ended and a run that has not are known to have been so at one moment.
    lease, elapsed = await course.lease(), await course.others.store.now() - attempt.committed_at.ToDatetime(UTC)
    status = await course.call(definition.status, task_id=attempt.task_id)
    state, before = lifecycle.run_state(status, definition.status), record.SerializeToString()
    is_bounded = job.order.kind == api.JOB_KIND_RUN and "time_limit_s" in definition.submit.sources
    is_late = state == "running" or (state is not None and not is_bounded)
    # After the status, so that a run that has ended is checked to its last moment.
    if not job.doubt.needs_admin and (
        cause := lifecycle.lease_loss(lease, record, may_have_run_past_expiry=is_late) or await course.disturbance()
    ):
        course.doubt(cause, needs_admin=True)
    record.runner_lives = state == "running"
    job.log_tail = (status.text(definition.status.log) or job.log_tail)[-_LONGEST_TAIL:]
    is_overtime = definition.can_limit_time and elapsed >= attempt.time_limit.ToTimedelta()

    if state is None:
        _note_silence(course, status)
    elif state == "running":
        course.failures = Streak()
        await _let_run(course, status, elapsed, must_stop=is_overtime or bool(job.cancelled_by))
    elif job.order.kind == api.JOB_KIND_UPGRADE:
        if not (definition.change and definition.change.has_cases) or await _collect(course, status, state):
            _note_exit(course, status)
            await upgrading.finish(course, status, state)
    else:
        await _finish_run(
            course, status, "timed_out" if state == "cancelled" and is_overtime and not job.cancelled_by else state
        )
    if record.SerializeToString() != before:
        await course.save()


def _note_silence(course: Course, status: Reply) -> None:
    course.failures.add()
    if course.failures.outlasts(course.others.pace.patience):
        word = f"The gateway gives it the state {quote(status.at(course.definition.status.state))}."
        course.doubt(f"Nobody knows whether the runner still runs. {status.trouble or word}", status.evidence)
        course.back_off()
    else:
        course.postpone(1)


async def _let_run(course: Course, status: Reply, elapsed: timedelta, *, must_stop: bool) -> None:
    job, cancel, pace = course.job, course.definition.cancel, course.others.pace
    # A long run's thousands of "still running" are kept only while each is the latest.
    if course.last_status not in ("", status.evidence, *(step.evidence for step in job.steps)):
        await course.others.store.drop_evidence(job.job_id, course.last_status, course.claim)
    course.last_status = status.evidence
    course.postpone(min(max(elapsed / pace.read_every / 10, _QUICKEST), _SLOWEST))
    if must_stop and cancel and job.order.kind == api.JOB_KIND_RUN:
        asked = await course.call(cancel, task_id=job.attempts[-1].task_id)
        course.note("Asked the gateway to stop the runner.", asked.evidence)
        course.stopping.add()
        if course.stopping.outlasts(pace.patience):
            course.doubt("The runner was asked to stop, and has not.", asked.evidence)
            course.back_off()
        return
    if must_stop:
        course.note("This cannot be stopped, so it is followed to its end.")
    if job.HasField("doubt"):
        course.clear_doubt(api.OUTCOME_ACCEPTED, "The runner is running.")


async def _collect(course: Course, status: Reply, state: str) -> Reply | None:
    """Reads the results and judges their cases. None if they are to be read again later."""
    job, definition, attempt = course.job, course.definition, course.job.attempts[-1]
    results = await course.call(definition.results, task_id=attempt.task_id)
    if not results.is_ok:
        course.failures.add()
        if not course.failures.outlasts(course.others.pace.patience):
            course.postpone(1)
            return None
    is_undisturbed = state == "done" and not job.doubt.needs_admin
    cases = verdicts.cases_of(
        results, attempt, definition.results, course.certified_for(results), is_complete=is_undisturbed
    )
    for case in cases:
        if job.doubt.needs_admin and case.verdict == api.VERDICT_NO_VERDICT:
            case.next_action = f"{job.reason} {job.doubt.next_action}"
    del job.cases[:]  # An upgrade's end may be begun again after these were stored.
    job.cases.extend(cases)
    course.record.results_evidence = results.evidence
    _note_exit(course, status)
    return results


async def _finish_run(course: Course, status: Reply, state: str) -> None:
    job, definition, attempt = course.job, course.definition, course.job.attempts[-1]
    if (results := await _collect(course, status, state)) is None:
        return
    is_undisturbed = state == "done" and not job.doubt.needs_admin
    job.side_effects.extend(verdicts.side_effects(status, results, attempt, definition))
    is_ours = all(verdicts.attribution(results, attempt, definition.results).values())
    if is_undisturbed and is_ours and job.cases and results.version == job.gateway_version:
        job.shows.append(api.PREMISE_RESULTS_BELONG)
    job.succeeded = is_undisturbed and verdicts.is_success(job.cases, job.exit_code)

    if state == "lost":
        course.doubt(
            "The runner died in mid-run, so nobody knows how it left the bed.", status.evidence, needs_admin=True
        )
        course.conclude(api.OUTCOME_UNKNOWN, "Collected what it left.", results.evidence)
    elif state == "cancelled":
        course.conclude(api.OUTCOME_CANCELLED, "The runner was stopped.", results.evidence)
    elif state == "timed_out":
        limit = format_duration(attempt.time_limit.ToTimedelta(), parts=2)
        which = f"the job's limit was {limit}" if definition.can_limit_time else "the limit is the gateway's own"
        course.conclude(api.OUTCOME_TIMED_OUT, f"The runner was stopped for its time; {which}.", results.evidence)
    else:
        course.conclude(api.OUTCOME_ACCEPTED, _tally(job, results, definition.results.channel), results.evidence)


def _tally(job: api.Job, results: Reply, channel: str) -> str:
    counts = Counter(word_for(api.Verdict, case.verdict).replace("_", " ") for case in job.cases)
    if counts:
        code = (
            f" The runner exited with {job.exit_code}."
            if job.exit_code and not counts.keys() - {"pass", "skipped"}
            else ""
        )
        return f"It ran: {', '.join(f'{count} {word}' for word, count in counts.items())}.{code}"
    why = results.trouble or f"The gateway's word for its results is {quote(results.at(channel))}."
    return f"It ran, and gave no cases. {why} See `bedkeeper job logs {job.job_id}`."


def _note_exit(course: Course, status: Reply) -> None:
    if (code := status.number(course.definition.status.exit_code)) is not None:
        course.job.exit_code = int(code)
    course.note(f"The task has ended as {quote(status.at(course.definition.status.state))}.", status.evidence)
