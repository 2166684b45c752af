"""Probes a bed's devices before a job, for `observe`, or after a change, and records what it observes."""

from collections import Counter
from collections.abc import Callable

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import BUILD_VERDICT_MATCH, BuildJudgement, Device
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBuildNamesRequest, RecordFindingsRequest
from bedkeeper.contract.keys import fold
from bedkeeper_common.probe_values import Unreadable
from bedkeeper_definitions.model import JOB_BUILD, SEAT_ADDRESSES, Probe
from bedkeeper_dispatch.claimed_job import MAX_TRIES, ClaimedJob, NotSent
from bedkeeper_dispatch.rules import probes
from bedkeeper_dispatch.rules.replies import is_unreached, is_worth_retrying


class _Unreached(NotSent):
    """A probe did not reach its device."""


async def require_match(claimed: ClaimedJob) -> bool:
    """Whether all that the job expects has been read. An upgrade expects any build."""
    order, booking = claimed.job.order, claimed.record.placement.booking
    is_upgrade = order.kind == api.JOB_KIND_UPGRADE
    del claimed.job.readings[:]
    recorded = await _read_seats(claimed, "" if is_upgrade else order.build)
    builds = _judged_builds(claimed)
    if is_upgrade and not builds:
        raise NotSent("No probe reads the build, so an upgrade could never be shown to have worked.")
    if wrong := [observation for observation in claimed.job.readings if observation.mismatch]:
        claimed.record.only_build_differs = all(observation in builds for observation in wrong)
        raise NotSent(" ".join(f"{each.device} {each.mismatch}." for each in wrong), wrong[0].evidence)
    # Where the job names a build, that has been checked, and may have been installed since the bed was chosen.
    read = [each for each in _observations_of(claimed, JOB_BUILD) if not (order.build and each in builds)]
    need = claimed.record.placement.need.need
    if read and (unmet := probes.contradicted_conditions(need, booking, [(r.device, r.values) for r in read])):
        raise NotSent(f"{booking.bed} {' and '.join(unmet)}.", read[0].evidence)
    if builds:  # The tests are told what was read, and not what was on record when the bed was booked.
        booking.build.CopyFrom(recorded)
        if order.build:
            booking.build.verdict = BUILD_VERDICT_MATCH
            booking.build.builds[:] = dict.fromkeys(value for each in builds for value in each.values)
            judged = (each for each in booking.facts.devices if each.name in {read.device for read in builds})
            booking.build.declared_builds[:] = dict.fromkeys(each.build for each in judged if each.build)
    await claimed.save()
    return bool(builds) or not order.build


async def observe(claimed: ClaimedJob) -> None:
    del claimed.job.readings[:], claimed.job.unread[:]
    await _read_seats(claimed, "")
    if unread := claimed.job.unread:
        raise NotSent(" ".join(each.mismatch for each in unread), unread[0].evidence)
    if not claimed.job.readings and claimed.definition.agent:
        claimed.conclude(api.OUTCOME_CHECKED, "No device has a probe, so nothing was read. Give one a `platform`.")
        await claimed.save()
        return
    if not claimed.job.readings:
        raise NotSent("The executor's definition has no seats or no probes, so there is nothing to read.")
    claimed.conclude(
        api.OUTCOME_CHECKED, f"Observed {', '.join(dict.fromkeys(r.device for r in claimed.job.readings))}."
    )
    claimed.job.succeeded = True
    await claimed.save()


async def read_installed(claimed: ClaimedJob, *, is_applied: bool) -> list[api.Reading]:
    """The builds that a change has left. If it was applied and they are the job's, the upgrade is put on record."""
    build = claimed.job.order.build
    request = RecordFindingsRequest(attempt=claimed.pin_id, upgraded_to=build if is_applied else "")
    del claimed.job.readings[:]
    await _read_seats(claimed, build, lambda is_judged_build: is_judged_build, request)
    return _judged_builds(claimed)


async def read_the_rest(claimed: ClaimedJob) -> None:
    await _read_seats(claimed, "", lambda is_judged_build: not is_judged_build)


async def record(claimed: ClaimedJob, request: RecordFindingsRequest) -> BuildJudgement:
    deps, devices = claimed.deps, claimed.record.placement.booking.facts.devices
    request.bed, request.shared_devices[:] = claimed.job.bed, [each.name for each in devices if each.shared]
    return (await deps.inventory.change(deps.bed_api.RecordFindings, request, claimed.caller)).build


def _observations_of(claimed: ClaimedJob, expect: str) -> list[api.Reading]:
    named = claimed.definition.probe_named
    return [each for each in claimed.job.readings if named(each.probe, each.device).expect == expect]


def _judged_builds(claimed: ClaimedJob) -> list[api.Reading]:
    judged = probes.judged_names(claimed.definition, claimed.record.placement.booking)
    return [each for each in _observations_of(claimed, JOB_BUILD) if fold(each.device) in judged]


