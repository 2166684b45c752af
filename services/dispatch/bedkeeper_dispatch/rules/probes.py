"""Whether what a probe read is what the job expects."""

from collections import Counter
from collections.abc import Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass
from ipaddress import ip_interface

from bedkeeper.api.inventory.v1.bed_pb2 import Booking, Device, Need, Observation
from bedkeeper.contract.booked_devices import device_counts, unmet_conditions
from bedkeeper.contract.builds import judged_devices
from bedkeeper.contract.condition_parser import parse_conditions
from bedkeeper.contract.keys import fold
from bedkeeper_common.probe_values import Unreadable, captured_in, interface_of, wired_addresses
from bedkeeper_definitions.model import JOB_BUILD, SEAT_ADDRESSES, Definition, Probe
from bedkeeper_dispatch.rules.replies import Reply, quote


@dataclass(frozen=True)
class Expectation:
    build: str
    # Folded. Empty if any build will do.
    build_names: Collection[str]
    # The lease's own addresses, which are allowed on the device but not required.
    lease_addresses: Collection[str]


def seat_devices(definition: Definition, booking: Booking, lease_keys: Collection[str]) -> list[Device]:
    """In the order of the seats. Raises ValueError unless the lease covers them all."""
    devices = {fold(device.name): device for device in booking.facts.devices}
    for seat in definition.seats:
        if (device := devices.get(fold(seat.device))) is None:
            raise ValueError(f"The executor has a seat for {seat.device}, which the manifest's {booking.bed} lacks.")
        if not set(device.keys) <= set(lease_keys):
            raise ValueError(f"The lease does not cover {device.name}, which the gateway uses. Book the whole bed.")
    return [devices[fold(seat.device)] for seat in definition.seats]


def judged_names(definition: Definition, booking: Booking) -> set[str]:
    """Folded: the devices that a job's build is judged on, as a search would judge it once they have been probed."""
    probed = {
        fold(seat.device)
        for seat in definition.seats
        if any(probe.expect == JOB_BUILD for probe in definition.probes_of(seat).values())
    }
    judged = {fold(each.name) for each in judged_devices(booking.devices or booking.facts.devices, probed=probed)}
    # An upgrade that goes only to other devices, such as a router, is judged on those.
    changed = definition.change and definition.agent and definition.change.arguments.get("devices")
    others = {fold(str(name)) for name in changed} if isinstance(changed, list) else set()
    return others if others and others.isdisjoint(judged) else judged


def values_in(reply: Reply, probe: Probe, definition: Definition, device: Device) -> list[str]:
    """Empty only if no address was found on a device that declares none, which is no reason to stop a job."""
    call = definition.probe
    where = "under the device's `probes` in the manifest" if definition.agent else "in the executor's definition"
    advice = f"Check the probe {where}."
    if not reply.is_ok:
        raise Unreadable(reply.error)
    if reply.at(call.truncated) or (output := reply.text(call.output)) is None:
        raise Unreadable("Its output is missing or truncated.")
    if reply.at(call.rejected):
        raise Unreadable(f"The device rejected {probe.command!r}. {advice}")
    captured = captured_in(output, probe.pattern)
    values = list(dict.fromkeys(quote(text) for text in map(probe.respell, captured) if text))
    if not values and (probe.expect != SEAT_ADDRESSES or device.addresses):
        raise Unreadable(f"Nothing in the output of {probe.command!r} matches the probe's pattern. {advice}")
    if probe.expect != SEAT_ADDRESSES:
        return values
    return wired_addresses(values, device.addresses, reply.text(call.management_address))


def mismatch(values: list[str], probe: Probe, device: Device, expected: Expectation) -> str:
    if probe.expect == SEAT_ADDRESSES:
        declared = {*device.addresses, *(address.partition("/")[0] for address in device.addresses)}
        own = {ip_interface(address).ip for address in expected.lease_addresses}
        optional = {*device.floating, device.management}
        values = [value for value in values if value.partition("/")[0] not in optional]
        required = [each for each in device.addresses if each.partition("/")[0] not in optional]
        extra = [value for value in values if value not in declared and interface_of(value).ip not in own]
        missing = [each for each in required if not {each, each.partition("/")[0]} & set(values)]
        parts = [
            extra and f"has {listed(extra)}, which the manifest does not give it",
            missing and f"lacks {listed(missing)}",
        ]
        return " and ".join(part for part in parts if part)
    if probe.expect == JOB_BUILD:
        others = [value for value in values if expected.build_names and fold(value) not in expected.build_names]
        return f"carries {listed(others)}, not {expected.build}" if others else ""
    return "" if values == [probe.expect] else f"shows {listed(values)}, not {probe.expect}"


def contradicted_conditions(need: Need, booking: Booking, builds: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
    """How the builds that were read, each with its device's name, fail the conditions that the bed was chosen by."""
    wanted = parse_conditions(need.where)
    if not any(each.subject.is_build for each in wanted):
        return []
    devices, read = deepcopy(list(booking.devices)), list(builds)
    for device in devices:
        if values := [value for name, each in read if name == device.name for value in each]:
            device.observed_build.CopyFrom(Observation(values=dict.fromkeys(values)))
    # A job takes the whole bed, which must also have the devices that the need counts.
    return [*unmet_conditions(devices, Counter(), wanted)] or [*unmet_conditions(devices, device_counts(need), wanted)]


def listed(values: Iterable[str]) -> str:
    return quote(", ".join(values))
