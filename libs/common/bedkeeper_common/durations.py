"""A duration in a setting or a document, as people type it."""

from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from bedkeeper.contract.durations import parse_duration
from bedkeeper.errors import InvalidArgument


def _as_typed(value: object) -> timedelta:
    try:
        return value if isinstance(value, timedelta) else parse_duration(str(value))
    except InvalidArgument as error:
        raise ValueError(error.message) from error


Span = Annotated[timedelta, BeforeValidator(_as_typed), Field(gt=timedelta(0), le=timedelta(days=3650))]
