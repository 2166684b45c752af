"""How long keys may be held. The lab sets this per key prefix."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from bedkeeper.api.leases.v1.lease_pb2 import TERM_HEARTBEAT, Term
from bedkeeper_common.spans import Span
from bedkeeper_leases.views import Row

SHORTEST_TTL = timedelta(seconds=2)


class Terms(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_timedelta="float")

    # 2 h, or per_grant if that is shorter.
    default: Span | None = None
    per_grant: Span = timedelta(hours=8)
    total: Span = timedelta(hours=24)
    # For a heartbeat lease that names none.
    ttl: Span = timedelta(seconds=30)
    # How long a holder has to yield to maintenance.
    grace: Span = timedelta(seconds=30)
    # Whether a heartbeat lease may refuse to be pre-empted.
    may_opt_out: bool = True

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if not (self.default or self.per_grant) <= self.per_grant <= self.total:
            raise ValueError("default may not exceed per_grant, nor per_grant total")
        if self.ttl < SHORTEST_TTL:
            raise ValueError(f"ttl is at least {SHORTEST_TTL.seconds}s")
        return self


def by_prefix(settings: Mapping[str, Terms]) -> dict[str, dict[str, object]]:
    """The terms as the SQL functions read them. The empty prefix covers every other key."""
    return {
        prefix.casefold(): terms.model_dump(mode="json")
        | {"default": (terms.default or min(timedelta(hours=2), terms.per_grant)).total_seconds()}
        for prefix, terms in {"": Terms(), **settings}.items()
    }


def plain_duration(terms: Row, keys: Sequence[str], tenure: Row) -> float | None:
    """The seconds that `leases.term_of` would give, if the keys have one prefix and it would not refuse."""
    prefixes = {max((prefix for prefix in terms if key.startswith(prefix)), key=len) for key in keys}
    own, beats = terms[prefixes.pop()], tenure["term"] == Term.Name(TERM_HEARTBEAT)
    duration: float = tenure["duration"] or own["ttl" if beats else "default"]
    may_be_refused = duration > own["per_grant"] or (beats and not own["may_opt_out"])
    return None if prefixes or may_be_refused else duration
