"""Checks a list of alternatives, and puts it in the form that the SQL functions read."""

import ipaddress
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import groupby, pairwise

from bedkeeper.api.leases.v1.lease_pb2 import AddressPool, Alternative, AlternativeList, Group
from bedkeeper.contract.keys import ADDRESS, LOCK, MAX_KEYS, MAX_OPTION_KEYS, MAX_PARTS
from bedkeeper.errors import InvalidArgument, LimitExceeded
from bedkeeper_common.arguments import checked_text
from bedkeeper_leases.views import Row

MAX_KEY_LENGTH = 512
_MAX_NETWORK_LENGTH = 128
MAX_ALTERNATIVES = 100_000
# A list that comes with the request is checked on the event loop.
MAX_INLINE_ALTERNATIVES = 1000
MAX_KEYS_OF_A_USER = 4096
MAX_INLINE_BYTES = 512 * 1024


def checked_keys(keys: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(keys))
    if len(distinct) > MAX_KEYS:
        raise LimitExceeded(f"{len(distinct):,} keys are named, and the limit is {MAX_KEYS:,}.")
    return [_checked_key(key) for key in distinct]


def only_locks(listed: AlternativeList) -> bool:
    return not listed.pools and all(
        key.startswith(LOCK) for alternative in listed.alternatives for key in _named_keys(alternative)
    )


def require_few_keys(listed: AlternativeList) -> None:
    """For a user's own list. Each key that it names may have to be looked at whenever a lock is released."""
    if (count := sum(1 for each in listed.alternatives for _ in _named_keys(each))) > MAX_KEYS_OF_A_USER:
        raise LimitExceeded(f"The alternatives name {count:,} keys in all, and the limit is {MAX_KEYS_OF_A_USER:,}.")


def storable_inline(listed: AlternativeList) -> dict[str, object]:
    if (size := listed.ByteSize()) > MAX_INLINE_BYTES:
        raise LimitExceeded(
            f"The alternatives take {size:,} bytes, and the limit is {MAX_INLINE_BYTES:,}. Name fewer keys."
        )
    return storable(listed, most=MAX_INLINE_ALTERNATIVES)


def storable(listed: AlternativeList, *, most: int) -> dict[str, object]:
    if not listed.alternatives:
        raise InvalidArgument("Say what to lease: some keys, or at least one alternative.")
    if len(listed.alternatives) > most:
        raise LimitExceeded(f"There are {len(listed.alternatives):,} alternatives, and the limit is {most:,}.")
    rows = [_alternative(alternative, listed) for alternative in listed.alternatives]
    for number, alternative in enumerate(listed.alternatives):
        if number and alternative.ties_with_previous:
            # A tier is the preference of its first alternative, and preferences count from 1.
            rows[number]["tier"] = rows[number - 1].setdefault("tier", number)
    return {
        "count": _checked_count(listed),
        "alternatives": rows,
        "ranges": [row for number, pool in enumerate(listed.pools) for row in _ranges(number, pool)],
    }


def _checked_count(listed: AlternativeList) -> int:
    if listed.count <= 1:
        return 1
    if listed.count > MAX_PARTS:
        raise LimitExceeded(f"A lease takes at most {MAX_PARTS} alternatives, not {listed.count:,}.")
    sizes: dict[str, int] = {}
    for each in listed.alternatives:
        sizes[each.label] = max(sizes.get(each.label, 0), sum(map(_most_keys, each.groups)))
    if len(sizes) < listed.count:
        raise InvalidArgument(f"The list asks for {listed.count} alternatives, but fewer have different labels.")
    if sum(nlargest(listed.count, sizes.values())) > MAX_KEYS:
        raise LimitExceeded(f"A lease holds at most {MAX_KEYS:,} keys, and these may have more together.")
    # Otherwise one part could name an address that a pool has given to another.
    if listed.pools and any(key.startswith(ADDRESS) for each in listed.alternatives for key in _named_keys(each)):
        raise InvalidArgument("A list for several alternatives cannot both name addresses and draw on pools.")
    return listed.count


