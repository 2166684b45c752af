"""PREPARING: pins the bed and takes the gateway's lease, and then does what the kind of job asks."""

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.leases.v1.lease_service_pb2 import PinKeysRequest
from bedkeeper.errors import Refused
from bedkeeper_definitions.model import Definition, is_at_least
from bedkeeper_dispatch import premises
from bedkeeper_dispatch.claimed_job import ClaimedJob, NotSent
from bedkeeper_dispatch.phases import conformance_test, gateway_lease, probing, sending
from bedkeeper_dispatch.phases.snapshotting import snapshot_definition
from bedkeeper_dispatch.rules.lifecycle import CHANGES
from bedkeeper_dispatch.rules.probes import seat_devices
from bedkeeper_dispatch.rules.replies import Reply, quote
from bedkeeper_dispatch.rules.served_bed import wrong_bed


async def prepare(claimed: ClaimedJob) -> None:
    job = claimed.job
    await claimed.require_rights()
    await snapshot_definition(claimed)
    if lack := _unsupported_reason(job.order, claimed.definition):
        raise NotSent(lack)
    await _pin(claimed)
    acquired = await gateway_lease.take(claimed)
    await _note_version(claimed, acquired)
    if mix_up := wrong_bed(acquired, claimed.definition, claimed.record.placement.booking.bed):
        raise NotSent(mix_up, acquired.evidence)
    if job.order.kind == api.JOB_KIND_CONFORMANCE:
        await conformance_test.run_conformance_test(claimed)
    elif job.order.kind == api.JOB_KIND_OBSERVE:
        await probing.observe(claimed)
    elif job.order.kind == api.JOB_KIND_PRECHECK:
        await probing.require_match(claimed)
        await _require_ready(claimed)
        await claimed.require_undisturbed()
        claimed.conclude(api.OUTCOME_CHECKED, "A job could be sent now. Nothing was submitted.")
        job.succeeded = True
        await claimed.save()
    else:
        # A change expects nothing of the devices, and may be what puts them right.
        is_probed = job.order.kind != api.JOB_KIND_CHANGE and await probing.require_match(claimed)
        await _require_ready(claimed)
        await sending.send(claimed, is_probed=is_probed)


def _unsupported_reason(order: api.Order, definition: Definition) -> str:
    if order.kind in CHANGES:
        if definition.change is None:
            return "This bed's gateway applies no changes."
        if (change := order.change or definition.change.upgrade) not in definition.changes:
            where = "the bed's `changes` in the manifest" if definition.agent else "changes in the definition"
            return f"The class of change {change!r} is not approved. An admin lists it under {where}."
        if order.kind == api.JOB_KIND_CHANGE and (
            change == definition.change.upgrade or definition.change.build_parameter in order.parameters
        ):
            return f"{change} installs a build. Use `bedkeeper upgrade`, which checks that the build is then there."
        if order.HasField("image") and definition.upload_image is None:
            return (
                "This bed's gateway takes no image. If it is Bedkeeper's own, an admin upgrades it and runs "
                "`bedkeeper gateway connect` with --template bedkeeper --renew."
            )
        if definition.change.documents is not None and (
            change != definition.change.upgrade or definition.change.document_for(order.build) is None
        ):
            return (
                f"This bed's gateway only applies {definition.change.upgrade}, for the builds that an admin has listed "
                f"under change.documents in the definition. It cannot apply {change} for {order.build}."
            )
    if order.time_limit.ToTimedelta() and not definition.can_limit_time:
        return "This bed's gateway takes no time limit and cannot stop a run. Leave the limit out: its own applies."
    needs = {"arguments": order.arguments, "context": order.parameters}
    if unbound := [source for source, given in needs.items() if given and source not in definition.submit.sources]:
        return f"This bed's gateway takes no {unbound[0]}, so the runner would not get what the job gives it."
    return ""


async def _pin(claimed: ClaimedJob) -> None:
    deps, record = claimed.deps, claimed.record
    try:
        lease = await claimed.lease()
        try:
            seat_devices(claimed.definition, record.placement.booking, lease.keys)
        except ValueError as error:
            raise NotSent(str(error)) from error
        record.pinned_keys[:] = lease.keys
        await claimed.save()
        request = PinKeysRequest(lease_id=lease.lease_id, pin_id=claimed.pin_id, forbids_preemption=True)
        await deps.leases.change(deps.lease_api.PinKeys, request, claimed.caller)
    except Refused as refusal:
        raise NotSent(f"The bed could not be pinned. {refusal.message}") from refusal
    claimed.add_step(f"Pinned {claimed.job.bed}.")
    record.gateway_lease = record.gateway_lease  # Present from now on, even if empty.
    await claimed.save()


async def _require_ready(claimed: ClaimedJob) -> None:
    call = claimed.definition.prepare
    if call is None or not is_at_least(claimed.job.gateway_version, call.since):
        return
    reply = await claimed.call_with_retries(call)
    if not reply.is_ok or reply.at(call.ready) is not True:
        failed = [each.value for each in reply.items(call.checks) if each.at(call.passed) is not True]
        raise NotSent(f"The gateway does not find the bed ready. {reply.error or quote(failed)}", reply.evidence)
    claimed.add_step("The gateway finds the bed ready.", reply.evidence)


async def _note_version(claimed: ClaimedJob, reply: Reply) -> None:
    job = claimed.job
    job.gateway_version = reply.version
    certified = await premises.certified(claimed.deps.store, job.executor, claimed.definition, reply.version)
    job.uncertified[:] = [each for each in premises.PREMISES.values() if each not in certified]
    claimed.add_step(f"Took the lease of gateway version {reply.version}.", reply.evidence)
    await claimed.save()
