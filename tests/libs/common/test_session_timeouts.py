"""A service that falls silent between UPDATE and COMMIT loses its locks, also behind PgBouncer."""

from contextlib import nullcontext
from datetime import timedelta

import asyncpg
import pytest

from bedkeeper.errors import OutcomeUnknown
from bedkeeper_common.database import connect
from bedkeeper_common.session_timeouts import set_local_idle_timeout
from bedkeeper_common.settings import DatabaseSettings
from tests.support.pgbouncer import pooled


@pytest.fixture(params=[False, True], ids=["direct", "behind PgBouncer"])
def settings(request, database_url):
    with pooled(database_url, pool_mode="transaction") if request.param else nullcontext(database_url) as url:
        yield {"database_url": url, "database_pooler": request.param}


async def test_a_silent_transaction_is_rolled_back_and_its_row_is_free(settings, database_url):
    other = await asyncpg.connect(database_url, command_timeout=60)
    await other.execute("CREATE TABLE jobs AS SELECT 0 AS version")
    async with connect(DatabaseSettings(**settings, database_idle_timeout=timedelta(seconds=1)), "shop") as database:

        async def fall_silent():
            async with database.transaction() as connection:
                await connection.execute("UPDATE jobs SET version = 100")
                await other.execute("UPDATE jobs SET version = version + 1")

        with pytest.raises(OutcomeUnknown):
            await fall_silent()
        async with database.reading() as connection:
            assert await connection.fetchval("SELECT version FROM jobs") == 1
    await other.close()


async def test_a_longer_pause_holds_for_one_transaction(settings):
    show = "SHOW idle_in_transaction_session_timeout"
    async with connect(DatabaseSettings(**settings), "shop") as database:
        async with database.transaction() as connection:
            await connection.execute(set_local_idle_timeout(timedelta(minutes=5)))
            assert await connection.fetchval(show) == "5min"
        async with database.writing() as connection, connection.transaction(isolation="repeatable_read"):
            assert await connection.fetchval(show) == "30s"


async def test_the_server_probes_a_silent_connection(database_url):
    async with connect(DatabaseSettings(database_url=database_url), "shop") as database, database.reading() as session:
        assert await session.fetchval("SHOW tcp_keepalives_idle") == "10"
