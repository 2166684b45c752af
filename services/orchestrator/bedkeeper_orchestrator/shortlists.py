"""How many of a need's best alternatives to offer the lease service.

It grants the first free one, so the start of a list gives the same bed as all of it, or none. Only a refusal of the
whole list reaches the caller, and only the whole list is waited for.

Equal beds take turns, so a list goes on to the end of its last tie. A tie of thousands takes seconds to list, and so is
cut until its need has been booked often enough to have used each bed at its start.
"""

from datetime import timedelta

from cachetools import LRUCache, TTLCache

from bedkeeper.api.orchestrator.v1.run_pb2 import Acquire, Context
from bedkeeper.errors import AddressesExhausted, LeaseTermExceeded, LeaseUnavailable, QuotaExceeded, UnderMaintenance
from bedkeeper_common.digests import digest_of

# The refusals that describe the best of the alternatives offered.
MAY_DIFFER_FURTHER_ON = (LeaseUnavailable, UnderMaintenance, AddressesExhausted, LeaseTermExceeded, QuotaExceeded)

_FIRST_LENGTH, _GROWTH = 48, 8
_TIE_OF_A_NEW_NEED, _ANY_TIE = 512, 100_000
_NEEDS_KEPT, _KEPT_FOR = 4096, timedelta(minutes=10)


class Shortlists:
    def __init__(self) -> None:
        self._lengths: TTLCache[str, int] = TTLCache(_NEEDS_KEPT, _KEPT_FOR.total_seconds())
        self._grants: LRUCache[str, int] = LRUCache(_NEEDS_KEPT)

    def longest_tie_for(self, acquire: Acquire) -> int:
        return _TIE_OF_A_NEW_NEED if self._grants.get(digest_of(acquire.booking), 0) < _FIRST_LENGTH else _ANY_TIE

    def count_grant(self, acquire: Acquire, context: Context) -> None:
        if context.most_alternatives and context.longest_tie < _ANY_TIE:
            need = digest_of(acquire.booking)
            self._grants[need] = self._grants.get(need, 0) + 1

    def length_for(self, acquire: Acquire) -> int:
        return self._lengths.get(digest_of(acquire.booking), _FIRST_LENGTH)

    def lengthen(self, acquire: Acquire, too_short: int) -> None:
        self._lengths[digest_of(acquire.booking)] = max(too_short * _GROWTH, self.length_for(acquire))
