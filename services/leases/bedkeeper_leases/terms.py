"""How long keys may be held. The lab sets this per key prefix."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from bedkeeper.durations import parse_duration
from bedkeeper.errors import InvalidArgument


def _as_typed(value: object) -> timedelta:
    try:
        return value if isinstance(value, timedelta) else parse_duration(str(value))
    except InvalidArgument as error:
        raise ValueError(error.message) from error


Span = Annotated[timedelta, BeforeValidator(_as_typed), Field(gt=timedelta(0), le=timedelta(days=3650))]


class Terms(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_timedelta="float")

    # 2 h, or per_grant if that is shorter.
    default: Span | None = None
    per_grant: Span = timedelta(hours=8)
    total: Span = timedelta(hours=24)

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if not (self.default or self.per_grant) <= self.per_grant <= self.total:
            raise ValueError("default may not exceed per_grant, nor per_grant total")
        return self


def by_prefix(settings: Mapping[str, Terms]) -> dict[str, dict[str, object]]:
    """The terms as the SQL functions read them. The empty prefix covers every other key."""
    return {
        prefix.casefold(): terms.model_dump(mode="json")
        | {"default": (terms.default or min(timedelta(hours=2), terms.per_grant)).total_seconds()}
        for prefix, terms in {"": Terms(), **settings}.items()
    }