async def _read_seats(
    claimed: ClaimedJob,
    build: str,
    is_wanted: Callable[[bool], bool] = lambda _: True,
    request: RecordFindingsRequest | None = None,
) -> BuildJudgement:
    """Raises NotSent if a seat cannot be read, once what was read before it is on record.

    `is_wanted` is told whether a probe reads a build that the bed is judged on.
    """
    deps, definition, placement = claimed.deps, claimed.definition, claimed.record.placement
    devices = probes.seat_devices(definition, placement.booking, claimed.record.pinned_keys)
    judged = probes.judged_names(definition, placement.booking)
    due = [
        (seat, device, name, probe)
        for seat, device in zip(definition.seats, devices, strict=True)
        for name, probe in definition.probes_of(seat).items()
        if is_wanted(probe.expect == JOB_BUILD and fold(device.name) in judged)
    ]
    if not due:
        return BuildJudgement()
    asked = GetBuildNamesRequest(manifest_digest=placement.manifest_digest, build=build)
    names = await deps.inventory.read(deps.bed_api.GetBuildNames, asked, claimed.caller)
    # Nothing has run under a job's own lease yet, so an address of it that is on a device was left by someone else.
    own = [] if placement.owns_lease else [each.address for each in placement.booking.addresses]
    expected = probes.Expectation(build, set(names.names) if build else (), own)
    request = request or RecordFindingsRequest()
    request.read_after = names.observations_version
    unread = Counter((device.name, probe.expect) for _, device, _, probe in due)
    try:
        for seat, device, name, probe in due:
            try:
                values, evidence = await _probe(claimed, seat.index, probe, device, f"the {name} of {device.name}")
            except NotSent as failure:
                if not (definition.agent and claimed.job.order.kind == api.JOB_KIND_OBSERVE):
                    raise
                # `bed connect` lists every problem in one run.
                claimed.job.unread.add(device=device.name, probe=name, mismatch=str(failure), evidence=failure.evidence)
                continue
            unread[device.name, probe.expect] -= 1
            if not values:
                claimed.add_step(f"Found no {name} on {device.name}, which declares none.", evidence)
                continue
            is_beside_the_point = probe.expect == JOB_BUILD and fold(device.name) not in judged
            mismatch = "" if is_beside_the_point else probes.mismatch(values, probe, device, expected)
            claimed.job.readings.add(
                device=device.name, probe=name, values=values, mismatch=mismatch, evidence=evidence
            )
            claimed.add_step(f"Read the {name} of {device.name}: {probes.listed(values)}.", evidence)
    except NotSent as failure:
        if isinstance(failure, _Unreached) and not definition.agent:
            request.probe_failure = str(failure)
        await _record_observations(claimed, request, unread)
        raise
    if not definition.agent:  # An agent checks its own beds.
        request.probe_failure = ""
    return await _record_observations(claimed, request, unread)


async def _record_observations(
    claimed: ClaimedJob, request: RecordFindingsRequest, unread: Counter[tuple[str, str]]
) -> BuildJudgement:
    """Records a device's build or addresses only if all its probes for them were read.

    Recording half of its addresses would mark the other half as free.
    """
    await claimed.require_undisturbed()  # Someone else may have been changing the devices.
    for expect, by_device in ((JOB_BUILD, request.builds), (SEAT_ADDRESSES, request.addresses)):
        for observation in _observations_of(claimed, expect):
            if unread.get((observation.device, expect)) == 0:
                merged = by_device[observation.device]
                merged.values.extend(value for value in observation.values if value not in merged.values)
                merged.job_id, merged.evidence = claimed.job.job_id, observation.evidence
    for (device, expect), left in unread.items():
        # Report an empty list too, or the addresses that were last observed would stay reserved for ever.
        if expect == SEAT_ADDRESSES and not left:
            request.addresses[device].job_id = claimed.job.job_id
    if unread.total() or any(observation.mismatch for observation in claimed.job.readings):
        request.ClearField("upgraded_to")
    # Save first: it fails if another replica has taken the job over, and may have changed the devices meanwhile.
    await claimed.save()
    return await record(claimed, request)


async def _probe(claimed: ClaimedJob, index: int, probe: Probe, device: Device, what: str) -> tuple[list[str], str]:
    tries = 0
    while True:
        tries += 1
        reply = await claimed.call(
            claimed.definition.probe, command=probe.command, device_index=index, device=device.name
        )
        try:
            return probes.values_in(reply, probe, claimed.definition, device), reply.evidence
        except Unreadable as error:
            if tries == MAX_TRIES or not (reply.is_ok or is_worth_retrying(reply, claimed.definition)):
                kind = _Unreached if is_unreached(reply, claimed.definition) else NotSent
                raise kind(f"Cannot read {what}. {error}", reply.evidence) from error
        await claimed.pause(1)
