"""Which addresses follow a bed into its new network."""

import pytest

from bedkeeper.api.leases.v1.lease_service_pb2 import NetworkMove
from bedkeeper.errors import LeaseUnavailable, LimitExceeded
from bedkeeper_leases.commands import AddressMove
from bedkeeper_leases.cover_new_keys import address_moves

LEFT, RIGHT = "ip/192.0.2.0@left/192.0.2.2", "ip/192.0.2.0@right/192.0.2.2"
MOVES = [NetworkMove(beds=["a"], networks=["right"])]


def test_a_lease_is_the_beds_by_a_key_or_by_any_of_its_labels():
    for user in [(["old name"], ["bed/a/lb0", LEFT]), (["b", "A"], ["bed/b/lb0", LEFT])]:
        assert address_moves(MOVES, [user]) == [AddressMove(LEFT, RIGHT)]
    assert address_moves(MOVES, [(["b"], ["bed/b/lb0", LEFT])]) == []


def test_two_beds_of_one_lease_do_not_bring_one_address_to_one_network():
    assert address_moves(MOVES, [(["a"], [LEFT, RIGHT])]) == [AddressMove(LEFT, RIGHT)]
    with pytest.raises(LeaseUnavailable, match="several beds"):
        address_moves(MOVES, [(["a", "b"], [LEFT, RIGHT])])


def test_too_many_moves_for_one_change_are_refused():
    with pytest.raises(LimitExceeded):
        address_moves(MOVES, [(["a"], [f"ip/2001:db8::/2001:db8::{n:x}"]) for n in range(1, 1026)])
