"""What the four calls of a conformance test show."""

from dataclasses import dataclass

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper_definitions.model import Definition
from bedkeeper_dispatch.rules.outcomes import is_refusal_before_device
from bedkeeper_dispatch.rules.replies import Reply


@dataclass(frozen=True)
class ConformanceReplies:
    unused: Reply
    late: Reply
    other_bytes: Reply
    recorded: Reply
    first_digest: str


def shown_by(replies: ConformanceReplies, definition: Definition) -> tuple[list[api.Premise.ValueType], str]:
    """The premises that hold, and why the others do not."""
    query, receipt = definition.reconciliation, definition.receipt
    unused, recorded = replies.unused, replies.recorded
    requirements = {
        "An unused id was not reported as not found.": unused.is_ok and unused.at(query.found) is False,
        "A query lacks the gateway's times, journal id or subject.": None
        not in (
            *map(unused.number, (query.gateway_time, query.gc_before)),
            *map(unused.text, (query.journal_id, query.subject)),
        ),
        "A late submit was not refused before the device.": not replies.late.is_ok
        and is_refusal_before_device(replies.late, receipt, definition),
        "Other bytes under the same id were not refused.": bool(replies.other_bytes.evidence)
        and not replies.other_bytes.is_ok,
        "The refusal is not on record with the first digest.": recorded.at(query.found) is True
        and query.states.get(recorded.text(query.state) or "") == "refused"
        and is_refusal_before_device(recorded, query, definition)
        and (recorded.text(query.digest) or "").lower() == replies.first_digest,
        "The gateway's version changed meanwhile.": unused.version == recorded.version,
    }
    if failed := [problem for problem, holds in requirements.items() if not holds]:
        return [], " ".join(failed)
    if replies.late.text(receipt.stage) != receipt.deadline_stage or replies.late.at(receipt.deadline_ignored):
        return [api.PREMISE_REQUESTS_RECORDED], "The late submit was not refused for its deadline."
    return [api.PREMISE_REQUESTS_RECORDED, api.PREMISE_DEADLINES_ENFORCED], ""
