"""A request with no wait sits out cleaning or a check. It only asks again, so it takes no waiter's turn."""

import asyncio
import time
from datetime import timedelta

from bedkeeper.contract.limits import LONGEST_SITTING_OUT
from bedkeeper.errors import BedkeeperError
from bedkeeper_common.rpc_handling import begin_waiting

_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=15), timedelta(seconds=1)
# Before the call's deadline, so that its caller gets a definite answer.
_TIME_TO_ANSWER = timedelta(seconds=3)


class SittingOut:
    def __init__(self) -> None:
        self._began = time.monotonic()

    async def pause_after(self, refusal: BedkeeperError) -> bool:
        """Says whether to ask again."""
        if refusal.metadata.get("condition") != "cleaning" or "waited" in refusal.metadata:
            return False
        spent, remaining = timedelta(seconds=time.monotonic() - self._began), begin_waiting()
        pause = min(max(spent / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if spent + pause > LONGEST_SITTING_OUT or (remaining is not None and remaining < pause + _TIME_TO_ANSWER):
            return False
        await asyncio.sleep(pause.total_seconds())
        return True
