"""Takes and releases the gateway's own lease."""

import json
from contextlib import suppress
from dataclasses import replace

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.errors import BedkeeperError
from bedkeeper_dispatch.claimed_job import Course, NotSent
from bedkeeper_dispatch.gateway_client import Link
from bedkeeper_dispatch.rules.actors import actor_of, job_id_in
from bedkeeper_dispatch.rules.replies import Reply

# A job that waits has no bed, so whatever it holds is from before a retry.
_AT_NO_GATEWAY = (api.JOB_STATE_ENDED, api.JOB_STATE_WAITING)


async def take(course: Course) -> Reply:
    reply = await course.read(course.definition.lease.acquire)
    if not reply.is_ok and (former := await _former_holder(course, reply)):
        if await _release_through(replace(course.link, actor=actor_of(former, "job"))):
            course.note(f"Released the gateway's lease, which job {former.job_id} had left.", reply.evidence)
        reply = await course.read(course.definition.lease.acquire)
    if reply.is_ok and reply.at(course.definition.lease.renewed) is True and not course.record.gateway_lease:
        # An earlier job of this holder has left it. A new lease shuts out that job's late submit or release.
        await _release_through(course.link)
        reply = await course.read(course.definition.lease.acquire)
    if (values := course.link.lease_values(reply)) is None:
        if reply.is_certainly_unsent and not course.record.gateway_lease:
            course.record.ClearField("gateway_lease")
        raise NotSent(
            f"The gateway's lease was not taken. {reply.trouble or 'Its answer lacks a field.'}", reply.evidence
        )
    course.record.gateway_lease = json.dumps(values)
    return reply


async def release(course: Course) -> None:
    """If this fails, the next job releases it, or it runs out by itself."""
    record = course.record
    with suppress(BedkeeperError):
        if record.gateway_lease:
            await course.call(course.definition.lease.release)
        elif record.HasField("gateway_lease"):  # A crash may have come between taking it and storing it.
            await _release_through(course.link)


async def _former_holder(course: Course, refusal: Reply) -> api.Job | None:
    """The job that a refusal names, if it has no more use for the lease."""
    job_id = job_id_in(refusal.trouble)
    stored = await course.others.store.find(job_id) if job_id else None
    return stored.record.job if stored and stored.record.job.state in _AT_NO_GATEWAY else None


async def _release_through(link: Link) -> bool:
    """Asking again as the holder gives the values that a release needs."""
    calls = link.definition.lease
    values = link.lease_values(acquired := await link.call(calls.acquire, {}))
    return values is not None and (await link.call(calls.release, values, version=acquired.version)).is_ok
