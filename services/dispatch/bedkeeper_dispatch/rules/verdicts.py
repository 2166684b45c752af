"""Gives each test case its verdict, or says why it has no verdict. Also looks for a run's side effects."""

from collections.abc import Sequence

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import words_of
from bedkeeper_definitions.model import Definition, Results
from bedkeeper_dispatch.rules.case_logs import logs_in
from bedkeeper_dispatch.rules.outcomes import Premises
from bedkeeper_dispatch.rules.replies import Fields, Reply, quote

_OTHER_RUN_NEXT_ACTION = (
    "These results may be another run's. Have an admin check the gateway, then submit again with --rerun."
)
_NEXT_ACTIONS = {
    api.CONDITION_RUN_COMPLETED: "The run did not complete. Read `bedkeeper job logs`, then submit again with --rerun.",
    api.CONDITION_RESULTS_CERTIFIED: (
        "It ran before this gateway's version was certified. If that is still to do, an admin runs "
        "`bedkeeper bed connect`, or `gateway connect` for a gateway that runs alone."
    ),
    api.CONDITION_REQUEST_ID_MATCHES: _OTHER_RUN_NEXT_ACTION,
    api.CONDITION_TASK_ID_MATCHES: _OTHER_RUN_NEXT_ACTION,
    api.CONDITION_DIGEST_MATCHES: _OTHER_RUN_NEXT_ACTION,
    api.CONDITION_OWN_DIRECTORY: _OTHER_RUN_NEXT_ACTION,
    api.CONDITION_PROBES_PASSED: (
        "Nothing read the build. An admin gives a device `ssh` and a build probe in the manifest. For a gateway that "
        "runs alone, they add a seat and a build probe to its definition."
    ),
    api.CONDITION_LOG_FRESH: "Its log is not known to be from this run. Submit again with --rerun.",
    api.CONDITION_END_MARKER: "Its log does not show that it finished. Read `bedkeeper job logs`.",
    api.CONDITION_KNOWN_RESULT: "The gateway gave no result that the definition knows. Read `bedkeeper job logs`.",
}
_VERDICTS = words_of(api.Verdict)


def attribution(reply: Reply, attempt: api.Attempt, fields: Results) -> dict[api.Condition.ValueType, bool]:
    """Whether these results are this attempt's, by the gateway's own account."""
    return {
        api.CONDITION_RUN_COMPLETED: reply.is_ok and reply.text(fields.channel) == fields.ready,
        api.CONDITION_REQUEST_ID_MATCHES: reply.text(fields.request_id) == attempt.request_id,
        api.CONDITION_TASK_ID_MATCHES: reply.text(fields.task_id) == attempt.task_id,
        api.CONDITION_DIGEST_MATCHES: (reply.text(fields.digest) or "").lower() == attempt.payload_digest,
        api.CONDITION_OWN_DIRECTORY: reply.text(fields.ownership) == fields.own_directory,
    }


def cases_of(
    reply: Reply, attempt: api.Attempt, fields: Results, certified: Premises, *, is_complete: bool
) -> list[api.Case]:
    shared = attribution(reply, attempt, fields)
    shared[api.CONDITION_RUN_COMPLETED] &= is_complete
    shared[api.CONDITION_RESULTS_CERTIFIED] = api.PREMISE_RESULTS_BELONG in certified
    shared[api.CONDITION_PROBES_PASSED] = attempt.probed
    return [_case(each, fields, shared, reply.evidence) for each in reply.items(fields.cases)]


def _case(case: Fields, fields: Results, shared: dict[api.Condition.ValueType, bool], evidence: str) -> api.Case:
    case_id, word = case.text(fields.case.id) or "", case.text(fields.case.result) or ""
    meaning = next((meaning for known, meaning in fields.words.items() if known.lower() == word.lower()), None)
    conditions = shared | {
        api.CONDITION_LOG_FRESH: case.at(fields.case.stale) is False,
        api.CONDITION_END_MARKER: bool(case_id)
        and _has_marker(case.text(fields.case.log), fields.end_marker + case_id),
        api.CONDITION_KNOWN_RESULT: meaning is not None,
    }
    judged = api.Case(case_id=case_id, raw_result=quote(word), evidence=evidence)
    judged.message = quote(case.text(fields.case.message) or "")
    judged.qualifiers.append(api.QUALIFIER_LOCAL_OPS_NOT_EXCLUDED)
    missing = min((condition for condition, holds in conditions.items() if not holds), default=None)
    if missing is None or meaning == "skipped":
        judged.verdict = _VERDICTS[meaning or ""]
    else:
        judged.verdict, judged.missing, judged.next_action = api.VERDICT_NO_VERDICT, missing, _NEXT_ACTIONS[missing]
        judged.qualifiers.append(api.QUALIFIER_INTEGRITY_UNPROVEN)
    return judged


def _has_marker(log: str | None, marker: str) -> bool:
    # Up to a space, or "case 1" would be vouched for by the marker of "case 12".
    return any(after[:1].isspace() for after in f"{log or ''}\n".split(marker)[1:])


def is_success(cases: Sequence[api.Case], exit_code: int | None) -> bool:
    """A runner that failed may have left out cases that it never reached."""
    verdicts = {case.verdict for case in cases}
    return not exit_code and verdicts - {api.VERDICT_SKIPPED} == {api.VERDICT_PASS}


def side_effects(
    status: Reply, results: Reply, attempt: api.Attempt, definition: Definition, earlier: Sequence[api.SideEffect] = ()
) -> list[api.SideEffect]:
    """`earlier` is what the pages before this one showed."""
    fields = definition.results
    texts = [("the runner's output", status.text(definition.status.log) or "", status.evidence)]
    # Only this run's logs count, whether or not it completed.
    if all(
        holds for name, holds in attribution(results, attempt, fields).items() if name != api.CONDITION_RUN_COMPLETED
    ):
        for case, log in zip(results.items(fields.cases), logs_in(results, fields), strict=True):
            if case.at(fields.case.stale) is False:
                texts.append((f"the log of {log.case_id}", log.log, results.evidence))
                texts += [(f"{name} of {log.case_id}", text, results.evidence) for name, text in log.sessions.items()]

    def sighting(name: str, marker: str | None) -> api.SideEffect:
        if marker is None:
            return api.SideEffect(name=name, sighting=api.SIGHTING_NOT_VISIBLE)
        for reference, text, evidence in texts:
            if marker in text:
                return api.SideEffect(
                    name=name, sighting=api.SIGHTING_MARKER_FOUND, reference=reference, evidence=evidence
                )
        return api.SideEffect(name=name, sighting=api.SIGHTING_MARKER_NOT_FOUND)

    found = {each.name: each for each in earlier if each.sighting == api.SIGHTING_MARKER_FOUND}
    return [found.get(effect.name) or sighting(effect.name, effect.marker) for effect in definition.side_effects]
