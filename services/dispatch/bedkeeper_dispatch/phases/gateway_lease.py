"""Takes and releases the gateway's own lease."""

import json
from contextlib import suppress
from dataclasses import replace

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.errors import BedkeeperError
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.gateway_client import GatewayClient
from bedkeeper_dispatch.rules.actors import actor_of, job_id_in
from bedkeeper_dispatch.rules.replies import Reply

# A waiting job has no bed, so any gateway lease in its name is left over from before a retry.
_HOLDS_NO_GATEWAY_LEASE = (api.JOB_STATE_ENDED, api.JOB_STATE_WAITING)


async def take(claimed: ClaimedJob) -> Reply:
    reply = await claimed.call_with_retries(claimed.definition.lease.acquire)
    if not reply.is_ok and (former := await _former_holder(claimed, reply)):
        if await _release_through(replace(claimed.gateway, actor=actor_of(former, "job"))):
            claimed.add_step(f"Released the gateway's lease, which job {former.job_id} had left.", reply.evidence)
        reply = await claimed.call_with_retries(claimed.definition.lease.acquire)
    if reply.is_ok and reply.at(claimed.definition.lease.renewed) is True and not claimed.record.gateway_lease:
        # An earlier job of this holder has left it. A new lease shuts out that job's late submit or release.
        await _release_through(claimed.gateway)
        reply = await claimed.call_with_retries(claimed.definition.lease.acquire)
    if (values := claimed.gateway.lease_values(reply)) is None:
        if reply.is_certainly_unsent and not claimed.record.gateway_lease:
            claimed.record.ClearField("gateway_lease")
        raise NotSent(
            f"The gateway's lease was not taken. {reply.error or 'Its answer lacks a field.'}", reply.evidence
        )
    claimed.record.gateway_lease = json.dumps(values)
    return reply


async def release(claimed: ClaimedJob) -> None:
    """If this fails, the next job releases it, or it runs out by itself."""
    record = claimed.record
    with suppress(BedkeeperError):
        if record.gateway_lease:
            await claimed.call(claimed.definition.lease.release)
        elif record.HasField("gateway_lease"):  # A crash may have come between taking it and storing it.
            await _release_through(claimed.gateway)


async def _former_holder(claimed: ClaimedJob, refusal: Reply) -> api.Job | None:
    """The job that a refusal names, if it has no more use for the lease."""
    job_id = job_id_in(refusal.error)
    stored = await claimed.deps.store.find(job_id) if job_id else None
    return stored.record.job if stored and stored.record.job.state in _HOLDS_NO_GATEWAY_LEASE else None


async def _release_through(gateway: GatewayClient) -> bool:
    """Acquires again as the holder, to learn the values that a release needs, and then releases."""
    calls = gateway.definition.lease
    values = gateway.lease_values(acquired := await gateway.call(calls.acquire, {}))
    return values is not None and (await gateway.call(calls.release, values, version=acquired.version)).is_ok
