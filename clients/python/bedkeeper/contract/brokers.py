"""What clients, the hub and a broker that runs alone must agree on."""

from uuid import UUID, uuid5

from bedkeeper.contract.keys import fold

_NAMESPACE = UUID("6f1c5d0e-3b7a-4c52-9a44-0d5be1c2a7f3")
# Before such a broker's name, wherever a user or an agent could be meant.
LONE_BROKER = "broker:"


def lone_broker_id(name: str) -> str:
    """What its token and its tickets name it by. No agent has this id, not even one of the same name."""
    return str(uuid5(_NAMESPACE, fold(name)))
