"""RUNNING: reads a task's status until it ends, stops it if it must, and judges its results."""

from collections import Counter
from contextlib import nullcontext
from datetime import UTC, timedelta

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.assignment_service_pb2 import GetLoginChangesRequest
from bedkeeper.contract.durations import format_duration
from bedkeeper.contract.enums import word_for
from bedkeeper_common.telemetry import untraced
from bedkeeper_definitions.model import Results
from bedkeeper_dispatch.claimed_job import ClaimedJob, FailureStreak
from bedkeeper_dispatch.phases import upgrading
from bedkeeper_dispatch.phases.collecting import Collected, collect
from bedkeeper_dispatch.rules import lifecycle, rights, verdicts
from bedkeeper_dispatch.rules.logins import withhold_verdicts
from bedkeeper_dispatch.rules.replies import Reply, quote

_MAX_LOG_TAIL = 32 * 1024
_MAX_CAUSE = 1000
_SLOWEST, _QUICKEST = 2, 0.1


async def poll(claimed: ClaimedJob) -> None:
    job, record, definition, attempt = claimed.job, claimed.record, claimed.definition, claimed.job.attempts[-1]
    # Read the lease before the status: if it had ended and the run has not, the run has outlived the lease.
    with untraced():
        lease, elapsed = await claimed.lease(), await claimed.deps.store.now() - attempt.committed_at.ToDatetime(UTC)
        status = await claimed.call(definition.status, task_id=attempt.task_id)
    if rights.has_lost_share(job, lease) and not job.cancelled_by and not job.doubt.needs_admin:
        await claimed.deps.store.wake(job.job_id, lease.holder or "its lease's holder")
        claimed.add_step(f"The lease is no longer shared with {job.owner}.")
        await claimed.save()
    state, before = lifecycle.run_state(status, definition.status), record.SerializeToString()
    is_bounded = job.order.kind == api.JOB_KIND_RUN and "time_limit_s" in definition.submit.sources
    is_late = state == "running" or (state is not None and not is_bounded)
    # Check for disturbances after reading the status, so that the check covers all of a run that has ended.
    if not job.doubt.needs_admin:
        with untraced():
            cause = lifecycle.lease_loss(lease, record, may_have_run_past_expiry=is_late) or await claimed.disturbance()
        if cause:
            claimed.mark_unknown(cause, needs_admin=True)
    record.runner_lives = state == "running"
    job.log_tail = (status.text(definition.status.log) or job.log_tail)[-_MAX_LOG_TAIL:]
    is_overtime = definition.can_limit_time and elapsed >= attempt.time_limit.ToTimedelta()

    if state is None:
        _handle_unreadable_status(claimed, status)
    elif state == "running":
        claimed.failures = FailureStreak()
        await _handle_running(claimed, status, elapsed, must_stop=is_overtime or bool(job.cancelled_by))
    elif job.order.kind in lifecycle.CHANGES:
        if not (definition.change and definition.change.has_cases) or await _collect(claimed, status, state):
            _note_exit(claimed, status)
            await upgrading.finish(claimed, status, state)
    else:
        await _finish_run(
            claimed, status, "timed_out" if state == "cancelled" and is_overtime and not job.cancelled_by else state
        )
    if record.SerializeToString() != before:
        with untraced() if state == "running" else nullcontext():
            await claimed.save()


def _handle_unreadable_status(claimed: ClaimedJob, status: Reply) -> None:
    claimed.failures.add()
    if claimed.failures.has_lasted(claimed.deps.timing.unknown_after):
        word = f"The gateway gives it the state {quote(status.at(claimed.definition.status.state))}."
        claimed.mark_unknown(f"Nobody knows whether the runner still runs. {status.error or word}", status.evidence)
        claimed.back_off()
    else:
        claimed.postpone(1)


async def _handle_running(claimed: ClaimedJob, status: Reply, elapsed: timedelta, *, must_stop: bool) -> None:
    job, cancel, timing = claimed.job, claimed.definition.cancel, claimed.deps.timing
    # A long run gives thousands of "still running" replies. Keep only the latest.
    if claimed.last_status_evidence not in ("", status.evidence, *(step.evidence for step in job.steps)):
        with untraced():
            await claimed.deps.store.drop_evidence(job.job_id, claimed.last_status_evidence, claimed.claim)
    claimed.last_status_evidence = status.evidence
    claimed.postpone(min(max(elapsed / timing.poll_interval / 10, _QUICKEST), _SLOWEST))
    if must_stop and cancel and job.order.kind == api.JOB_KIND_RUN:
        asked = await claimed.call(cancel, task_id=job.attempts[-1].task_id)
        claimed.add_step("Asked the gateway to stop the runner.", asked.evidence)
        claimed.stopping.add()
        if claimed.stopping.has_lasted(timing.unknown_after):
            claimed.mark_unknown("The runner was asked to stop, and has not.", asked.evidence)
            claimed.back_off()
        return
    if must_stop:
        claimed.add_step("This cannot be stopped, so it is followed to its end.")
    if job.HasField("doubt"):
        claimed.clear_unknown(api.OUTCOME_ACCEPTED, "The runner is running.")


