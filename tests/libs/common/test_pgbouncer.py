"""Behind real PgBouncer, a service works or names the setting that it lacks."""

import asyncpg
import pytest

from bedkeeper.errors import Unavailable
from bedkeeper_common.database import connect
from bedkeeper_common.settings import DatabaseSettings
from tests.support.lab import running_lab
from tests.support.pgbouncer import pooled

LENIENT = {"ignore_startup_parameters": "jit,default_transaction_isolation"}
ADVICE = "PgBouncer, so set BEDKEEPER_DATABASE_POOLER=true"


@pytest.mark.parametrize("settings", [{}, LENIENT], ids=["as installed", "ignoring start-up parameters"])
async def test_a_service_without_the_setting_does_not_start(database_url, settings):
    with pooled(database_url, pool_mode="transaction", **settings) as url, pytest.raises(Unavailable, match=ADVICE):
        async with connect(DatabaseSettings(database_url=url), "shop"):
            pass


async def test_session_mode_needs_no_setting_and_a_lost_statement_names_it(database_url):
    with pooled(database_url, pool_mode="session", **LENIENT) as url:
        async with connect(DatabaseSettings(database_url=url), "shop") as database:

            async def ask():
                async with database.reading() as connection:
                    return await connection.fetchval("SELECT $1::int", 7)

            assert await ask() == 7
            async with database.reading() as connection:
                await connection.execute("DEALLOCATE ALL")
            with pytest.raises(Unavailable, match=ADVICE) as refusal:
                await ask()
            assert isinstance(refusal.value.__cause__, asyncpg.InvalidSQLStatementNameError)


@pytest.mark.whole_lab
def test_a_lab_with_the_setting_books_beds(database_url):
    with (
        pooled(database_url, pool_mode="transaction") as url,
        running_lab("--database-url", url, env={"BEDKEEPER_DATABASE_POOLER": "true"}) as lab,
        lab.admin.client() as client,
    ):
        booking = client.book("bed-a", addresses=2)
        assert [lease.lease_id for lease in client.leases.live()] == [booking.lease_id]
        client.release(booking)
        assert list(client.leases.live()) == []
