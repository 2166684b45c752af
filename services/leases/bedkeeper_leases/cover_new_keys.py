"""Cuts a manifest's new keys down to those that concern something in use, in changes of a bounded size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set

from bedkeeper.api.leases.v1.lease_service_pb2 import CoverNewKeysRequest, NetworkMove
from bedkeeper.contract.keys import ADDRESS, BED, MAX_KEYS, bed_of, bed_prefix, fold, network_of, on_network
from bedkeeper.errors import LeaseUnavailable, LimitExceeded
from bedkeeper_leases.commands import AddressMove, CoverNewKeys, KeyAddition, KeyRenaming, RenamedBed

_MOST_ADDITIONS = 200


def address_moves(
    moves: Iterable[NetworkMove], users: Iterable[tuple[Sequence[str], Sequence[str]]]
) -> list[AddressMove]:
    """`users` are the labels and the keys of whatever has an address. A lease may have no key of its bed."""
    targets: dict[str, list[Sequence[str]]] = defaultdict(list)
    for move in moves:
        for bed in move.beds:
            targets[bed].append(move.networks)
    found: dict[AddressMove, None] = {}
    for labels, keys in users:
        beds = {bed_of(key) for key in keys if key.startswith(BED)} | set(map(fold, labels))
        networks = sorted({network for bed in beds for each in targets.get(bed, ()) for network in each})
        addresses = dict.fromkeys(key for key in keys if key.startswith(ADDRESS))
        for key, network in ((key, network) for network in networks for key in addresses if network_of(key) != network):
            new_key = on_network(key, network)
            if new_key in addresses and len(labels) > 1:
                raise LeaseUnavailable(
                    f"One lease has several beds, and both {key} and {new_key}. This manifest could put that address "
                    "on one network twice, so nothing was published. Publish when the lease has ended.",
                    key=new_key,
                )
            found[AddressMove(key, new_key)] = None
            if len(found) > MAX_KEYS:
                raise LimitExceeded(
                    f"This manifest moves more than {MAX_KEYS:,} addresses that are in use to other networks, so "
                    "nothing was published. Publish it in smaller steps."
                )
    return list(found)


def cover_commands(
    request: CoverNewKeysRequest, in_use: Set[str], moves: Sequence[AddressMove] = ()
) -> Iterator[CoverNewKeys]:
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
    # A renaming or a move may be refused, and must then take the additions back with it. So they cannot be split.
    if renamed > MAX_KEYS or ((renamings or moves) and len(additions) > _MOST_ADDITIONS):
        raise LimitExceeded(
            f"This manifest may rename {renamed:,} devices that are in use, and it adds devices to {len(additions):,} "
            f"beds that are in use. A publish that renames, or changes a network, may rename at most {MAX_KEYS:,} and "
            f"add to at most {_MOST_ADDITIONS}, so nothing was published. Publish it in smaller steps."
        )
    beds_in_use = {bed_of(key) for key in in_use if key.startswith(BED)}
    beds = [
        RenamedBed(old, new, bed_prefix(new)) for old, new in request.renamed_beds.items() if fold(old) in beds_in_use
    ]
    for start in range(0, len(additions) or bool(renamings or moves or beds), _MOST_ADDITIONS):
        yield CoverNewKeys(
            additions=additions[start : start + _MOST_ADDITIONS],
            renamings=renamings,
            address_moves=moves,
            renamed_beds=[] if start else beds,
            most_keys=MAX_KEYS,
            dry_run=request.dry_run,
        )
