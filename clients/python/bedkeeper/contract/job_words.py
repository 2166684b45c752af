"""A job and its cases in words."""

from collections.abc import Callable, Iterator

from google.protobuf.timestamp_pb2 import Timestamp

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import word_for

_SIGHTINGS = {
    api.SIGHTING_MARKER_FOUND: "marker found in {}",
    api.SIGHTING_MARKER_NOT_FOUND: "marker not found",
}


def job_status(job: api.Job) -> str:
    """It reads no case, so a job has the same status in a list as alone."""
    if job.state != api.JOB_STATE_ENDED and not job.HasField("doubt"):
        place = f", number {job.waiter.position} in line" if job.HasField("waiter") else ""
        return word_for(api.JobState, job.state) + (", being cancelled" if job.cancelled_by else place)
    if job.outcome in (api.OUTCOME_ACCEPTED, api.OUTCOME_CHECKED):
        if job.succeeded or job.exit_code:
            return "succeeded" if job.succeeded else "failed"
        if ran_before_certification(job):
            return "ran before certification"
        # With no bad exit code, its cases may only have been skipped, or have no verdict.
        return "did not succeed"
    return word_for(api.Outcome, job.outcome).replace("_", " ") + ", disposed of" * job.HasField("disposal")


def ran_before_certification(job: api.Job) -> bool:
    """The job that certifies a gateway can have no verdict itself, however well it went."""
    shows_results_belong = api.PREMISE_RESULTS_BELONG in job.shows
    return shows_results_belong and api.PREMISE_RESULTS_BELONG in job.uncertified and not job.exit_code


def job_kind(job: api.Job) -> str:
    return word_for(api.JobKind, job.order.kind or api.JOB_KIND_RUN)


def verdict_word(case: api.Case) -> str:
    return word_for(api.Verdict, case.verdict).replace("_", " ")


def case_note(case: api.Case) -> str:
    """What there is to say beside the verdict."""
    is_plain = case.raw_result.lower() in ("pass", "fail", "skip") and case.verdict != api.VERDICT_NO_VERDICT
    return case.message if is_plain else case_words(case)


def case_words(case: api.Case) -> str:
    said = f"The gateway says {case.raw_result or 'nothing'}."
    if case.verdict != api.VERDICT_NO_VERDICT:
        return case.message or said
    if case.missing == api.CONDITION_END_MARKER and not case.raw_result:
        return "The run stopped before this case finished. Read `bedkeeper job logs`."
    if case.message:
        said = f"{said[:-1]}: {case.message.rstrip('.')}." if case.raw_result else f"{case.message.rstrip('.')}."
    return f"{said} Integrity unproven, missing: {word_for(api.Condition, case.missing)}. {case.next_action}"


def side_effect_words(effect: api.SideEffect) -> str:
    if effect.sighting == api.SIGHTING_NOT_VISIBLE:
        return f"Possible side effect, not visible to Bedkeeper: {effect.name}."
    return f"Side effect, {effect.name}: {_SIGHTINGS.get(effect.sighting, 'unknown').format(effect.reference)}."


def left_out_words(order: api.Order) -> list[str]:
    lines = [f"Left out of the bundle, and not run: {name} ({rule})." for name, rule in sorted(order.left_out.items())]
    more = order.left_out_count - len(lines)
    return [*lines, f"So were {more:,} more test files."] if more > 0 else lines


def caveats(job: api.Job) -> Iterator[str]:
    """What the verdicts do not cover."""
    if job.cases:
        yield "Local operations on the bed during the run are not excluded."
    yield from left_out_words(job.order)
    yield from map(side_effect_words, job.side_effects)
    if job.uncertified and job.attempts:
        names = ", ".join(word_for(api.Premise, each) for each in job.uncertified)
        yield f"Not certified for gateway version {job.gateway_version}: {names}."


def bed_and_disposal_words(job: api.Job, when: Callable[[Timestamp], str]) -> Iterator[str]:
    if job.HasField("waiter"):
        yield f"It waits until {when(job.waiter.deadline)} at most: {job.waiter.reason}."
    if job.HasField("kept_until"):
        yield f"{job.bed} was kept as a booking of {job.owner} until {when(job.kept_until)}, lease {job.lease_id}."
    elif job.not_kept_reason:
        yield f"{job.bed} was not kept. {job.not_kept_reason}"
    if job.HasField("disposal"):
        yield f"{job.disposal.actor} disposed of it at {when(job.disposal.at)}: {job.disposal.reason}"
