"""The words by which the list of beds is filtered, in the command, the Python client and the board."""

from bedkeeper.api.inventory.v1 import bed_pb2 as api
from bedkeeper.contract.enums import word_for, words_of


def state_word(availability: api.Availability.ValueType) -> str:
    return "free" if availability == api.AVAILABILITY_FREE_IN_RECORDS else word_for(api.Availability, availability)


STATES = {state_word(each): each for each in words_of(api.Availability).values()}
HEALTHS = words_of(api.HealthState)


def filters_by_state(wanted: api.BedFilter) -> bool:
    """Whether it takes more than a bed's name to judge it."""
    return bool(wanted.holder.strip() or wanted.states or wanted.healths)
