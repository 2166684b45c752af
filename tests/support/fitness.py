"""Reads the health of an agent's beds."""

from bedkeeper.api.leases.v1.fitness_pb2 import HEALTH_UNHEALTHY
from bedkeeper.api.leases.v1.lease_service_pb2 import ListKeysRequest, ListKeysResponse
from tests.support.waiting import wait_until


def condition(client, bed, device="lb0"):
    request = ListKeysRequest(prefixes=[f"bed/{bed}/{device}"], with_health=True)
    [state] = client._connection.call(request, ListKeysResponse).keys
    return state.condition


def why_unhealthy(client, bed):
    found = condition(client, bed)
    return found.reason if found.health == HEALTH_UNHEALTHY else ""


def await_checks(client, bed, count):
    for _ in range(count):
        last = condition(client, bed).checked_at
        wait_until(lambda last=last: condition(client, bed).checked_at != last, f"a check of {bed}")
