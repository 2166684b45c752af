"""Cuts a manifest's new keys down to those that concern something in use, in changes of a bounded size."""

from collections.abc import Iterator, Set

from bedkeeper.api.leases.v1.lease_service_pb2 import CoverNewKeysRequest
from bedkeeper.contract.keys import MAX_KEYS
from bedkeeper.errors import LimitExceeded
from bedkeeper_leases.commands import CoverNewKeys, KeyAddition, KeyRenaming

_MOST_ADDITIONS = 200


def cover_commands(request: CoverNewKeysRequest, in_use: Set[str]) -> Iterator[CoverNewKeys]:
    """A grant that comes after `in_use` was read is checked against the new manifest, and so needs no cover."""
    additions = [
        KeyAddition([*each.whole], [*each.for_production], [*each.for_maintenance], [*each.for_freezes])
        for each in request.additions
        if each.whole and each.whole[0] in in_use
    ]
    # No lease can gain more new keys than MAX_KEYS, so one more than that gives the same answer as all of them.
    renamings = [
        KeyRenaming(old_keys, each.new_keys[: MAX_KEYS + 1])
        for each in request.renamings
        if (old_keys := [key for key in each.old_keys if key in in_use])
    ]
    renamed = sum(len(each.old_keys) for each in renamings)
    # A renaming may be refused, and must then take the additions back with it. So they cannot be split.
    if renamed > MAX_KEYS or (renamings and len(additions) > _MOST_ADDITIONS):
        raise LimitExceeded(
            f"This manifest may rename {renamed:,} devices that are in use, and it adds devices to {len(additions):,} "
            f"beds that are in use. A publish that renames may rename at most {MAX_KEYS:,} and add to at most "
            f"{_MOST_ADDITIONS}, so nothing was published. Publish it in smaller steps."
        )
    for start in range(0, len(additions) or bool(renamings), _MOST_ADDITIONS):
        yield CoverNewKeys(
            additions=additions[start : start + _MOST_ADDITIONS],
            renamings=renamings,
            most_keys=MAX_KEYS,
            dry_run=request.dry_run,
        )
