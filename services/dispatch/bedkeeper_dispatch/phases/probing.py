"""Reads the seats: to check them before a job, or to observe them."""

from dataclasses import replace

from bedkeeper.api.dispatch.v1 import job_pb2 as api
from bedkeeper.api.inventory.v1.bed_pb2 import Device
from bedkeeper.api.inventory.v1.bed_service_pb2 import GetBuildNamesRequest, RecordFindingsRequest
from bedkeeper_definitions.model import JOB_BUILD, SEAT_ADDRESSES, Probe
from bedkeeper_dispatch.course import TRIES, Course, NotSent
from bedkeeper_dispatch.rules import probes
from bedkeeper_dispatch.rules.replies import is_worth_retrying


async def require_match(course: Course) -> bool:
    """Whether all that the job expects has been read. An upgrade expects any build."""
    order = course.job.order
    is_upgrade = order.kind == api.JOB_KIND_UPGRADE
    await _read_seats(course, "" if is_upgrade else order.build)
    builds = _of_kind(course, JOB_BUILD)
    if is_upgrade and not builds:
        raise NotSent("No probe reads the build, so an upgrade could never be shown to have worked.")
    if wrong := [reading for reading in course.job.readings if reading.mismatch]:
        course.record.only_build_differs = all(reading in builds for reading in wrong)
        raise NotSent(" ".join(f"{each.device} {each.mismatch}." for each in wrong), wrong[0].evidence)
    await course.save()
    return bool(builds) or not order.build


async def observe(course: Course) -> None:
    await record_observations(course, "")
    if not course.job.readings:
        raise NotSent("The executor's definition has no seats or no probes, so there is nothing to read.")
    course.conclude(api.OUTCOME_CHECKED, f"Observed {', '.join(dict.fromkeys(r.device for r in course.job.readings))}.")
    course.job.succeeded = True
    await course.save()


async def record_observations(course: Course, build: str) -> list[api.Reading]:
    """Gives the readings of builds. Raises NotSent if a seat cannot be read."""
    await _read_seats(course, build)
    request = RecordFindingsRequest(bed=course.job.bed)
    for expect, observations in ((JOB_BUILD, request.builds), (SEAT_ADDRESSES, request.addresses)):
        for reading in _of_kind(course, expect):
            observation = observations[reading.device]
            observation.values.extend(value for value in reading.values if value not in observation.values)
            observation.job_id, observation.evidence = course.job.job_id, reading.evidence
    await course.others.inventory.change(course.others.bed_api.RecordFindings, request, course.caller)
    return _of_kind(course, JOB_BUILD)


def _of_kind(course: Course, expect: str) -> list[api.Reading]:
    return [each for each in course.job.readings if course.definition.probes[each.probe].expect == expect]


async def _read_seats(course: Course, build: str) -> None:
    others, definition, placement = course.others, course.definition, course.record.placement
    expected = probes.Expectation(build, (), [each.address for each in placement.booking.addresses])
    if build:
        request = GetBuildNamesRequest(manifest_digest=placement.manifest_digest, build=build)
        names = (await others.inventory.read(others.bed_api.GetBuildNames, request, course.caller)).names
        expected = replace(expected, build_names=set(names))
    del course.job.readings[:]
    devices = probes.seat_devices(definition, placement.booking, course.record.pinned_keys)
    for seat, device in zip(definition.seats, devices, strict=True):
        for name, probe in definition.probes_of(seat).items():
            values, evidence = await _probe(course, seat.index, probe, device, expected, f"the {name} of {device.name}")
            if values is None:
                course.note(f"Found no {name} on {device.name}, which declares none.", evidence)
                continue
            mismatch = probes.mismatch(values, probe, device, expected)
            course.job.readings.add(device=device.name, probe=name, values=values, mismatch=mismatch, evidence=evidence)
            course.note(f"Read the {name} of {device.name}: {probes.listed(values) or 'none'}.", evidence)
    await course.require_undisturbed()


async def _probe(
    course: Course, index: int, probe: Probe, device: Device, expected: probes.Expectation, what: str
) -> tuple[list[str] | None, str]:
    tries = 0
    while True:
        tries += 1
        reply = await course.call(course.definition.probe, command=probe.command, device_index=index)
        try:
            return probes.values_in(reply, probe, course.definition, device, expected), reply.evidence
        except probes.Unreadable as error:
            if tries == TRIES or not (reply.is_ok or is_worth_retrying(reply, course.definition)):
                raise NotSent(f"Cannot read {what}. {error}", reply.evidence) from error
        await course.pause(1)
