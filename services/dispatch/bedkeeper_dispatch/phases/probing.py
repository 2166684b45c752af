"""Reads the seats: to check them before a job, to observe them, or after a change. Every reading is recorded."""

from collections import Counter
from collections.abc import Callable

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import BUILD_VERDICT_MATCH, BuildJudgement, Device
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBuildNamesRequest, RecordFindingsRequest
from bedkeeper_definitions.model import JOB_BUILD, SEAT_ADDRESSES, Probe
from bedkeeper_dispatch.claimed_job import TRIES, Course, NotSent
from bedkeeper_dispatch.rules import probes
from bedkeeper_dispatch.rules.replies import is_worth_retrying


async def require_match(course: Course) -> bool:
    """Whether all that the job expects has been read. An upgrade expects any build."""
    order, booking = course.job.order, course.record.placement.booking
    is_upgrade = order.kind == api.JOB_KIND_UPGRADE
    del course.job.readings[:]
    recorded = await _read_seats(course, "" if is_upgrade else order.build)
    builds = _of_kind(course, JOB_BUILD)
    if is_upgrade and not builds:
        raise NotSent("No probe reads the build, so an upgrade could never be shown to have worked.")
    if wrong := [reading for reading in course.job.readings if reading.mismatch]:
        course.record.only_build_differs = all(reading in builds for reading in wrong)
        raise NotSent(" ".join(f"{each.device} {each.mismatch}." for each in wrong), wrong[0].evidence)
    if builds:  # The tests are told what was read, and not what was on record when the bed was booked.
        booking.build.CopyFrom(recorded)
        if order.build:
            booking.build.verdict = BUILD_VERDICT_MATCH
    await course.save()
    return bool(builds) or not order.build


async def observe(course: Course) -> None:
    del course.job.readings[:]
    await _read_seats(course, "")
    if not course.job.readings:
        raise NotSent("The executor's definition has no seats or no probes, so there is nothing to read.")
    course.conclude(api.OUTCOME_CHECKED, f"Observed {', '.join(dict.fromkeys(r.device for r in course.job.readings))}.")
    course.job.succeeded = True
    await course.save()


async def read_installed(course: Course, *, is_applied: bool) -> list[api.Reading]:
    """The builds that a change has left. If it was applied and they are the job's, the upgrade is put on record."""
    build = course.job.order.build
    request = RecordFindingsRequest(attempt=course.pin_id, upgraded_to=build if is_applied else "")
    del course.job.readings[:]
    await _read_seats(course, build, lambda probe: probe.expect == JOB_BUILD, request)
    return _of_kind(course, JOB_BUILD)


async def read_the_rest(course: Course) -> None:
    await _read_seats(course, "", lambda probe: probe.expect != JOB_BUILD)


async def record(course: Course, request: RecordFindingsRequest) -> BuildJudgement:
    others, devices = course.others, course.record.placement.booking.facts.devices
    request.bed, request.shared_devices[:] = course.job.bed, [each.name for each in devices if each.shared]
    return (await others.inventory.change(others.bed_api.RecordFindings, request, course.caller)).build


def _of_kind(course: Course, expect: str) -> list[api.Reading]:
    return [each for each in course.job.readings if course.definition.probes[each.probe].expect == expect]


async def _read_seats(
    course: Course,
    build: str,
    is_wanted: Callable[[Probe], bool] = lambda _: True,
    request: RecordFindingsRequest | None = None,
) -> BuildJudgement:
    """Raises NotSent if a seat cannot be read, once what was read before it is on record."""
    others, definition, placement = course.others, course.definition, course.record.placement
    devices = probes.seat_devices(definition, placement.booking, course.record.pinned_keys)
    due = [
        (seat, device, name, probe)
        for seat, device in zip(definition.seats, devices, strict=True)
        for name, probe in definition.probes_of(seat).items()
        if is_wanted(probe)
    ]
    if not due:
        return BuildJudgement()
    asked = GetBuildNamesRequest(manifest_digest=placement.manifest_digest, build=build)
    known = await others.inventory.read(others.bed_api.GetBuildNames, asked, course.caller)
    # Nothing has run under a job's own lease yet, so an address of it that is on a device was left by someone else.
    own = [] if placement.owns_lease else [each.address for each in placement.booking.addresses]
    expected = probes.Expectation(build, set(known.names) if build else (), own)
    request = request or RecordFindingsRequest()
    request.read_after = known.observations_version
    unread = Counter((device.name, probe.expect) for _, device, _, probe in due)
    try:
        for seat, device, name, probe in due:
            values, evidence = await _probe(course, seat.index, probe, device, f"the {name} of {device.name}")
            unread[device.name, probe.expect] -= 1
            if not values:
                course.note(f"Found no {name} on {device.name}, which declares none.", evidence)
                continue
            mismatch = probes.mismatch(values, probe, device, expected)
            course.job.readings.add(device=device.name, probe=name, values=values, mismatch=mismatch, evidence=evidence)
            course.note(f"Read the {name} of {device.name}: {probes.listed(values)}.", evidence)
    except NotSent:
        await _record_readings(course, request, unread)
        raise
    return await _record_readings(course, request, unread)


async def _record_readings(
    course: Course, request: RecordFindingsRequest, unread: Counter[tuple[str, str]]
) -> BuildJudgement:
    """Only where all of a device's probes of one kind were read: half of its addresses would free the other half."""
    await course.require_undisturbed()  # Someone else may have been changing the devices.
    for expect, observations in ((JOB_BUILD, request.builds), (SEAT_ADDRESSES, request.addresses)):
        for reading in _of_kind(course, expect):
            if unread.get((reading.device, expect)) == 0:
                observation = observations[reading.device]
                observation.values.extend(value for value in reading.values if value not in observation.values)
                observation.job_id, observation.evidence = course.job.job_id, reading.evidence
    for (device, expect), left in unread.items():
        # Finding none is no observation, but it ends the last one. Else what that one saw would be withheld for ever.
        if expect == SEAT_ADDRESSES and not left:
            request.addresses[device].job_id = course.job.job_id
    if unread.total() or any(reading.mismatch for reading in course.job.readings):
        request.ClearField("upgraded_to")
    # First, so that a replica which has lost the job records nothing that it read while the next one sent a change.
    await course.save()
    return await record(course, request)


async def _probe(course: Course, index: int, probe: Probe, device: Device, what: str) -> tuple[list[str], str]:
    tries = 0
    while True:
        tries += 1
        reply = await course.call(course.definition.probe, command=probe.command, device_index=index)
        try:
            return probes.values_in(reply, probe, course.definition, device), reply.evidence
        except probes.Unreadable as error:
            if tries == TRIES or not (reply.is_ok or is_worth_retrying(reply, course.definition)):
                raise NotSent(f"Cannot read {what}. {error}", reply.evidence) from error
        await course.pause(1)
