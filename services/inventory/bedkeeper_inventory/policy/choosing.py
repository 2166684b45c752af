"""Which beds the pools keep out of a choice by need. The lease service decides about a bed that is named."""

import shlex
from collections.abc import Collection

from bedkeeper.contract.keys import fold
from bedkeeper_inventory import matching
from bedkeeper_inventory.manifest.model import Bed, Manifest
from bedkeeper_inventory.matching import Candidate, Mismatch
from bedkeeper_inventory.needs import Requirement
from bedkeeper_inventory.policy.model import pool_to_ask_for


def is_for_other_teams(manifest: Manifest, bed: Bed, teams: Collection[str]) -> bool:
    pools = manifest.pools_by_bed.get(fold(bed.name), ()) if manifest.pools_by_bed else ()
    return not all(pool.admits(teams) for pool in pools)


def kept_out(manifest: Manifest, bed: Bed, requirement: Requirement, teams: Collection[str]) -> Mismatch | None:
    if not (manifest.pools_by_bed and (pools := manifest.pools_by_bed.get(fold(bed.name)))):
        return None
    if is_for_other_teams(manifest, bed, teams):
        return Mismatch(bed, ("is kept for other teams",), is_hidden=True)
    if (pool := pool_to_ask_for(pools, requirement.conditions)) is None:
        return None
    if not isinstance(matched := matching.match(bed, requirement), Candidate):
        return matched
    options = " ".join(f"--where {shlex.quote(each)}" for each in pool.where)
    return Mismatch(bed, (f"is in the pool {pool.name}, so name it or ask with {options}",))
