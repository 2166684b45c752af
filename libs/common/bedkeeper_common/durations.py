"""A duration in a setting or a document, as people type it."""

from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from bedkeeper.contract.durations import parse_duration
from bedkeeper.contract.limits import REQUEST_IDS_LAST
from bedkeeper.errors import InvalidArgument


def _parse(value: object) -> timedelta:
    try:
        return value if isinstance(value, timedelta) else parse_duration(str(value))
    except InvalidArgument as error:
        raise ValueError(error.message) from error


def _long_enough(retention: timedelta) -> timedelta:
    if retention < REQUEST_IDS_LAST:
        raise ValueError(f"keep at least {REQUEST_IDS_LAST.days} days, which is how long a request id is remembered")
    return retention


PositiveDuration = Annotated[timedelta, BeforeValidator(_parse), Field(gt=timedelta(0), le=timedelta(days=3650))]
Retention = Annotated[PositiveDuration, AfterValidator(_long_enough)]
