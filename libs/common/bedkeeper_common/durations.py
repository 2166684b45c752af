"""A duration in a setting or a document, as people type it."""

from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from bedkeeper.contract.durations import parse_duration
from bedkeeper.errors import InvalidArgument


def _parse(value: object) -> timedelta:
    try:
        return value if isinstance(value, timedelta) else parse_duration(str(value))
    except InvalidArgument as error:
        raise ValueError(error.message) from error


PositiveDuration = Annotated[timedelta, BeforeValidator(_parse), Field(gt=timedelta(0), le=timedelta(days=3650))]
