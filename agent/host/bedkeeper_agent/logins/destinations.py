"""Where a holder's forwarded connection may go."""

from collections.abc import Collection, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_interface

from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, Assignment
from bedkeeper.contract import keys

_LOOPBACK = ("127.0.0.1", "::1")


def is_held(device: AssignedDevice, held: Collection[str]) -> bool:
    return bool(device.facts.keys) and all(key in held for key in device.facts.keys)


def keys_usable_from(assignment: Assignment, bed: str, held: Collection[str]) -> list[str]:
    """Without the addresses that are leased only on other networks, which here may be somebody else's."""
    networks = {each.network for each in assignment.beds if keys.fold(each.name) == bed}
    # The bed of a shared device may be another agent's. It is then on one of the lease's networks.
    networks = networks or {keys.network_of(key) for key in held if key.startswith(keys.ADDRESS)}
    return [
        key
        for key in held
        if not key.startswith(keys.ADDRESS) or all(keys.on_network(key, each) in held for each in networks)
    ]


def destinations(host: str, through: AssignedDevice, bed: Sequence[AssignedDevice], held: Collection[str]) -> list[str]:
    """What the device `through` is to dial for `host`, until one answers. Empty if the lease does not hold it.

    Nothing of the holder's spelling is passed on, so no resolver can read another meaning into it.
    """
    name = keys.fold(host)
    if name in _LOOPBACK:
        return [name]
    if name in ("localhost", keys.fold(through.facts.name), through.ssh.host):
        # A service may listen on only one of these.
        return ["localhost", *map(str, _addresses_of(through))]
    devices = [each for each in bed if is_held(each, held)]
    for device in devices:
        if name == keys.fold(device.facts.name):
            return [*map(str, _addresses_of(device))]
    try:
        wanted = ip_address(name)
    except ValueError:
        return []
    leased = [ip_address(key.rpartition("/")[2]) for key in held if key.startswith(keys.ADDRESS)]
    return [
        str(each) for each in {*leased, *(one for each in devices for one in _addresses_of(each))} if each == wanted
    ]


def _addresses_of(device: AssignedDevice) -> list[IPv4Address | IPv6Address]:
    return [ip_interface(each).ip for each in device.facts.addresses]
