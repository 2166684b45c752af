"""How many of a need's best alternatives to offer the lease service.

It grants the first free one, so the start of a list gives the same bed as all of it, or none. Only a refusal of the
whole list reaches the caller, and only the whole list is waited for.
"""

from datetime import timedelta

from cachetools import TTLCache

from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire
from bedkeeper.errors import AddressesExhausted, LeaseTermExceeded, LeaseUnavailable, UnderMaintenance
from bedkeeper_common.digests import digest_of

# The refusals that describe the best of the alternatives offered.
MAY_DIFFER_FURTHER_ON = (LeaseUnavailable, UnderMaintenance, AddressesExhausted, LeaseTermExceeded)

_FIRST_LENGTH, _GROWTH = 48, 8
_NEEDS_KEPT, _KEPT_FOR = 4096, timedelta(minutes=10)


class Shortlists:
    def __init__(self) -> None:
        self._lengths: TTLCache[str, int] = TTLCache(_NEEDS_KEPT, _KEPT_FOR.total_seconds())

    def length_for(self, acquire: Acquire) -> int:
        return self._lengths.get(digest_of(acquire.booking), _FIRST_LENGTH)

    def lengthen(self, acquire: Acquire, too_short: int) -> None:
        self._lengths[digest_of(acquire.booking)] = max(too_short * _GROWTH, self.length_for(acquire))
