"""However PostgreSQL goes away, a caller hears `Unavailable`, and the service lives on."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

import asyncpg
import pytest

from bedkeeper.errors import Unavailable
from bedkeeper_common.database import connect, listen
from bedkeeper_common.settings import DatabaseSettings
from tests.support.waiting import eventually


@pytest.fixture
async def admin(database_url):
    yield (connection := await asyncpg.connect(database_url))
    await connection.close()


def primary_only(url):
    return DatabaseSettings(database_url=f"{url}{'&' if urlsplit(url).query else '?'}target_session_attrs=read-write")


async def fail_over(admin, *, is_primary):
    name = await admin.fetchval("SELECT current_database()")
    await admin.execute(f'ALTER DATABASE "{name}" SET default_transaction_read_only = {not is_primary}')
    await admin.execute(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )


async def test_no_primary_at_the_start(admin, database_url):
    await fail_over(admin, is_primary=False)
    with pytest.raises(Unavailable, match="Cannot connect to the database"):
        async with connect(primary_only(database_url), "shop"):
            pass


async def test_no_primary_for_a_while(admin, database_url):
    async with connect(primary_only(database_url), "shop") as database:
        await fail_over(admin, is_primary=False)
        for _ in range(2):  # The first may still find the old connection.
            with pytest.raises(Unavailable):
                async with database.reading() as connection:
                    await connection.fetchval("SELECT 1")
        await fail_over(admin, is_primary=True)
        async with database.reading() as connection:
            assert await connection.fetchval("SELECT 1") == 1


async def test_a_listener_outlives_a_failed_attempt(admin, database_url, monkeypatch):
    heard, real_connect, promoted = asyncio.Queue(), asyncpg.connect, asyncio.Event()

    async def connect_then_promote(*arguments, **options):
        try:
            return await real_connect(*arguments, **options)
        except Exception:
            await fail_over(admin, is_primary=True)
            promoted.set()
            raise

    await fail_over(admin, is_primary=False)
    monkeypatch.setattr(asyncpg, "connect", connect_then_promote)
    listening = asyncio.create_task(listen(primary_only(database_url), "news", heard.put_nowait))

    async def is_heard_or_dead():
        await admin.execute("NOTIFY news, 'back'")
        return not heard.empty() or listening.done()

    await promoted.wait()
    await eventually(is_heard_or_dead)
    listening.cancel()
    with suppress(asyncio.CancelledError):
        await listening
    assert heard.get_nowait() == "back"


async def test_a_connection_that_dies_on_its_way_back_does_not_hide_the_error(database_url, monkeypatch):
    async def die(connection):
        await connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    monkeypatch.setattr("bedkeeper_common.database._skip_reset", die)
    async with connect(DatabaseSettings(database_url=database_url), "shop") as database:
        with pytest.raises(asyncpg.DivisionByZeroError):
            async with database.writing() as connection:
                await connection.fetchval("SELECT 1 / 0")
