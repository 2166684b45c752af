"""A job and its cases in words."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import word_for

_SIGHTINGS = {
    api.SIGHTING_MARKER_FOUND: "marker found in {}",
    api.SIGHTING_MARKER_NOT_FOUND: "marker not found",
    api.SIGHTING_NOT_VISIBLE: "declared by the executor, not visible",
}


def job_status(job: api.Job) -> str:
    outcome = word_for(api.Outcome, job.outcome).replace("_", " ")
    if job.state == api.JOB_STATE_ENDED or job.HasField("doubt"):
        return outcome + (", disposed of" if job.HasField("disposal") else ", succeeded" if job.succeeded else "")
    place = f", number {job.waiter.position} in line" if job.HasField("waiter") else ""
    return word_for(api.JobState, job.state) + (", being cancelled" if job.cancelled_by else place)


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
    return f"Side effect, {effect.name}: {_SIGHTINGS.get(effect.sighting, 'unknown').format(effect.reference)}."


def left_out_words(order: api.Order) -> list[str]:
    lines = [f"Left out of the bundle, and not run: {name} ({rule})." for name, rule in sorted(order.left_out.items())]
    more = order.left_out_count - len(lines)
    return [*lines, f"So were {more:,} more test files."] if more > 0 else lines
