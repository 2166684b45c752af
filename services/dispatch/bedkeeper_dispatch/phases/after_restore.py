"""Handles a job that the records show as unsent, when a restore or a failover may have lost its submit.

No gateway can prove that such a job never ran: it may have moved to another bed, and nobody knows which journal it was
sent to. So it is unknown, and is never sent, moved or retried.
"""

from contextlib import suppress

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.contract.job_leases import DEFAULT_TIME_LIMIT
from bedkeeper.contract.timestamps import to_duration, to_timestamp
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.phases import sending, snapshotting, upgrading
from bedkeeper_dispatch.rules.lifecycle import CHANGES


async def make_unknown(claimed: ClaimedJob, cause: str) -> None:
    job = claimed.job
    reason = f"It may have run already: {cause}, and the records of what it did next are lost."
    if job.state == api.JOB_STATE_WAITING:  # It has no bed to freeze.
        claimed.conclude(api.OUTCOME_UNKNOWN, f"{reason} Submit it anew if it is safe to run twice.")
    else:
        claimed.record.pinned_keys[:] = (await claimed.lease()).keys
        claimed.mark_unknown(reason, needs_admin=True)
        job.state = api.JOB_STATE_STUCK
        with suppress(NotSent):  # It has no definition or no bundle, so there is nothing to ask a gateway about.
            await _follow_if_on_record(claimed)
    await claimed.save()


async def _follow_if_on_record(claimed: ClaimedJob) -> None:
    """If the bed's gateway has the request, its runner is followed to its end and its results are collected."""
    await snapshotting.snapshot_definition(claimed)
    job, definition = claimed.job, claimed.definition
    if job.order.kind in CHANGES:
        await upgrading.mark_build_unknown(claimed)
    request_id = sending.next_request_id(job)
    asked = await claimed.call_with_retries(definition.request, request_id=request_id)
    if not asked.is_ok or asked.at(definition.reconciliation.found) is not True:
        claimed.add_step(f"The gateway shows no request {request_id}. {asked.error}".strip(), asked.evidence)
        return
    _, values = await sending.payload(claimed)
    job.attempts.add(
        request_id=request_id,
        payload_digest=values["digest"],
        committed_at=to_timestamp(await claimed.deps.store.now()),
        time_limit=to_duration(job.order.time_limit.ToTimedelta() or DEFAULT_TIME_LIMIT),
    )
    claimed.add_step("The gateway has a record of this request already.", asked.evidence)
    job.state = api.JOB_STATE_RECONCILING
