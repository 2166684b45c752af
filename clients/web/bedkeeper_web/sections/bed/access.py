"""The ways onto each device, as the commands that work for one user now."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from bedkeeper.api.identity.v1.identity_service_pb2 import FEATURE_INSTRUMENTS
from bedkeeper.api.inventory.v1.bed_pb2 import ACCESS_EXCLUSIVE, ACCESS_TIME_SHARED, Device
from bedkeeper.api.leases.v1.lease_pb2 import LEASE_STATE_ACTIVE, TERM_BOOKING, Lease
from bedkeeper_web.lease_standing import is_frozen_out
from bedkeeper_web.sections.bed.view import BedView, parts_of


@dataclass(frozen=True)
class Access:
    device: Device
    # What it offers a holder, such as "ssh".
    ways: list[str]
    # Each command with what it is for.
    commands: list[tuple[str, str]]
    # The lease under which the user may switch it now, if any.
    power_lease_id: str
    # Why there is neither.
    obstacle: str


def access_to(view: BedView) -> list[Access]:
    """Only the devices that have a way onto them."""
    usable = [
        each
        for each in view.leases
        if view.is_for_me(each)
        and each.state == LEASE_STATE_ACTIVE
        and not is_frozen_out(each, view.states_of(each.keys))
    ]
    found = []
    for device in view.devices:
        served = {"ssh": device.has_ssh, "console": device.has_console, "power": device.has_power}
        ways = [way for way, is_offered in served.items() if is_offered and device.agent]
        lease = next((each for each in usable if set(device.keys).issubset(each.keys)), None)
        commands = [*(_logins(view, device, ways) if lease else ()), *_instrument_commands(view, device, usable)]
        if device.has_connection:
            ways.append("instrument")
        if ways:
            power = lease.lease_id if lease and "power" in ways else ""
            obstacle = "" if commands or power else _obstacle(view, device, ways)
            found.append(Access(device, ways, commands, power, obstacle))
    return found


def _obstacle(view: BedView, device: Device, ways: list[str]) -> str:
    if ways == ["instrument"] and not view.may(FEATURE_INSTRUMENTS):
        return "You do not have the instruments feature."
    if any(each.freezes for each in view.states_of(device.keys)):
        return "It is frozen."
    if any(view.is_for_me(each) and set(device.keys).issubset(each.keys) for each in view.leases):
        return "Your lease cannot be used now."
    return "It needs a lease of this bed that holds it."


def _logins(view: BedView, device: Device, ways: list[str]) -> Iterator[tuple[str, str]]:
    name = shlex.quote(f"{view.name}/{device.name}")
    if "ssh" in ways:
        yield "A shell", f"bedkeeper ssh {name}"
        yield "Forward a port (add its number)", f"bedkeeper forward {name}"
    if "console" in ways:
        yield "The console", f"bedkeeper console {name}"


def _instrument_commands(view: BedView, device: Device, usable: list[Lease]) -> Iterator[tuple[str, str]]:
    if not (device.has_connection and view.may(FEATURE_INSTRUMENTS)):
        return
    for key, part in parts_of(device):
        lease = next((each for each in usable if key in each.keys), None)
        is_taken = any(each.lease_id or each.freezes for each in view.states_of([key]))
        if not lease and (device.access == ACCESS_EXCLUSIVE or is_taken):
            continue
        # The command finds a booking by itself, but never takes a lease that a process holds.
        named = f" --lease {lease.lease_id}" if lease and lease.term != TERM_BOOKING else ""
        target = f"{named} {shlex.quote(f'{view.name}/{part}')}"
        if lease or device.access == ACCESS_TIME_SHARED:
            yield "Ask (add the query)", f"bedkeeper instrument query{target}"
            yield "Send (add the command)", f"bedkeeper instrument write{target}"
        else:
            yield "Ask (add one of its reads)", f"bedkeeper instrument query{target}"
