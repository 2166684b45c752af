from bedkeeper.api.inventory.v1.assignment_pb2 import AssignedDevice, Assignment
from bedkeeper_agent.logins.destinations import destinations, keys_usable_from


def test_a_leased_address_is_dialled_only_on_its_own_network():
    assignment = Assignment(beds=[{"name": "A", "network": "left"}, {"name": "b"}])
    held = [
        "ip/192.0.2.0@left/192.0.2.2",
        "ip/192.0.2.0/192.0.2.3",
        "ip/192.0.2.0@left/192.0.2.4",
        "ip/192.0.2.0/192.0.2.4",
    ]

    def dialled(bed):
        usable = keys_usable_from(assignment, bed, held)
        return [n for n in (2, 3, 4, 5) if destinations(f"192.0.2.{n}", AssignedDevice(), [], usable)]

    assert [dialled("a"), dialled("b"), dialled("another agent's")] == [[2, 4], [3, 4], [4]]
