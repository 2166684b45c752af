"""Backs off between the tries of one request, and remembers whether any of them may have taken effect."""

import random
import time
from datetime import timedelta

from bedkeeper.contract.statuses import PROXY_LIMIT
from bedkeeper.errors import BedkeeperError, NotAvailableToYou, OutcomeUnknown, Unauthenticated, Unavailable
from bedkeeper.transport.cancellation import sleep

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=50), timedelta(milliseconds=500)


class Retries:
    def __init__(self, request_id: str) -> None:
        self._request_id = request_id
        self._unknown: OutcomeUnknown | None = None
        self._pause = _FIRST_PAUSE

    @property
    def has_lost_an_answer(self) -> bool:
        return self._unknown is not None

    def reset_backoff(self) -> None:
        self._pause = _FIRST_PAUSE

    def pause_or_raise(self, error: BedkeeperError, give_up_at: float) -> None:
        """`give_up_at` is by the monotonic clock."""
        if isinstance(error, OutcomeUnknown):
            self._unknown = error
            error.metadata["request_id"] = self._request_id
        elif self._unknown and (
            isinstance(error, (Unauthenticated, NotAvailableToYou)) or error.metadata.get("limit") == PROXY_LIMIT
        ):
            # These can come before the request id is looked up.
            raise OutcomeUnknown(
                f"An answer was lost, and the repeat was turned away: {error.message}", request_id=self._request_id
            ) from error
        elif not isinstance(error, Unavailable):
            raise error
        if time.monotonic() >= give_up_at:
            # A later try that changed nothing does not undo an earlier one that may have.
            raise self._unknown or error
        sleep(self._pause.total_seconds() * random.uniform(0.5, 1))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
