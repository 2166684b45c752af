"""The conformance test. Its payloads are no bundles, so even a gateway that ignores deadlines touches no device."""

from datetime import timedelta
from uuid import uuid4

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.enums import word_for
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.phases.sending import bundle_values, gateway_time, journal_values
from bedkeeper_dispatch.rules.conformance import ConformanceReplies, shown_by
from bedkeeper_dispatch.rules.replies import Reply, quote

_PAYLOADS = (b"Bedkeeper's conformance test. This is no bundle.", b"Nor is this.")
_LATE_BY = timedelta(hours=1)


async def run_conformance_test(claimed: ClaimedJob) -> None:
    job, definition = claimed.job, claimed.definition
    query, receipt = definition.reconciliation, definition.receipt
    # A new id each time, since a test that was interrupted has used its own.
    request_id = f"{job.job_id}:test-{uuid4().hex[:8]}"
    unused = _answered(await claimed.call_with_retries(definition.request, request_id=request_id))
    claimed.add_step(f"Asked about an unused id: found is {quote(unused.at(query.found))}.", unused.evidence)
    not_after = gateway_time(claimed, unused, await claimed.deps.store.now()) - _LATE_BY
    submits = []
    for what, payload in zip(("past its deadline", "other bytes under that id"), _PAYLOADS, strict=True):
        values = bundle_values(payload) | await journal_values(claimed, request_id, not_after)
        submits.append(reply := _answered(await claimed.call(definition.submit, only_on_this_version=True, **values)))
        if reply.is_ok or reply.at(receipt.reached_device) is True:
            claimed.mark_unknown(
                "The gateway took bytes that are no bundle to its devices.", reply.evidence, needs_admin=True
            )
            claimed.conclude(api.OUTCOME_UNKNOWN, "The test was stopped.")
            await claimed.save()
            return
        said = f"stage {quote(reply.at(receipt.stage))}, reached device {quote(reply.at(receipt.reached_device))}"
        claimed.add_step(f"Submitted {what}, digest {values['digest'][:12]}: refused, {said}.", reply.evidence)
    recorded = _answered(await claimed.call_with_retries(definition.request, request_id=request_id))
    state, digest = quote(recorded.at(query.state)), quote(recorded.at(query.digest))[:12]
    claimed.add_step(f"Asked about it: state {state}, digest {digest}.", recorded.evidence)

    await claimed.require_undisturbed()
    shown, why_not = shown_by(
        ConformanceReplies(unused, submits[0], submits[1], recorded, bundle_values(_PAYLOADS[0])["digest"]), definition
    )
    job.shows[:], job.succeeded = shown, not why_not
    names = " and ".join(word_for(api.Premise, each) for each in shown) or "no premise"
    claimed.conclude(api.OUTCOME_CHECKED, f"It shows {names}. {why_not}".strip())
    await claimed.save()


def _answered(reply: Reply) -> Reply:
    if not reply.evidence:
        raise NotSent(f"The test could not be completed. {reply.error}")
    return reply