async def _collect(claimed: ClaimedJob, status: Reply, state: str) -> Collected | None:
    """Reads the results and judges their cases. None if they are to be read again later."""
    job = claimed.job
    found = await collect(claimed, status, is_complete=state == "done" and not job.doubt.needs_admin)
    if not found.reply.is_ok:
        claimed.failures.add()
        if not claimed.failures.has_lasted(claimed.deps.timing.unknown_after):
            claimed.postpone(1)
            return None
    for case in found.cases:
        if job.doubt.needs_admin and case.verdict == api.VERDICT_NO_VERDICT:
            case.next_action = f"{job.reason} {job.doubt.next_action}"
    del job.cases[:]  # An upgrade's end may be repeated after a crash, with these already stored.
    job.cases.extend(found.cases)
    _note_exit(claimed, status)
    return found


async def _finish_run(claimed: ClaimedJob, status: Reply, state: str) -> None:
    job, definition, attempt = claimed.job, claimed.definition, claimed.job.attempts[-1]
    if (found := await _collect(claimed, status, state)) is None:
        return
    withheld = await _withhold_for_changed_logins(claimed)
    results, is_undisturbed = found.reply, state == "done" and not job.doubt.needs_admin
    job.side_effects.extend(found.side_effects)
    if is_undisturbed and found.is_ours and job.cases:
        job.shows.append(api.PREMISE_RESULTS_BELONG)
    job.succeeded = is_undisturbed and verdicts.is_success(job.cases, job.exit_code)

    if state == "lost":
        claimed.mark_unknown(
            "The runner died in mid-run, so nobody knows how it left the bed.", status.evidence, needs_admin=True
        )
        claimed.conclude(api.OUTCOME_UNKNOWN, "Collected what it left.", results.evidence)
    elif state == "cancelled":
        claimed.conclude(api.OUTCOME_CANCELLED, "The runner was stopped.", results.evidence)
    elif state == "timed_out":
        limit = format_duration(attempt.time_limit.ToTimedelta(), parts=2)
        which = f"the job's limit was {limit}" if definition.can_limit_time else "the limit is the gateway's own"
        claimed.conclude(api.OUTCOME_TIMED_OUT, f"The runner was stopped for its time; {which}.", results.evidence)
    elif cause := _why_not_installed(results, attempt, definition.results):
        attempt.outcome, attempt.stage = api.OUTCOME_TARGET_REJECTED, "packages"
        job.ClearField("exit_code")
        why = f"The packages of requirements.txt could not be installed, so no test ran. {cause}"
        claimed.conclude(api.OUTCOME_TARGET_REJECTED, why, results.evidence)
    else:
        summary = f"{_summarize_cases(job, results, definition.results.channel)} {withheld}".strip()
        claimed.conclude(api.OUTCOME_ACCEPTED, summary, results.evidence)


async def _withhold_for_changed_logins(claimed: ClaimedJob) -> str:
    deps, record = claimed.deps, claimed.record
    if not record.endpoints:
        return ""
    request = GetLoginChangesRequest(paths=record.endpoints, after_version=record.endpoints_version)
    found = await deps.inventory.read(deps.assignment_api.GetLoginChanges, request, claimed.caller)
    return withhold_verdicts(claimed.job.cases, record.endpoints, found.changes)


def _why_not_installed(results: Reply, attempt: api.Attempt, fields: Results) -> str:
    is_ours = verdicts.attribution(results, attempt, fields) | {api.CONDITION_RUN_COMPLETED: results.is_ok}
    is_so = all(is_ours.values()) and fields.not_installed and results.text(fields.channel) == fields.not_installed
    return (results.text(fields.cause) or "See its log.")[:_MAX_CAUSE] if is_so else ""


def _summarize_cases(job: api.Job, results: Reply, channel: str) -> str:
    counts = Counter(word_for(api.Verdict, case.verdict).replace("_", " ") for case in job.cases)
    if counts:
        code = (
            f" The runner exited with {job.exit_code}."
            if job.exit_code and not counts.keys() - {"pass", "skipped"}
            else ""
        )
        return f"It ran: {', '.join(f'{count} {word}' for word, count in counts.items())}.{code}"
    why = results.error or f"Its report is empty or missing (the gateway says {quote(results.at(channel))})."
    return f"It ran, and gave no cases. {why} See `bedkeeper job logs {job.job_id}`."


def _note_exit(claimed: ClaimedJob, status: Reply) -> None:
    if (code := status.number(claimed.definition.status.exit_code)) is not None:
        claimed.job.exit_code = int(code)
    claimed.add_step(f"The task has ended as {quote(status.at(claimed.definition.status.state))}.", status.evidence)
