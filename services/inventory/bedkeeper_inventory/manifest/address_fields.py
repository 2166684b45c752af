"""Reads the addresses, interfaces and ranges in a manifest."""

import re
from ipaddress import IPv6Address, ip_address, ip_interface, ip_network

from bedkeeper_inventory.addresses import Address, Interval, address_number, interval_of
from bedkeeper_inventory.manifest.model import Interface
from bedkeeper_inventory.manifest.nodes import Node
from bedkeeper_inventory.manifest.report import quoted

_EXAMPLE = {4: "192.0.2.10/24", 6: "2001:db8::10/64"}
_BEFORE_MASK = re.compile(r"[\s/]+")
_DASH = re.compile("[-\N{EN DASH}\N{EM DASH}]")


def read_address(node: Node, text: str) -> Address | None:
    try:
        address = ip_address(text.strip())
    except ValueError:
        node.error(
            f"{quoted(text)} is not an IP address.", "Write it like 192.0.2.10, with no leading zero, or 2001:db8::10."
        )
        return None
    if isinstance(address, IPv6Address) and (address.scope_id or address.ipv4_mapped):
        # Either would give one address a second spelling that no comparison sees through.
        plain = address.ipv4_mapped or text.partition("%")[0]
        node.error(f"{quoted(text)} has a zone, or is IPv4 in the form of IPv6.", f"Write it as {plain}.")
        return None
    return address


def read_interface(node: Node, version: int) -> Interface | None:
    if not (text := node.required("address")):
        return None
    host, *mask = _BEFORE_MASK.split(text.rstrip("/"), maxsplit=1)
    if (address := read_address(node, host)) is None:
        return None
    if address.version != version:
        node.error(f"{address} is an IPv{address.version} address.", f"Move it to ipv{address.version}.")
    elif not mask:
        node.error(f"{address} has no prefix length or netmask.", f"Write it like {_EXAMPLE[version]}.")
    else:
        try:
            return Interface(address, ip_interface(f"{host}/{mask[0]}").network)
        except ValueError:
            node.error(f"{quoted(mask[0])} is not a prefix length or netmask.", f"Write it like {_EXAMPLE[version]}.")
    return None


def read_range(node: Node) -> Interval | None:
    """An address, a "first-last" range or a CIDR block."""
    if not (text := node.required("range")):
        return None
    if "/" in text:
        return _read_block(node, "".join(text.split()))
    ends = [read_address(node, end) for end in _DASH.split(text, maxsplit=1)]
    first, last = ends[0], ends[-1]
    if first is None or last is None:
        return None
    if first.version != last.version or address_number(first) > address_number(last):
        node.error(f"{quoted(text)} is not a range.", "Write two addresses of one family, the lower first.")
        return None
    return address_number(first), address_number(last)


def _read_block(node: Node, text: str) -> Interval | None:
    try:
        block = ip_network(text, strict=False)
    except ValueError:
        node.error(f"{quoted(text)} is not a CIDR block.", "Write it like 192.0.2.0/28.")
        return None
    if (address := ip_interface(text).ip) != block.network_address:
        node.error(f"{text} could mean one address or its whole block.", f"Write {address} or {block}.")
        return None
    return interval_of(block)
