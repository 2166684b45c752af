"""The record of sessions is bounded."""

from contextlib import closing

from bedkeeper.api.agent.v1.login_service_pb2 import SessionEvent
from bedkeeper_agent.logins.database import LoginDatabase
from bedkeeper_agent.logins.record import KEPT_FOR, SessionRecord


async def test_a_user_pushes_out_only_their_own_events_and_old_ones_go(tmp_path):
    with closing(LoginDatabase(tmp_path)) as database:
        record = SessionRecord(database)

        async def add(user, detail):
            await record.add(SessionEvent(user=user, bed="Bed-A", device="lb0", detail=detail))

        async def details():
            return [each.detail for _, each in await record.newest("bed-a", "LB0", user="", before=None, limit=9)]

        for user, detail in (("bob", "once"), ("alice", "first"), ("alice", "later")):
            await add(user, detail)
        await database.run("UPDATE events SET number = 50000 WHERE number = 2")
        await add("alice", "last")
        assert await details() == ["last", "later", "once"]
        await database.run("UPDATE events SET at = at - ? WHERE user = 'bob'", KEPT_FOR.total_seconds() + 1)
        await record.delete_old()
        assert await details() == ["last", "later"]
