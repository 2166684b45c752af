"""What a probe's output says. Jobs and an agent's checks must read it alike, or each would undo the other's record."""

import re
from collections.abc import Collection, Iterable
from ipaddress import IPv4Interface, IPv6Interface, ip_interface

from bedkeeper_common.terminal_escapes import without_escapes


class Unreadable(Exception):
    """The output does not say what the probe asks."""


def captured_in(output: str, pattern: re.Pattern[str]) -> list[str]:
    return [found[1].strip() for found in pattern.finditer(without_escapes(output)) if found[1]]


def wired_addresses(values: Iterable[str], declared: Collection[str], management_address: str | None) -> list[str]:
    """In their standard spelling, and without those that every device has."""
    addresses = list(dict.fromkeys(map(_normalize_address, values)))
    own = {ip_interface(each).ip for each in declared}
    wired = [each for each in addresses if interface_of(each).ip in own or not _is_incidental(each, management_address)]
    # A device that has lost all that it declares must not read as one that has nothing to check.
    return wired or (addresses if own else [])


def interface_of(value: str) -> IPv4Interface | IPv6Interface:
    try:
        return ip_interface(value)
    except ValueError as error:
        raise Unreadable(f"The probe's pattern captured {value!r}, which is no address.") from error


def _is_incidental(value: str, management_address: str | None) -> bool:
    """Whether it is an address that every device has, and that a manifest need not list."""
    address = interface_of(value).ip
    return address.is_loopback or address.is_link_local or str(address) == management_address


def _normalize_address(value: str) -> str:
    return str(interface_of(value) if "/" in value else interface_of(value).ip)
