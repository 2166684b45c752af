"""Commits an attempt, and submits it once."""

import base64
import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import CheckFenceRequest
from bedkeeper.contract.bundles import PART_BYTES, change_payload
from bedkeeper.contract.job_retries import NEVER_RAN
from bedkeeper.contract.timestamps import to_duration, to_timestamp
from bedkeeper.errors import BedkeeperError, LeaseTermExceeded, Refused, Unavailable
from bedkeeper_definitions.model import Call
from bedkeeper_dispatch.bundles import BundlePruned, parts_of
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.phases import upgrading
from bedkeeper_dispatch.phases.context import job_context
from bedkeeper_dispatch.phases.image_upload import upload_image
from bedkeeper_dispatch.rules import lifecycle, outcomes
from bedkeeper_dispatch.rules.replies import Reply, quote
from bedkeeper_dispatch.rules.requirements import has_requirements

_YEAR_9000 = 2.2e11
# After a refusal that proves nothing, people get to see the frozen bed before a read may thaw it.
_POLLS_BEFORE_RECONCILING_A_REFUSAL = 30


async def send(claimed: ClaimedJob, *, is_probed: bool) -> None:
    job, definition = claimed.job, claimed.definition
    call, values = await payload(claimed)
    if job.order.kind == api.JOB_KIND_RUN:
        values |= await _bundle(claimed)
    elif job.order.HasField("image") and not await upload_image(claimed):
        return
    request_id = next_request_id(job)
    asked = await _ask_journal(claimed, request_id)
    if asked.at(definition.reconciliation.found) is not True:
        await claimed.require_undisturbed()
    if job.order.kind in lifecycle.CHANGES:
        await upgrading.mark_build_unknown(claimed)
    attempt = await _attempt(claimed, request_id, values["digest"], asked)
    attempt.probed = is_probed
    values |= await journal_values(claimed, request_id, attempt.not_after.ToDatetime(UTC))

    if asked.at(definition.reconciliation.installs_packages) is not True and has_requirements(
        base64.b64decode(values.get("bundle", ""))
    ):
        claimed.add_step("This bed's gateway does not install requirements.txt. The tests get what its host has.")
    job.attempts.append(attempt)
    job.state = api.JOB_STATE_SENDING
    claimed.add_step(f"Committed request {request_id}.", asked.evidence)
    # Once this commits, no other replica submits the request. If the commit's answer is lost, nobody does.
    if not await claimed.save(unless_cancelled=True):
        return
    if asked.at(definition.reconciliation.found) is True:
        # The job was retried before a restore too, and the restored records lack that retry.
        reply = Reply(error="The gateway has a record of this request already.")
    else:
        reply = await _submit(
            claimed, call, values | {"time_limit_s": attempt.time_limit.ToTimedelta().total_seconds()}
        )
    conclusion = outcomes.after_submit(reply, attempt, definition, claimed.certified_for(reply))
    apply_conclusion(claimed, conclusion, reply.evidence)
    await claimed.save()
    if job.state == api.JOB_STATE_RECONCILING and job.HasField("doubt"):
        claimed.postpone(_POLLS_BEFORE_RECONCILING_A_REFUSAL)


async def _ask_journal(claimed: ClaimedJob, request_id: str) -> Reply:
    asked = await claimed.call_with_retries(claimed.definition.request, request_id=request_id)
    if not asked.is_ok:
        raise NotSent(f"The gateway's journal cannot be read. {asked.error}", asked.evidence)
    if asked.version != claimed.job.gateway_version:
        raise NotSent(f"The gateway has changed from version {claimed.job.gateway_version} to {asked.version}.")
    return asked


def next_request_id(job: api.Job) -> str:
    return f"{job.job_id}:{len(job.attempts) + 1}"


async def after_crash(claimed: ClaimedJob) -> None:
    """SENDING: the worker that committed the attempt was interrupted, so the request may have been sent."""
    apply_conclusion(
        claimed, outcomes.Conclusion(api.OUTCOME_RECEIPT_MISSING, "Dispatch was interrupted while it submitted."), ""
    )
    await claimed.save()


def apply_conclusion(claimed: ClaimedJob, conclusion: outcomes.Conclusion, evidence: str) -> None:
    job, attempt = claimed.job, claimed.job.attempts[-1]
    attempt.outcome, attempt.stage, attempt.task_id = conclusion.outcome, conclusion.stage, conclusion.task_id
    attempt.evidence = evidence
    if conclusion.outcome in NEVER_RAN:
        claimed.conclude(conclusion.outcome, conclusion.reason, evidence)
    elif conclusion.outcome == api.OUTCOME_UNKNOWN:
        claimed.mark_unknown(conclusion.reason, evidence, needs_admin=conclusion.is_final)
        job.state = api.JOB_STATE_STUCK if conclusion.is_final else api.JOB_STATE_RECONCILING
    else:
        claimed.add_step(conclusion.reason, evidence)
        claimed.clear_unknown(conclusion.outcome, conclusion.reason)
        claimed.record.runner_lives = conclusion.outcome == api.OUTCOME_ACCEPTED
        job.state = api.JOB_STATE_RUNNING if claimed.record.runner_lives else api.JOB_STATE_RECONCILING


