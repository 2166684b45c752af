"""Sends the deliveries that are due. Each destination has a task of its own, so a dead one delays no other."""

import asyncio
import random
from contextlib import aclosing
from datetime import timedelta

from bedkeeper.errors import BedkeeperError
from bedkeeper_common import logs
from bedkeeper_common.database import Database
from bedkeeper_common.tasks import cancel_and_wait
from bedkeeper_orchestrator.notices import destinations
from bedkeeper_orchestrator.notices.collecting import repeat
from bedkeeper_orchestrator.notices.sending import TRY_TIMEOUT, Sender

PERIOD = timedelta(seconds=1)
CLAIM = TRY_TIMEOUT + timedelta(seconds=10)
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = timedelta(seconds=5), timedelta(hours=1)
_GIVE_UP_AFTER, _FEWEST_TRIES = timedelta(days=3), 10


def back_off(tries: int, age: timedelta) -> timedelta | None:
    """None gives up. Age alone is not enough, since the hub itself may have been off for days."""
    if age > _GIVE_UP_AFTER and tries >= _FEWEST_TRIES:
        return None
    return min(_FIRST_BACK_OFF * (1 << min(tries - 1, 20)), _LONGEST_BACK_OFF)


class Deliverer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def deliver_forever(self) -> None:
        try:
            await repeat(self._start_due, PERIOD, "deliveries")
        finally:
            await cancel_and_wait(*self._tasks.values())

    async def _start_due(self) -> None:
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        async with self._database.reading() as connection:
            due = await destinations.due(connection)
        for name in set(due) - self._tasks.keys():
            self._tasks[name] = asyncio.create_task(self._deliver_due(name))

    async def _deliver_due(self, name: str) -> None:
        try:
            async with aclosing(Sender()) as sender:
                while await self._deliver_next(name, sender):
                    pass
        except BedkeeperError as error:
            logs.info("notices_put_off", destination=name, reason=error.reason)
        except Exception as error:  # noqa: BLE001 (one destination's fault must not stop the service)
            logs.fault("notices_failed", error, destination=name)

    async def _deliver_next(self, name: str, sender: Sender) -> bool:
        async with self._database.writing() as connection:
            delivery = await destinations.claim(connection, name, CLAIM)
        if delivery is None:
            return False
        failure = await sender.send(delivery.target, delivery.notice)
        pause = back_off(delivery.tries, delivery.age) if failure else None
        async with self._database.transaction() as connection:
            await destinations.record_try(connection, delivery, failure, pause and pause * random.uniform(0.8, 1))
        if failure:
            # Without the cause, in which Apprise may quote a part of the URL.
            event = "notice_not_delivered" if pause else "notice_given_up"
            logs.warning(event, destination=name, notice_id=delivery.notice.notice_id, tries=delivery.tries)
            await asyncio.sleep(PERIOD.total_seconds())  # A long backlog must not spin on a refused connection.
        return True
