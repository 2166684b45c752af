"""Brings the keys that lab hosts look after into line with the inventory's units, in changes of a bounded size."""

from collections.abc import Iterable, Iterator

from bedkeeper.api.leases.v1.lease_service_pb2 import SetUnitsRequest
from bedkeeper_leases.commands import SetUnits, UnitKey

_KEYS_PER_CHANGE = 100


def unit_commands(request: SetUnitsRequest, present: Iterable[UnitKey]) -> Iterator[SetUnits]:
    """Only the last one stores the digest, so the inventory repeats a request that was cut short."""
    known = {each.key: each for each in present}
    wanted = {
        key: UnitKey(key, unit.name, unit.lab_host, key in unit.reset_keys)
        for unit in request.units
        for key in unit.keys
    }
    changed = [each for each in wanted.values() if known.get(each.key) != each]
    left = [key for key in known if key not in wanted]
    if request.only_add:
        changed, left = [each for each in changed if each.key not in known or not known[each.key].lab_host], []
    for start in range(0, len(changed), _KEYS_PER_CHANGE):
        yield SetUnits(keys=changed[start : start + _KEYS_PER_CHANGE])
    for start in range(0, len(left), _KEYS_PER_CHANGE):
        yield SetUnits(left_keys=left[start : start + _KEYS_PER_CHANGE])
    for start in range(0, len(request.dropped_keys), _KEYS_PER_CHANGE):
        yield SetUnits(dropped_keys=request.dropped_keys[start : start + _KEYS_PER_CHANGE])
    yield SetUnits(digest=None if request.only_add else request.digest)
