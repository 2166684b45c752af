"""Commits an attempt, and submits it once."""

import base64
import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import CheckFenceRequest
from bedkeeper.contract.bundles import change_payload
from bedkeeper.contract.timestamps import to_duration, to_timestamp
from bedkeeper.errors import BedkeeperError, LeaseTermExceeded, Refused, Unavailable
from bedkeeper_definitions.model import Call
from bedkeeper_dispatch.claimed_job import Course, NotSent
from bedkeeper_dispatch.phases import upgrading
from bedkeeper_dispatch.phases.context import job_context
from bedkeeper_dispatch.rules import lifecycle, outcomes
from bedkeeper_dispatch.rules.replies import Reply, quote

_YEAR_9000 = 2.2e11
# After a refusal that proves nothing, people get to see the frozen bed before a read may thaw it.
_READS_BEFORE_DOUBTING_A_REFUSAL = 30


async def send(course: Course, *, is_probed: bool) -> None:
    job, definition = course.job, course.definition
    call, values = await _payload(course)
    request_id = f"{job.job_id}:{len(job.attempts) + 1}"
    asked = await course.read(definition.request, request_id=request_id)
    if not asked.is_ok:
        raise NotSent(f"The gateway's journal cannot be read. {asked.trouble}", asked.evidence)
    if asked.version != job.gateway_version:
        raise NotSent(f"The gateway has changed from version {job.gateway_version} to {asked.version}.")
    if asked.at(definition.reconciliation.found) is not True:
        await course.require_undisturbed()
    if job.order.kind == api.JOB_KIND_UPGRADE:
        await upgrading.announce(course)
    attempt = await _attempt(course, request_id, values["digest"], asked)
    attempt.probed = is_probed
    values |= await journal_values(course, request_id, attempt.not_after.ToDatetime(UTC))

    job.attempts.append(attempt)
    job.state = api.JOB_STATE_SENDING
    course.note(f"Committed request {request_id}.", asked.evidence)
    # If this commits, nobody else ever submits it. If its answer is lost, neither does this call.
    if not await course.save(unless_cancelled=True):
        return
    if asked.at(definition.reconciliation.found) is True:
        # As after a restore of this database.
        reply = Reply(trouble="The gateway has a record of this request already.")
    else:
        reply = await _submit(course, call, values | {"time_limit_s": attempt.time_limit.ToTimedelta().total_seconds()})
    conclusion = outcomes.after_submit(reply, attempt, definition, course.certified_for(reply))
    adopt(course, conclusion, reply.evidence)
    await course.save()
    if job.state == api.JOB_STATE_RECONCILING and job.HasField("doubt"):
        course.postpone(_READS_BEFORE_DOUBTING_A_REFUSAL)


async def after_crash(course: Course) -> None:
    """SENDING, found by anyone but the call that committed it."""
    adopt(course, outcomes.Conclusion(api.OUTCOME_RECEIPT_MISSING, "Dispatch was interrupted while it submitted."), "")
    await course.save()


def adopt(course: Course, conclusion: outcomes.Conclusion, evidence: str) -> None:
    job, attempt = course.job, course.job.attempts[-1]
    attempt.outcome, attempt.stage, attempt.task_id = conclusion.outcome, conclusion.stage, conclusion.task_id
    attempt.evidence = evidence
    if conclusion.outcome in lifecycle.NEVER_RAN:
        course.conclude(conclusion.outcome, conclusion.words, evidence)
    elif conclusion.outcome == api.OUTCOME_UNKNOWN:
        course.doubt(conclusion.words, evidence, needs_admin=conclusion.is_final)
        job.state = api.JOB_STATE_STUCK if conclusion.is_final else api.JOB_STATE_RECONCILING
    else:
        course.note(conclusion.words, evidence)
        course.clear_doubt(conclusion.outcome, conclusion.words)
        course.record.runner_lives = conclusion.outcome == api.OUTCOME_ACCEPTED
        job.state = api.JOB_STATE_RUNNING if course.record.runner_lives else api.JOB_STATE_RECONCILING


async def journal_values(course: Course, request_id: str, not_after: datetime) -> dict[str, Any]:
    return {
        "request_id": request_id,
        "not_after": f"{not_after:%Y-%m-%dT%H:%M:%SZ}",
        "sequence": await course.others.store.next_in_sequence(course.job.executor),
        "scope": course.job.executor,
    }


def gateway_time(course: Course, asked: Reply, otherwise: datetime) -> datetime:
    """The gateway judges a deadline, so one that counts from its own time means the same under any skew."""
    seconds = asked.number(course.definition.reconciliation.gateway_time)
    return datetime.fromtimestamp(seconds, UTC) if seconds and 0 < seconds < _YEAR_9000 else otherwise


def bundle_values(content: bytes) -> dict[str, Any]:
    return {"bundle": base64.b64encode(content).decode(), "digest": hashlib.sha256(content).hexdigest()}


async def _payload(course: Course) -> tuple[Call, dict[str, Any]]:
    order, change = course.job.order, course.definition.change
    if order.kind == api.JOB_KIND_UPGRADE and change:
        if (document := change.document_for(order.build)) is not None:
            return change, bundle_values(json.dumps(document).encode())
        name, parameters = order.change or change.upgrade, {change.build_parameter: order.build}
        digest = hashlib.sha256(change_payload(name, parameters)).hexdigest()
        return change, {"change": name, "parameters": parameters, "digest": digest}
    context = await job_context(course)
    if (content := await course.others.store.bundle(order.bundle_digest)) is None:
        raise NotSent("Its bundle has been pruned. Submit it anew.")
    values = bundle_values(content)
    return course.definition.submit, values | {"context": context, "arguments": list(order.arguments)}


async def _attempt(course: Course, request_id: str, digest: str, asked: Reply) -> api.Attempt:
    fields, lease, now = course.definition.reconciliation, await course.lease(), await course.others.store.now()
    try:
        time_limit = lifecycle.time_limit(course.job.order, lease, now)
    except LeaseTermExceeded as error:
        raise NotSent(error.message) from error
    not_after = gateway_time(course, asked, now) + course.definition.deadline
    return api.Attempt(
        request_id=request_id,
        payload_digest=digest,
        committed_at=to_timestamp(now),
        # As it is sent.
        not_after=to_timestamp(not_after.replace(microsecond=0)),
        time_limit=to_duration(time_limit),
        journal_id=asked.text(fields.journal_id) or "",
        subject=asked.text(fields.subject) or "",
    )


async def _submit(course: Course, call: Call, values: dict[str, Any]) -> Reply:
    others = course.others
    try:
        if missing := await course.missing_right():
            return Reply(trouble=missing, is_certainly_unsent=True)
        await others.leases.read(
            others.lease_api.CheckFence, CheckFenceRequest(lease_id=course.job.lease_id), course.caller
        )
    except BedkeeperError as error:
        return Reply(
            trouble=f"The last check before the submit did not pass. {quote(error.message)}", is_certainly_unsent=True
        )
    try:
        return await course.call(call, only_on_this_version=True, **values)
    except (Refused, Unavailable) as error:
        return Reply(trouble=quote(error.message), is_certainly_unsent=True)
    except BedkeeperError:
        return Reply(trouble="The gateway adapter's answer was lost.")
