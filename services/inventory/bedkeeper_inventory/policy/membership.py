"""Which beds are in which pools."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from bedkeeper_inventory.condition_index import ConditionIndex
from bedkeeper_inventory.manifest.model import Bed
from bedkeeper_inventory.policy.model import Pool


def beds_in(pool: Pool, index: ConditionIndex) -> frozenset[str]:
    return frozenset.intersection(*map(index.beds_meeting, pool.conditions))


def pools_by_bed(pools: Iterable[Pool], beds: Mapping[str, Bed]) -> dict[str, list[Pool]]:
    index, found = ConditionIndex(beds), defaultdict(list)
    for pool in pools:
        for name in beds_in(pool, index):
            found[name].append(pool)
    return dict(found)
