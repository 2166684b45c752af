"""Arithmetic on sets of addresses. A set is a list of intervals, so a /64 costs no more than a /26."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from operator import itemgetter
from typing import TypeAlias

from bedkeeper.contract import keys

Address: TypeAlias = IPv4Address | IPv6Address
Network: TypeAlias = IPv4Network | IPv6Network
# The numbers of the first and the last address.
Interval: TypeAlias = tuple[int, int]

# IPv6 addresses are numbered after IPv4 ones, with a gap so that no interval joins the two.
_IPV6_START = 1 << 33
_BLOCK_PREFIX = {4: 24, 6: 64}
_MOST_BLOCKS = 16


def address_number(address: Address) -> int:
    return int(address) + (_IPV6_START if address.version == 6 else 0)


def address_at(number: int) -> Address:
    return IPv6Address(number - _IPV6_START) if number >= _IPV6_START else IPv4Address(number)


def interval_of(network: Network) -> Interval:
    first = address_number(network.network_address)
    return first, first + (1 << (network.max_prefixlen - network.prefixlen)) - 1


def network_and_broadcast(network: Network) -> list[Interval]:
    """The network address and, in IPv4, the broadcast address."""
    first, last = interval_of(network)
    return [(first, first), (last, last)] if network.version == 4 else [(first, first)]


class AddressSet:
    def __init__(self, intervals: Iterable[Interval] = ()) -> None:
        self.intervals: list[Interval] = []
        for first, last in sorted(intervals):
            if self.intervals and first <= self.intervals[-1][1] + 1:
                self.intervals[-1] = (self.intervals[-1][0], max(last, self.intervals[-1][1]))
            else:
                self.intervals.append((first, last))
        self.size = sum(last - first + 1 for first, last in self.intervals)

    def __contains__(self, address: Address) -> bool:
        return self.overlaps((address_number(address), address_number(address)))

    def overlaps(self, interval: Interval) -> bool:
        index = bisect_left(self.intervals, interval[0], key=itemgetter(1))
        return index < len(self.intervals) and self.intervals[index][0] <= interval[1]

    def gaps(self, interval: Interval) -> list[Interval]:
        """The parts of `interval` that are not in this set."""
        start, end = interval
        within = slice(
            bisect_left(self.intervals, start, key=itemgetter(1)), bisect_right(self.intervals, end, key=itemgetter(0))
        )
        gaps = []
        for first, last in self.intervals[within]:
            if start < first:
                gaps.append((start, first - 1))
            start = last + 1
        return [*gaps, (start, end)] if start <= end else gaps

    def without(self, other: "AddressSet") -> "AddressSet":
        return AddressSet(gap for interval in self.intervals for gap in other.gaps(interval))


def address_in(key: str) -> Address | None:
    """The address that an "ip/" key stands for."""
    try:
        return ip_address(key.rpartition("/")[2]) if key.startswith(keys.ADDRESS) else None
    except ValueError:
        return None


def keys_on(network: str, granted: Sequence[str]) -> list[str]:
    """Without the keys that a lease keeps for the same addresses in its bed's earlier networks."""
    held = set(granted)

    def is_left_behind(key: str) -> bool:
        return (
            key.startswith(keys.ADDRESS) and keys.network_of(key) != network and keys.on_network(key, network) in held
        )

    return [key for key in granted if not is_left_behind(key)]


def key_prefixes(subnet: Network, network: str) -> list[str]:
    """Prefixes that cover the keys of the subnet's addresses."""
    block = _BLOCK_PREFIX[subnet.version]
    if 1 << max(0, block - subnet.prefixlen) > _MOST_BLOCKS:
        return [keys.ADDRESS]
    blocks = [subnet.supernet(new_prefix=block)] if subnet.prefixlen >= block else subnet.subnets(new_prefix=block)
    return [keys.on_network(f"{keys.ADDRESS}{each.network_address}/", network) for each in blocks]