def _named_keys(alternative: Alternative) -> Iterator[str]:
    return (key for group in alternative.groups for option in group.options for key in option.keys)


def _checked_key(key: str) -> str:
    if not key:
        raise InvalidArgument("A key is empty. Name it, such as lock/licence-1.")
    return checked_text(key, "key", MAX_KEY_LENGTH)


def _alternative(alternative: Alternative, listed: AlternativeList) -> dict[str, object]:
    named = [_checked_key(key) for key in _named_keys(alternative)]
    if len(named) > MAX_OPTION_KEYS or sum(map(_most_keys, alternative.groups)) > MAX_KEYS:
        raise LimitExceeded(f"A lease holds at most {MAX_KEYS:,} keys, chosen among {MAX_OPTION_KEYS:,}.")
    if not alternative.groups:
        raise InvalidArgument("An alternative has no group. Give it at least one.")
    if len(set(named)) < len(named):
        raise InvalidArgument("An alternative names a key twice. Name each key once.")
    # Named keys go first, so that a pool never picks an address that a later group names.
    if any(one.HasField("pool") and not other.HasField("pool") for one, other in pairwise(alternative.groups)):
        raise InvalidArgument("Put the groups that draw on a pool last.")
    return {
        "label": checked_text(alternative.label, "label", MAX_KEY_LENGTH),
        "groups": _joined(_group(group, listed) for group in alternative.groups),
    }


def _joined(groups: Iterable[Row]) -> list[Row]:
    """Neighbours that leave no choice become one, which costs one lookup and one hint however many devices it has."""
    joined: list[Row] = []
    for has_no_choice, neighbours in groupby(groups, lambda group: group["count"] == len(group.get("options", ()))):
        if has_no_choice:
            keys = [key for group in neighbours for option in group["options"] for key in option]
            joined.append({"count": 1, "options": [keys]})
        else:
            joined.extend(neighbours)
    return joined


def _most_keys(group: Group) -> int:
    if group.HasField("pool"):
        return group.count
    return sum(sorted((len(option.keys) for option in group.options), reverse=True)[: group.count])


def _group(group: Group, listed: AlternativeList) -> Row:
    if not group.count:
        raise InvalidArgument("A group's count is zero. Ask for at least one.")
    if group.HasField("pool"):
        if group.options or group.pool >= len(listed.pools):
            raise InvalidArgument("A group needs either options or the index of one of the list's pools.")
        return {"count": group.count, "pool": group.pool, "label": listed.pools[group.pool].label}
    if group.count > len(group.options) or not all(option.keys for option in group.options):
        raise InvalidArgument(
            f"A group asks for {group.count} of its options, but fewer have any keys. Name more keys."
        )
    return {"count": group.count, "options": [list(option.keys) for option in group.options]}


def _ranges(number: int, pool: AddressPool) -> list[dict[str, object]]:
    try:
        ranges = [(ipaddress.ip_address(each.first), ipaddress.ip_address(each.last)) for each in pool.ranges]
    except ValueError as error:
        raise InvalidArgument(f"The pool {pool.label!r} is malformed: {error}.") from error
    ends = [(int(first), int(last)) for first, last in ranges]
    if (
        len({address.version for each in ranges for address in each}) > 1
        or any(first > last for first, last in ends)
        or any(one[1] >= other[0] for one, other in pairwise(ends))
    ):
        raise InvalidArgument(f"The ranges of the pool {pool.label!r} must be of one family, ascending and disjoint.")
    if {"/", "@"} & set(checked_text(pool.network, "network", _MAX_NETWORK_LENGTH)):
        raise InvalidArgument(f"The network of the pool {pool.label!r} holds a '/' or an '@'.")
    return [{"pool": number, "network": pool.network, "first": str(first), "last": str(last)} for first, last in ranges]
