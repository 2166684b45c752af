"""Who connected to which device, when, and what they asked of it."""

import time
from datetime import timedelta

from bedkeeper.api.agent.v1.login_service_pb2 import SessionEvent
from bedkeeper.contract.keys import fold
from bedkeeper_agent.logins.database import LoginDatabase

KEPT_FOR = timedelta(days=90)
_LONGEST_DETAIL = 1000
_ROWS_PER_STEP = 500
_ADD = """
    INSERT INTO events SELECT NULL, ?1, ifnull((SELECT max(number) FROM events WHERE user = ?1), 0) + 1, ?2, ?3, ?4, ?5
"""
_LIST = """
    SELECT serial, event FROM events WHERE bed = ?1 AND ?2 IN ('', device) AND ?3 IN ('', user) AND serial < ?4
    ORDER BY serial DESC LIMIT ?5
"""
_DELETE = """
    DELETE FROM events WHERE at < ? AND serial IN (SELECT serial FROM events ORDER BY serial LIMIT ?) RETURNING 1
"""


class SessionRecord:
    """It keeps a fixed number of each user's events, so one user's script cannot push out what another did."""

    def __init__(self, database: LoginDatabase) -> None:
        self._database = database

    async def add(self, event: SessionEvent) -> None:
        """Await it before the device is asked: if it raises, nothing may be sent."""
        event.at.GetCurrentTime()
        if len(event.detail) > _LONGEST_DETAIL:
            event.detail = f"{event.detail[: _LONGEST_DETAIL - 3]}..."
        where = fold(event.bed), fold(event.device)
        await self._database.run(_ADD, event.user, time.time(), *where, event.SerializeToString())

    async def newest(
        self, bed: str, device: str, *, user: str, before: int | None, limit: int
    ) -> list[tuple[int, SessionEvent]]:
        """Each with its serial number. An empty `device` or `user` stands for all."""
        rows = await self._database.run(_LIST, fold(bed), fold(device), user, before or 2**62, limit)
        return [(serial, SessionEvent.FromString(event)) for serial, event in rows]

    async def delete_old(self) -> None:
        """In steps, between which a command that is about to be sent gets its turn."""
        while await self._database.run(_DELETE, time.time() - KEPT_FOR.total_seconds(), _ROWS_PER_STEP):
            pass
