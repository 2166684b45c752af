"""Reads a key's state. A key that an agent looks after may have one though it is free."""

from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_UNHEALTHY
from bedkeeper.api.leases.v1.lease_pb2 import KeyState


def is_unhealthy(state: KeyState) -> bool:
    return state.condition.health == HEALTH_UNHEALTHY


def is_cleaning(state: KeyState) -> bool:
    return state.condition.HasField("cleaning_since")


def is_taken(state: KeyState) -> bool:
    """Whether it is kept from everyone, whoever is first in line. An idle check is too brief to count."""
    return bool(state.lease_id or state.pins or state.freezes) or is_unhealthy(state) or is_cleaning(state)


def is_free(state: KeyState) -> bool:
    return state.HasField("condition") and not (state.earmarked or is_taken(state))
