"""Decides whether a job ran, from the gateway's answer to its submit or to a later query."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import word_for
from bedkeeper_definitions.model import Definition, Receipt, Reconciliation
from bedkeeper_dispatch.rules.replies import Reply, quote

Premises: TypeAlias = Collection[api.Premise.ValueType]

_MAX_TASK_ID_LENGTH = 1000


@dataclass(frozen=True)
class Conclusion:
    outcome: api.Outcome.ValueType
    reason: str
    stage: str = ""
    task_id: str = ""
    # For an unknown: no later answer could make it known.
    is_final: bool = False


def after_submit(reply: Reply, attempt: api.Attempt, definition: Definition, certified: Premises) -> Conclusion:
    fields = definition.receipt
    if reply.is_certainly_unsent:
        return Conclusion(api.OUTCOME_NOT_SENT, reply.error)
    if not reply.evidence:
        return Conclusion(api.OUTCOME_RECEIPT_MISSING, f"{reply.error} It is not sent again.")
    if reply.is_ok:
        return _started(reply, fields, attempt)
    if reply.at(fields.reached_device) is True:
        return _unknown(f"The submit was refused after it had reached a device. {reply.error}", is_final=True)
    if reply.at(fields.request_id) not in (None, attempt.request_id):
        return _unknown("The refusal is about another request id.")
    return _refused(reply, fields, definition, certified, reply.error)


def after_query(reply: Reply, attempt: api.Attempt, definition: Definition, certified: Premises) -> Conclusion | None:
    """None means: ask again. `reply` is ok."""
    fields = definition.reconciliation
    if reply.at(fields.found) is False:
        return _not_found(reply, attempt, definition, certified)
    if reply.at(fields.found) is not True:
        return _unknown("The gateway does not say whether it has a record of the request.")
    # Go by the state, because the reached-device flag is also false while a request is being admitted.
    state = fields.states.get(reply.text(fields.state) or "")
    if state == "admitting":
        return None
    if state == "started":
        return _started(reply, fields, attempt)
    if state is None:
        return _unknown(f"The gateway's record has a state that means nothing here: {quote(reply.at(fields.state))}.")
    # A restored journal may hold the record as it was before the runner started.
    if problem := _wrong_echo(reply, fields, attempt) or _other_journal(reply, fields, attempt):
        return _unknown(problem)
    if state == "refused":
        return _refused(reply, fields, definition, certified, "So says the gateway's record.")
    if reply.at(fields.reached_device) is not False:
        return _unknown("The gateway's record says that it never started, but not that no device was reached.")
    never = "The gateway's record says that the runner never started."
    return _proof(Conclusion(api.OUTCOME_PROVEN_NOT_EXECUTED, never), certified, api.PREMISE_REQUESTS_RECORDED)


def is_refusal_before_device(reply: Reply, fields: Receipt | Reconciliation, definition: Definition) -> bool:
    is_mapped = definition.receipt.stages.get(reply.text(fields.stage) or "") == "target_rejected"
    return is_mapped and reply.at(fields.reached_device) is False


def _started(reply: Reply, fields: Receipt | Reconciliation, attempt: api.Attempt) -> Conclusion:
    task_id = reply.text(fields.task_id) or ""
    if problem := _wrong_echo(reply, fields, attempt):
        return _unknown(problem)
    if not 0 < len(task_id) <= _MAX_TASK_ID_LENGTH:
        return _unknown("The gateway's answer has no task id.")
    who = "Reconciled: by its record, the gateway" if isinstance(fields, Reconciliation) else "The gateway"
    return Conclusion(api.OUTCOME_ACCEPTED, f"{who} started it as task {task_id}.", task_id=task_id)


def _refused(
    reply: Reply, fields: Receipt | Reconciliation, definition: Definition, certified: Premises, detail: str
) -> Conclusion:
    stage, flag = quote(reply.at(fields.stage)), quote(reply.at(fields.reached_device))
    if not is_refusal_before_device(reply, fields, definition):
        return _unknown(f"A refusal with the stage {stage} and the reached-device flag {flag} proves nothing. {detail}")
    refused = Conclusion(api.OUTCOME_TARGET_REJECTED, f"Refused before the device, at {stage}. {detail}", stage=stage)
    return _proof(refused, certified, api.PREMISE_REQUESTS_RECORDED)


def _not_found(reply: Reply, attempt: api.Attempt, definition: Definition, certified: Premises) -> Conclusion | None:
    fields, not_after = definition.reconciliation, attempt.not_after.ToMicroseconds() / 1e6
    now, gc_before = reply.number(fields.gateway_time), reply.number(fields.gc_before)
    if now is None or gc_before is None:
        return _unknown("The gateway has no record of the request, and does not give its time and what it has removed.")
    if now <= not_after + definition.clock_skew_ms / 1000:
        return None
    if problem := _other_journal(reply, fields, attempt):
        return _unknown(f"The gateway has no record of the request. {problem}")
    if not_after <= gc_before:
        return _unknown("The gateway has no record of the request, but has removed records that are as old.")
    # The conformance test has then shown that deadlines are not enforced, so certifying again would change nothing.
    if api.PREMISE_REQUESTS_RECORDED in certified and api.PREMISE_DEADLINES_ENFORCED not in certified:
        return _unknown("The gateway has no record of the request, but it accepts late ones, so this may yet arrive.")
    absent = "The gateway has no record of the request, and its deadline has passed."
    needed = api.PREMISE_REQUESTS_RECORDED, api.PREMISE_DEADLINES_ENFORCED
    return _proof(Conclusion(api.OUTCOME_PROVEN_NOT_EXECUTED, absent), certified, *needed)


def _wrong_echo(reply: Reply, fields: Receipt | Reconciliation, attempt: api.Attempt) -> str:
    if reply.text(fields.request_id) != attempt.request_id:
        return "The gateway's answer does not echo the request id."
    is_same = (reply.text(fields.digest) or "").lower() == attempt.payload_digest
    return "" if is_same else "The gateway's answer does not echo the payload's digest."


def _other_journal(reply: Reply, fields: Reconciliation, attempt: api.Attempt) -> str:
    if not attempt.journal_id or reply.text(fields.journal_id) != attempt.journal_id:
        return "Its journal is not known to be the one from before the submit."
    if not attempt.subject or reply.text(fields.subject) != attempt.subject:
        return "It does not take this caller for the one that submitted."
    return ""


def _proof(conclusion: Conclusion, certified: Premises, *needed: api.Premise.ValueType) -> Conclusion:
    if missing := [word_for(api.Premise, premise) for premise in needed if premise not in certified]:
        return _unknown(f"{conclusion.reason} That proves nothing, as this version is not certified for {missing[0]}.")
    return conclusion


def _unknown(missing_fact: str, *, is_final: bool = False) -> Conclusion:
    return Conclusion(api.OUTCOME_UNKNOWN, missing_fact, is_final=is_final)
