"""How long keys may be held. The lab sets this per key prefix."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from bedkeeper_common.durations import PositiveDuration

SHORTEST_TTL = timedelta(seconds=2)


class Terms(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # 2 h, or per_grant if that is shorter.
    default: PositiveDuration | None = None
    per_grant: PositiveDuration = timedelta(hours=8)
    total: PositiveDuration = timedelta(hours=24)
    # For a heartbeat lease that names none.
    ttl: PositiveDuration = timedelta(seconds=30)
    # How long a holder has to yield to maintenance.
    grace: PositiveDuration = timedelta(seconds=30)
    # Whether a heartbeat lease may refuse to be pre-empted.
    may_opt_out: bool = True

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if not (self.default or self.per_grant) <= self.per_grant <= self.total:
            raise ValueError("default may not exceed per_grant, nor per_grant total")
        if self.ttl < SHORTEST_TTL:
            raise ValueError(f"ttl is at least {SHORTEST_TTL.seconds}s")
        return self


def rows_of(settings: Mapping[str, Terms]) -> list[dict[str, object]]:
    """For leases.terms. The empty prefix covers every other key."""
    by_prefix = {prefix.casefold(): terms for prefix, terms in {"": Terms(), **settings}.items()}
    return [
        terms.model_dump(exclude={"default"})
        | {"prefix": prefix, "usual": terms.default or min(timedelta(hours=2), terms.per_grant)}
        for prefix, terms in by_prefix.items()
    ]
