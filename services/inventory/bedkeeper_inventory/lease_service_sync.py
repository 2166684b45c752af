"""What the inventory's senders share: they tell the lease service at a publish, and compare with it afterwards."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from bedkeeper.errors import BedkeeperError, OutcomeUnknown, Unavailable
from bedkeeper_common import logs

_COMPARE_EVERY = timedelta(seconds=10)


@contextmanager
def before_commit() -> Iterator[None]:
    """Around a publish's call to the lease service. If its answer is lost, the publish is rolled back."""
    try:
        yield
    except OutcomeUnknown as error:
        raise Unavailable("The lease service did not answer, so nothing was published. Try again.") from error


async def follow_forever(follow: Callable[[], Awaitable[None]], put_off_event: str) -> None:
    while True:
        await asyncio.sleep(_COMPARE_EVERY.total_seconds())
        try:
            await follow()
        except BedkeeperError as error:
            logs.info(put_off_event, reason=error.reason)
