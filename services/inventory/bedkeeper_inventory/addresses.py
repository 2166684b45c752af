"""Arithmetic on sets of addresses. A set is a list of spans, so a /64 costs no more than a /26."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from operator import itemgetter
from typing import TypeAlias

from bedkeeper.contract import keys

Address: TypeAlias = IPv4Address | IPv6Address
Network: TypeAlias = IPv4Network | IPv6Network
# The first and the last point.
Span: TypeAlias = tuple[int, int]

# Both families lie on one line, with a gap so that no span joins them.
_IPV6_START = 1 << 33
_BLOCK_PREFIX = {4: 24, 6: 64}
_MOST_BLOCKS = 16


def point(address: Address) -> int:
    return int(address) + (_IPV6_START if address.version == 6 else 0)


def address_at(place: int) -> Address:
    return IPv6Address(place - _IPV6_START) if place >= _IPV6_START else IPv4Address(place)


def span_of(network: Network) -> Span:
    first = point(network.network_address)
    return first, first + (1 << (network.max_prefixlen - network.prefixlen)) - 1


def edges_of(network: Network) -> list[Span]:
    """The network address and, in IPv4, the broadcast address."""
    first, last = span_of(network)
    return [(first, first), (last, last)] if network.version == 4 else [(first, first)]


class AddressSet:
    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans: list[Span] = []
        for first, last in sorted(spans):
            if self.spans and first <= self.spans[-1][1] + 1:
                self.spans[-1] = (self.spans[-1][0], max(last, self.spans[-1][1]))
            else:
                self.spans.append((first, last))
        self.size = sum(last - first + 1 for first, last in self.spans)

    def __contains__(self, address: Address) -> bool:
        return self.touches((point(address), point(address)))

    def touches(self, span: Span) -> bool:
        index = bisect_left(self.spans, span[0], key=itemgetter(1))
        return index < len(self.spans) and self.spans[index][0] <= span[1]

    def gaps(self, span: Span) -> list[Span]:
        """The parts of `span` that are not in this set."""
        start, end = span
        within = slice(
            bisect_left(self.spans, start, key=itemgetter(1)), bisect_right(self.spans, end, key=itemgetter(0))
        )
        gaps = []
        for first, last in self.spans[within]:
            if start < first:
                gaps.append((start, first - 1))
            start = last + 1
        return [*gaps, (start, end)] if start <= end else gaps

    def without(self, other: "AddressSet") -> "AddressSet":
        return AddressSet(gap for span in self.spans for gap in other.gaps(span))


def address_in(key: str) -> Address | None:
    """The address that an "ip/<block>/<address>" key stands for."""
    try:
        return ip_address(key.rpartition("/")[2]) if key.startswith(keys.ADDRESS) else None
    except ValueError:
        return None


def key_prefixes(network: Network) -> list[str]:
    """Prefixes that cover the keys of the network's addresses."""
    block = _BLOCK_PREFIX[network.version]
    if network.prefixlen >= block:
        return [f"{keys.ADDRESS}{network.supernet(new_prefix=block).network_address}/"]
    if 1 << (block - network.prefixlen) > _MOST_BLOCKS:
        return [keys.ADDRESS]
    return [f"{keys.ADDRESS}{part.network_address}/" for part in network.subnets(new_prefix=block)]