async def journal_values(claimed: ClaimedJob, request_id: str, not_after: datetime) -> dict[str, Any]:
    return {
        "request_id": request_id,
        "not_after": f"{not_after:%Y-%m-%dT%H:%M:%SZ}",
        "sequence": await claimed.deps.store.next_in_sequence(claimed.job.executor),
        "scope": claimed.job.executor,
    }


def gateway_time(claimed: ClaimedJob, asked: Reply, otherwise: datetime) -> datetime:
    """The gateway judges a deadline, so one that counts from its own time means the same under any skew."""
    seconds = asked.number(claimed.definition.reconciliation.gateway_time)
    return datetime.fromtimestamp(seconds, UTC) if seconds and 0 < seconds < _YEAR_9000 else otherwise


def bundle_values(content: bytes) -> dict[str, Any]:
    return {"bundle": base64.b64encode(content).decode(), "digest": hashlib.sha256(content).hexdigest()}


async def payload(claimed: ClaimedJob) -> tuple[Call, dict[str, Any]]:
    order, change = claimed.job.order, claimed.definition.change
    if order.kind in lifecycle.CHANGES and change:
        if (document := change.document_for(order.build)) is not None:
            return change, bundle_values(json.dumps(document).encode())
        name, parameters = order.change or change.upgrade, dict(order.parameters)
        if order.kind == api.JOB_KIND_UPGRADE:
            parameters[change.build_parameter] = order.build
        digest = hashlib.sha256(change_payload(name, parameters, order.image.digest)).hexdigest()
        image = {"image_digest": order.image.digest, "image_name": order.image.name} if order.image.digest else {}
        return change, {"change": name, "parameters": parameters, "digest": digest, **image}
    context = await job_context(claimed)
    values = {"digest": order.bundle_digest, "context": context, "arguments": list(order.arguments)}
    return claimed.definition.submit, values


async def _bundle(claimed: ClaimedJob) -> dict[str, Any]:
    """The values that give a submit its bundle. A large one is uploaded ahead, if the gateway can take that."""
    digest, upload = claimed.job.order.bundle_digest, claimed.definition.upload
    parts, offset = [], 0
    try:
        async for part in parts_of(claimed.deps.store.database, digest):
            if upload and (offset or len(part) == PART_BYTES):
                encoded = base64.b64encode(part).decode()
                reply = await claimed.call_with_retries(upload, digest=digest, offset=offset, part=encoded)
                if reply.is_ok:
                    offset += len(part)
                    continue
                if offset or not reply.is_certainly_unsent:
                    raise NotSent(f"The bundle could not be uploaded. {reply.error}", reply.evidence)
                upload = None  # An older gateway has no such tool.
            parts.append(part)
    except BundlePruned as error:
        raise NotSent("Its bundle has been pruned. Submit it anew.") from error
    return {"uploaded": True} if offset else bundle_values(b"".join(parts))


async def _attempt(claimed: ClaimedJob, request_id: str, digest: str, asked: Reply) -> api.Attempt:
    fields, lease, now = claimed.definition.reconciliation, await claimed.lease(), await claimed.deps.store.now()
    try:
        time_limit = lifecycle.time_limit(claimed.job.order, lease, now)
    except LeaseTermExceeded as error:
        raise NotSent(error.message) from error
    not_after = gateway_time(claimed, asked, now) + claimed.definition.deadline
    return api.Attempt(
        request_id=request_id,
        payload_digest=digest,
        committed_at=to_timestamp(now),
        # Whole seconds, as the gateway gets it.
        not_after=to_timestamp(not_after.replace(microsecond=0)),
        time_limit=to_duration(time_limit),
        journal_id=asked.text(fields.journal_id) or "",
        subject=asked.text(fields.subject) or "",
    )


async def _submit(claimed: ClaimedJob, call: Call, values: dict[str, Any]) -> Reply:
    deps = claimed.deps
    try:
        if missing := await claimed.missing_right():
            return Reply(error=missing, is_certainly_unsent=True)
        await deps.leases.read(
            deps.lease_api.CheckFence, CheckFenceRequest(lease_id=claimed.job.lease_id), claimed.caller
        )
    except BedkeeperError as error:
        return Reply(
            error=f"The last check before the submit did not pass. {quote(error.message)}", is_certainly_unsent=True
        )
    try:
        return await claimed.call(call, only_on_this_version=True, **values)
    except (Refused, Unavailable) as error:
        return Reply(error=quote(error.message), is_certainly_unsent=True)
    except BedkeeperError:
        return Reply(error="The gateway adapter's answer was lost.")
